// GEMV with plain loads.
//
// A CTA is cut into groups of `lanes_per_row` threads, from one lane at short K to the whole CTA
// at long K. A group owns two to four neighbouring rows; the CTA's groups together own a tile. Its
// lanes take turns along K, in chunks of two blocks (one where alignment allows no more), so that
// a chunk of the vector is dequantised once for all the rows. The vector comes through L1, or is
// staged in shared memory already dequantised. Sums meet by shuffles, and in shared memory when a
// group is wider than a warp.
#include "sm80/gemv_portable.h"

#include <algorithm>
#include <climits>

#include "common/epilogue/values.cuh"
#include "common/format/addressing.cuh"
#include "common/format/block_dot.cuh"
#include "common/host/launch.cuh"
#include "common/math.h"

namespace nvfp4 {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kMaxStagedK = 28672;

template <int kBlocks, int kRows, bool kStaged>
struct PortableGemv {
  using Dot = BlockDot;
  using Packed = PackedChunk<kBlocks>;
  using Vector = VectorChunk<Dot, kBlocks>;
  static constexpr int kChunkBytes = 8 * kBlocks;
  // In flight, as registers allow.
  static constexpr int kSteps = kStaged ? 4 : kRows == 2 ? 3 : 2;

  const ProductParams& p;
  const int lanes;
  const int lane = threadIdx.x & (lanes - 1);
  const int chunks = p.k / (kBlockSize * kBlocks);

  struct Row {
    const uint8_t* codes;
    const uint8_t* scales;
  };

  struct Rows {
    Row matrix[kRows];
    Row vector;
  };

  __device__ static Row row_of(const Fp4Matrix& x, int64_t batch, int64_t row) {
    return {kept(code_row(x, batch, row)), kept(scale_row(x, batch, row))};
  }

  // Rows past the end repeat the last one, which keeps the loop free of row checks.
  __device__ Rows locate(int64_t batch, int64_t first_row) const {
    Rows rows;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      rows.matrix[r] = row_of(p.a, batch, min(first_row + r, p.m - 1));
    rows.vector = row_of(p.b, batch, 0);
    return rows;
  }

  // The first step's loads, with one request for each 128 bytes of codes. More would delay them.
  __device__ void prefetch(const Rows& rows) const {
    const int chunk = lane * (128 / kChunkBytes);
    if (chunk >= min(chunks, lanes)) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      prefetch_to_l2(rows.matrix[r].codes + chunk * kChunkBytes);
      // Blocked scales have a line for each quad, which neighbouring rows share.
      const int block = chunk * kBlocks + (blockIdx.x * kRows + r) % 4 * 4;
      if (block < chunks * kBlocks)
        prefetch_to_l2(rows.matrix[r].scales + scale_column(p.a, block));
    }
  }

  __device__ Packed load_vector(const Row& vector, int chunk) const {
    __builtin_assume(chunk >= 0);
    Packed packed;
    load_and_keep(packed.codes, vector.codes + int64_t(chunk) * kChunkBytes);
    packed.scales = load_bytes<kBlocks>(vector.scales + scale_column(p.b, chunk * kBlocks));
    return packed;
  }

  // `meanwhile` starts the matrix's loads, behind which the vector's first ones would queue.
  template <class Action>
  __device__ void stage_vector(const Row& vector, Vector* staged, Action meanwhile) const {
    Packed first[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      first[i] = load_vector(vector, min(threadIdx.x + i * blockDim.x, chunks - 1));
    meanwhile();
    const auto keep = [&](int chunk, const Packed& packed) {
      if (chunk < chunks) staged[chunk].dequantize(packed, Dot::scales(packed.scales));
    };
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; ++i) keep(threadIdx.x + i * blockDim.x, first[i]);
    for (int chunk = threadIdx.x + 2 * blockDim.x; chunk < chunks; chunk += blockDim.x)
      keep(chunk, load_vector(vector, chunk));
    __syncthreads();
  }

  // One chunk of each row, and of the vector.
  struct Step {
    Packed matrix[kRows];
    Packed vector;
  };

  __device__ void load(Step& step, const Rows& rows, int chunk) const {
    if (chunk >= chunks) return;
    __builtin_assume(chunk >= 0);
    const int64_t column = scale_column(p.a, chunk * kBlocks);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      load_once(step.matrix[r].codes, rows.matrix[r].codes + int64_t(chunk) * kChunkBytes);
      step.matrix[r].scales = load_bytes<kBlocks>(rows.matrix[r].scales + column);
    }
    if constexpr (!kStaged) step.vector = load_vector(rows.vector, chunk);
  }

  __device__ void start_loads(Step (&steps)[kSteps], const Rows& rows) const {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) load(steps[i], rows, lane + i * lanes);
  }

  // A step's registers are refilled as soon as it is done, so loads stay in flight throughout.
  __device__ void multiply(Step (&steps)[kSteps], const Rows& rows, const Vector* staged,
                           float (&sums)[kRows]) const {
    for (int chunk = lane; chunk < chunks;) {
#pragma unroll
      for (Step& step : steps) {
        if (chunk >= chunks) break;
        Vector vector;
        if constexpr (kStaged) {
          vector = staged[chunk];
        } else {
          vector.dequantize(step.vector, Dot::scales(step.vector.scales));
        }
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          vector.accumulate(sums[r], step.matrix[r], Dot::scales(step.matrix[r].scales));
        }
        load(step, rows, chunk + kSteps * lanes);
        chunk += lanes;
      }
    }
  }

  // Leaves each row's total in the group's lane 0.
  __device__ void reduce(float (&sums)[kRows]) const {
    add_across(lanes, sums);
    if (lanes <= 32) return;
    __shared__ float warp_sums[kMaxThreads / 32][kRows];
    const int warp = threadIdx.x / 32;
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) warp_sums[warp][r] = sums[r];
    }
    __syncthreads();
    if (lane < 32) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[r] = warp_sums[warp + (lane & (lanes / 32 - 1))][r];
      add_across(lanes / 32, sums);
    }
    __syncthreads();
  }

  __device__ void run(Vector* staged) const {
    const int tile_rows = blockDim.x / lanes * kRows;
    const int row_in_tile = threadIdx.x / lanes * kRows;
    const int64_t first_tile = int64_t(blockIdx.x) * tile_rows;
    Rows rows = locate(blockIdx.y, first_tile + row_in_tile);
    prefetch(rows);
    wait_for_earlier_kernels();
    let_next_kernel_start();
    const float alpha = read_factor(p.alpha);

    for (int64_t batch = blockIdx.y; batch < p.batches; batch += gridDim.y) {
      Step steps[kSteps];
      if (batch != blockIdx.y) rows = locate(batch, first_tile + row_in_tile);
      const auto start = [&] {
        if (first_tile + row_in_tile < p.m) start_loads(steps, rows);
      };
      if constexpr (kStaged) {
        stage_vector(rows.vector, staged, start);
      } else {
        start();
      }
      const int64_t stride = int64_t(gridDim.x) * tile_rows;
      for (int64_t tile = first_tile; tile < p.m; tile += stride) {
        const int64_t row = tile + row_in_tile;
        float sums[kRows] = {};
        if (row < p.m) multiply(steps, rows, staged, sums);
        if (row + stride < p.m) start_loads(steps, rows = locate(batch, row + stride));
        reduce(sums);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if (lane == 0 && row + r < p.m) store_output(p.out, batch, row + r, 0, alpha * sums[r]);
        }
      }
    }
  }
};

template <class Gemv>
__global__ void __launch_bounds__(kMaxThreads)
    gemv_portable_kernel(const __grid_constant__ ProductParams params, int lanes_per_row) {
  extern __shared__ uint4 staged_vector[];
  Gemv{params, lanes_per_row}.run(reinterpret_cast<typename Gemv::Vector*>(staged_vector));
}

template <int kBlocks, int kRows, bool kStaged>
void launch(const ProductParams& p, const PortableGemvConfig& config, cudaStream_t stream) {
  const int64_t tiles = ceil_div(p.m, config.threads / config.lanes_per_row * kRows);
  const dim3 grid(std::min<int64_t>(ceil_div(tiles, config.tiles_per_cta), INT_MAX),
                  std::min<int64_t>(p.batches, 65535));
  using Gemv = PortableGemv<kBlocks, kRows, kStaged>;
  const int chunk_bytes = current_device().major >= 10 ? sizeof(VectorChunk<ConvertingDot, kBlocks>)
                                                       : sizeof(VectorChunk<IntegerDot, kBlocks>);
  const int bytes = kStaged ? p.k / (kBlockSize * kBlocks) * chunk_bytes : 0;
  launch_dependent<gemv_portable_kernel<Gemv>>({grid, config.threads, bytes}, stream, p,
                                               config.lanes_per_row);
}

template <int kBlocks>
auto launcher_for(const ProductParams& p, const PortableGemvConfig& config) {
  if (config.stage_vector && p.k > 0) return launch<kBlocks, 2, true>;
  if (config.rows_per_lane == 2) return launch<kBlocks, 2, false>;
  if (config.rows_per_lane == 3) return launch<kBlocks, 3, false>;
  return launch<kBlocks, 4, false>;
}

bool allows_chunks_of(int blocks, const Fp4Matrix& x) {
  return aligned_to(8 * blocks, x.codes, x.row_stride, x.batch_stride) &&
         aligned_to(blocks, x.scales, x.scale_row_stride, x.scale_batch_stride);
}

bool is_power_of_two_within(int value, int low, int high) {
  return value >= low && value <= high && (value & (value - 1)) == 0;
}

}  // namespace

void gemv_portable(const ProductParams& p, const PortableGemvConfig& config, cudaStream_t stream) {
  require(is_power_of_two_within(config.threads, 32, kMaxThreads) &&
              is_power_of_two_within(config.lanes_per_row, 1, config.threads) &&
              config.rows_per_lane >= 2 && config.rows_per_lane <= 4 && config.tiles_per_cta >= 1 &&
              (!config.stage_vector || (p.k <= kMaxStagedK && config.rows_per_lane == 2)),
          "invalid configuration for the portable GEMV");
  require(p.k % kBlockSize == 0 && p.k <= INT_MAX, "K must be a multiple of 16 below 2^31");
  require(allows_chunks_of(1, p.a) && allows_chunks_of(1, p.b),
          "the portable GEMV needs codes aligned to 8 bytes");
  if (p.m == 0 || p.batches == 0) return;
  const bool wide = p.k % 32 == 0 && allows_chunks_of(2, p.a) && allows_chunks_of(2, p.b);
  (wide ? launcher_for<2>(p, config) : launcher_for<1>(p, config))(p, config, stream);
}

static void launch_call(const ProductParams& p, const Call& call) {
  const auto [threads, lanes, rows, tiles, staged] = call.config<5>();
  gemv_portable(p, {threads, lanes, rows, tiles, bool(staged)}, call.stream);
}
const Registered<ProductParams> kRegistered("portable", launch_call);

}  // namespace nvfp4
