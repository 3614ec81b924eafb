// One token times eight rows of a weight, with no shared memory on the way and next to no set-up.
//
// A CTA takes those rows, and its warps take turns over chunks of 1,024 k. A lane holds 32 k of the
// token and of each row, so a warp's load is 512 contiguous bytes. To mma.sync, each quad's 128 k
// are a row of A and also a column of B, and the sums are on the diagonal. So each quad may belong
// to another expert.
#pragma once

#include <climits>

#include "common/addressing.cuh"
#include "common/epilogue.cuh"
#include "common/half_decode.cuh"
#include "common/launch.cuh"

namespace nvfp4::single {

constexpr int kRows = 8;
constexpr int kQuadK = 128;
constexpr int kChunkK = 8 * kQuadK;
constexpr int kMaxWarps = 8;

// Addresses cost as many instructions as decoding does, unless they are narrow and have one form
// for both scale layouts.
struct Strides {
  unsigned k;
  unsigned code_row;
  unsigned scale_row;  // within an octet
  unsigned scale_octet, scale_32_rows, scale_band, scale_quad;

  explicit Strides(const LinearParams& p) : k(p.k), code_row(p.weight.row_stride) {
    const unsigned step = p.weight.scale_row_stride;
    const bool linear = p.weight.scale_layout == ScaleLayout::kLinear;
    scale_row = linear ? step : 16;
    scale_octet = kRows * scale_row;
    scale_32_rows = linear ? 32 * step : 4;
    scale_band = linear ? 128 * step : step;
    scale_quad = linear ? 4 : 512;
  }
};

// The first of the two rows whose sums this lane ends with.
__device__ inline int lane_row() { return blockIdx.x * kRows + threadIdx.x % 4 * 2; }

template <FloatType kType>
class Chunk {
  using Decoder = AnyOrderDecoder<kType>;

 public:
  static constexpr float kRescale = Decoder::kRescale;

  // A lane past K loads the row's end again, and multiplies that by zeros.
  __device__ Chunk(const Fp4Matrix& weight, const Strides& strides, unsigned batch, unsigned lane_k)
      : k_(lane_k), valid_(lane_k < strides.k) {
    const unsigned octet = blockIdx.x, k = min(lane_k, strides.k - 32);
    const uint8_t* codes =
        weight.codes + batch * weight.batch_stride + (octet * kRows * strides.code_row + k / 2);
    const uint8_t* scales =
        weight.scales + batch * weight.scale_batch_stride +
        (octet / 16 * strides.scale_band + octet / 4 % 4 * strides.scale_32_rows +
         octet % 4 * strides.scale_octet + k / 64 * strides.scale_quad + k / 16 % 4);
#pragma unroll
    for (auto& row : codes_) {
      load_once(row, codes = kept(codes));
      codes += strides.code_row;
    }
#pragma unroll
    for (uint32_t& pair : scales_) {
      pair = load_bytes<2>(scales = kept(scales));
      scales += strides.scale_row;
    }
  }

  // Leaves in lane t of a quad that quad's sums of rows 2t and 2t + 1.
  __device__ float2 times(const uint16_t* token, bool wanted = true) const {
    uint32_t values[4][4] = {};
    if (valid_ && wanted) {
#pragma unroll
      for (int word = 0; word < 4; ++word) load_and_keep(values[word], token + k_ + 8 * word);
    }
    __syncwarp();  // or the assembler puts off some loads, to spare registers
    uint4 x[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) x[word] = Decoder::shuffle({values[word][0], values[word][1], values[word][2], values[word][3]});
    const int quad = threadIdx.x / 4 % 8;
    float2 own;
#pragma unroll
    for (int pair = 0; pair < kRows / 2; ++pair) {
      const uint32_t scales[2] = {Decoder::convert_scales(scales_[2 * pair]),
                                  Decoder::convert_scales(scales_[2 * pair + 1])};
      float sums[4] = {};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        uint32_t upper[4], lower[4];
        Decoder::decode(codes_[2 * pair][word], scales[0], word / 2, upper);
        Decoder::decode(codes_[2 * pair + 1][word], scales[1], word / 2, lower);
        mma<kType>(sums, {upper[0], lower[0], upper[1], lower[1]}, x[word].x, x[word].y);
        mma<kType>(sums, {upper[2], lower[2], upper[3], lower[3]}, x[word].z, x[word].w);
      }
      const float2 diagonal = {__shfl_sync(kWholeWarp, quad % 2 ? sums[1] : sums[0], quad / 2, 4),
                               __shfl_sync(kWholeWarp, quad % 2 ? sums[3] : sums[2], quad / 2, 4)};
      if (pair == 0 || threadIdx.x % 4 == pair) own = diagonal;
    }
    return own;
  }

 private:
  unsigned k_;
  bool valid_;
  uint32_t codes_[kRows][4];
  uint32_t scales_[kRows];
};

// Called by every thread. The first four end with the CTA's totals, added in a fixed order.
__device__ inline float2 total_of(float2 sums) {
  __shared__ float2 of_warps[kMaxWarps][4];
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2) {
    sums.x += __shfl_xor_sync(kWholeWarp, sums.x, distance);
    sums.y += __shfl_xor_sync(kWholeWarp, sums.y, distance);
  }
  if (threadIdx.x % 32 < 4) of_warps[threadIdx.x / 32][threadIdx.x % 32] = sums;
  __syncthreads();
  if (threadIdx.x >= 4) return {};
#pragma unroll
  for (int warp = 1; warp < kMaxWarps; ++warp) {
    if (warp >= blockDim.x / 32) break;
    sums.x += of_warps[warp][threadIdx.x].x;
    sums.y += of_warps[warp][threadIdx.x].y;
  }
  return sums;
}

// Row `token` of x times a batch of the weight, through the epilogue to row `place` of the output.
template <FloatType kType>
__device__ void multiply(const LinearParams& p, const Strides& strides, unsigned batch,
                         unsigned token, int place) {
  // They wait in shared memory, since registers decide how many loads an SM has in flight.
  __shared__ float scales[kRows];
  if (threadIdx.x < kRows && p.row_scales.data) {
    const int64_t index = batch * p.row_scales.batch_stride +
                          (blockIdx.x * kRows + threadIdx.x) * p.row_scales.row_stride;
    copy_async<4>(scales + threadIdx.x, static_cast<const float*>(p.row_scales.data) + index, true);
  }
  const auto* x = static_cast<const uint16_t*>(p.x.data) + token * p.x.row_stride;
  float2 sums = {};
#pragma unroll 1
  for (unsigned k = 32 * threadIdx.x; k / kChunkK * kChunkK < strides.k; k += 32 * blockDim.x) {
    const float2 part = Chunk<kType>(p.weight, strides, batch, k).times(x);
    sums = {sums.x + part.x, sums.y + part.y};
  }
  wait_for_own_copies();
  sums = total_of(sums);
  if (threadIdx.x >= 4) return;
  const int row = lane_row();
  const auto factors_of = [&](int i) {
    RowEpilogue::Raw raw{p.row_scales.data ? scales[2 * threadIdx.x + i] : 1};
    if (p.bias.data) raw.bias = load_bits(row_value_at(p.bias, 0, row + i), p.bias.type);
    return RowEpilogue::finish(p, raw, Chunk<kType>::kRescale);
  };
  const RowEpilogue first = factors_of(0), second = factors_of(1);
  const Outputs out(p, 0, place, row);
  if (p.gated) {
    out.store_gated(0, 0, first.apply(sums.x), second.apply(sums.y), true);
  } else if (p.is_by_row()) {
    out.store(0, 0, first.apply(sums.x), true);
    out.store(0, 1, second.apply(sums.y), true);
  } else {
    first.store(p, 0, place, row, sums.x);
    second.store(p, 0, place, row + 1, sums.y);
  }
}

// A warp brings some rows into L2, a line for each lane at a time.
__device__ inline void prefetch_rows(const LinearParams& p, int batch, int first, int count) {
#if __CUDA_ARCH__ >= 900
  const int blocks = p.k / kBlockSize, step = p.weight.scale_layout == ScaleLayout::kLinear ? 64 : 4;
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < 4 * min(count, int(p.n) - first); i += 32) {
    const int row = first + i / 4;
    if (i % 4 == 0) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(code_row(p.weight, batch, row)),
                   "r"(8 * blocks));
    }
    if (step == 4 && row % 8 != 0) continue;
#pragma unroll 1
    for (int block = i % 4 * step; block < blocks; block += 4 * step)
      prefetch_to_l2(scale_row(p.weight, batch, row) + scale_column(p.weight, block));
  }
#endif
}

inline LaunchShape shape_for(const LinearParams& p, int64_t jobs, int warps) {
  require(p.n >= 1 && p.n % kRows == 0 && p.n * p.weight.row_stride <= UINT_MAX &&
 p.n * p.weight.scale_row_stride / (p.weight.scale_layout == ScaleLayout::kLinear ? 1 : 64) <= UINT_MAX && CopyForms(p.weight, p.k).wide_codes &&
              aligned_to(2, p.weight.scales, p.weight.scale_row_stride, p.weight.scale_batch_stride),
          "single tokens need N a multiple of 8, K of 32, and aligned matrices under 4 GiB");
  require(jobs >= 1 && jobs <= 65535 && warps >= 1 && warps <= kMaxWarps,
          "expected 1 to 65,535 single tokens, and 1 to 8 warps");
  return {{unsigned(ceil_div(p.n, kRows)), unsigned(jobs)}, 32 * warps};
}

}  // namespace nvfp4::single
