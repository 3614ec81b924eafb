// Tokens to NVFP4 on their way into a product. A thread takes one block of 16 values at a time, and
// a power of two of neighbouring threads, up to a CTA, share a token.
//
// The grid's x strides over the tokens, so that a CTA looks at the experts' offsets only once.
// Where tokens are few, its y shares out their blocks. To fit a token's scale, each of those CTAs
// reads the whole token, which costs less than a launch.
#include <algorithm>

#include "common/format/addressing.cuh"
#include "common/host/launch.cuh"
#include "common/work/experts.cuh"
#include "sm80/convert/quantize_block.cuh"
#include "sm80/convert/tokens.h"

namespace nvfp4 {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;
constexpr float kLargestValue = 6 * 448;

struct Block {
  int token;
  int index;
  int expert;
  int first_token;  // of the expert
  uint2 codes;
  uint32_t scale;
};

// For the 16-bit kernels.
struct Rounded {
  uint4* values;
  ScaleProducts products;

  static int row_blocks(int64_t k) { return k / kBlockSize; }

  __device__ void begin(const ScaledTokens& t) const {
    const int step = gridDim.x * gridDim.y * kThreads;
    for (int i = (blockIdx.y * gridDim.x + blockIdx.x) * kThreads + threadIdx.x; i < products.count;
         i += step)
      products.products[i] =
          read_scale(t.global_scales, 0, 0) * read_scale(products.row_scales, 0, i);
  }

  template <FloatType kType>
  __device__ void store(const Block& block, int blocks) const {
    const float half_scale = 0.5f * __low2float(scale_pair(block.scale));
    const auto four = [&](uint32_t codes) {
      const char4 twice = bit_cast<char4>(signed_bytes(codes));
      return uint2{round_pair(kType, twice.x * half_scale, twice.y * half_scale),
                   round_pair(kType, twice.z * half_scale, twice.w * half_scale)};
    };
    uint4* out = values + 2 * (int64_t(block.token) * blocks + block.index);
    for (const uint32_t word : {block.codes.x, block.codes.y}) {
      const uint2 low = four(word), high = four(word >> 16);
      *out++ = {low.x, low.y, high.x, high.y};
    }
  }
};

// For FP4 tensor cores, which also read the columns that pad the scales.
struct Packed {
  uint2* codes;
  Fp4Matrix matrix;

  static int row_blocks(int64_t k) { return ceil_div(k, 64) * 4; }

  __device__ void begin(const ScaledTokens&) const {}

  template <FloatType>
  __device__ void store(const Block& block, int blocks) const {
    const int64_t row =
        128 * first_band_of(block.expert, block.first_token) + block.token - block.first_token;
    const_cast<uint8_t*>(scale_row(matrix, 0, row))[scale_column(matrix, block.index)] =
        block.scale;
    if (block.index < blocks) codes[int64_t(block.token) * blocks + block.index] = block.codes;
  }
};

// Over this thread's share of a token's pieces of 16 bytes.
template <FloatType kType>
__device__ float amax_of_pieces(const uint4* token, int pieces, int lanes) {
  uint32_t most = 0;
#pragma unroll 1
  for (int at = threadIdx.x & (lanes - 1); at < pieces; at += kLoads * lanes) {
    uint32_t words[kLoads][4];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      load_shared_line(words[i], token + min(at + i * lanes, pieces - 1));
#pragma unroll
    for (int i = 0; i < 4 * kLoads; ++i) most = larger_magnitudes(most, words[i / 4][i % 4], false);
  }
  return float_of(max(most >> 16, most & 0xFFFF), kType);
}

// Over the threads that share a token. Called by every thread, with alternate `turn`s.
__device__ float amax_of_lanes(float amax, int lanes, int turn) {
  __shared__ uint32_t of_warps[2][kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned sharers = lanes < 32 ? ((1u << lanes) - 1) << (lane & -lanes) : kWholeWarp;
  const uint32_t most = __reduce_max_sync(sharers, __float_as_uint(amax));
  if (lanes <= 32) return __uint_as_float(most);
  if (lane == 0) of_warps[turn][warp] = most;
  __syncthreads();
  const int other = warp ^ (lane & (lanes / 32 - 1));
  return __uint_as_float(__reduce_max_sync(kWholeWarp, of_warps[turn][other]));
}

template <FloatType kType, class Output>
__global__ void __launch_bounds__(kThreads)
    quantize_tokens_kernel(const __grid_constant__ ScaledTokens t,
                           const __grid_constant__ Output output, int row_blocks, int lane_bits) {
  extern __shared__ __align__(16) uint8_t shared[];
  auto& table = *reinterpret_cast<ExpertTable*>(shared);
  const int blocks = t.k / kBlockSize, lanes = 1 << lane_bits, at_once = kThreads >> lane_bits;
  const int first_block = blockIdx.y * lanes + (threadIdx.x & (lanes - 1));
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (t.offsets) table.fill(t.experts, t.count, t.offsets, 1);
  output.begin(t);
#pragma unroll 1
  for (int first = blockIdx.x * at_once, turn = 0; first < t.count; first += gridDim.x * at_once) {
    Block block{first + int(threadIdx.x >> lane_bits)};
    const bool exists = block.token < t.count;
    const auto* token = static_cast<const uint4*>(t.x.data) + block.token * (t.x.row_stride / 8);
    // Tokens past the last offset count as the last expert's.
    if (t.offsets) {
      block.expert = block.token < table.pieces() ? table[block.token].expert : t.experts - 1;
      block.first_token = table.begin_of(block.expert);
    }
    float values[kBlockSize] = {};
    if (exists && first_block < blocks) load_block<kType>(token, first_block, values);
    float global_scale = read_scale(t.global_scales, block.expert, 0);
    const float other_amax = t.fitted_scales && exists && blocks > lanes
                                 ? amax_of_pieces<kType>(token, 2 * blocks, lanes)
                                 : 0;
    float amax = amax_of(values);
    if (t.fitted_scales) {
      const float largest = amax_of_lanes(max_keeping_nan(amax, other_amax), lanes, turn ^= 1);
      global_scale = scale_that_fits(largest, kLargestValue);
      if (exists && first_block == 0) t.fitted_scales[block.token] = global_scale;
    }
#pragma unroll 1
    for (block.index = first_block; exists && block.index < row_blocks;
         block.index += gridDim.y * lanes) {
      block.scale = 0;
      if (block.index < blocks) {
        if (block.index > first_block) {
          load_block<kType>(token, block.index, values);
          amax = amax_of(values);
        }
        block.scale = block_scale(amax, global_scale);
        block.codes = block_codes(values, block.scale, global_scale);
      }
      output.template store<kType>(block, blocks);
    }
  }
}

template <class Output>
void launch(const ScaledTokens& t, const Output& output, cudaStream_t stream) {
  require(t.count > 0 && t.count <= 1 << 30 && t.k > 0 && t.k <= 1 << 30 && t.k % kBlockSize == 0 &&
              (!t.offsets || (t.experts >= 1 && t.experts <= kMaxExperts)),
          "expected up to 2^30 tokens of whole blocks, and 1 to 1,024 experts");
  const int row_blocks = Output::row_blocks(t.k);
  int lane_bits = 0;
  while (1 << lane_bits < std::min(row_blocks, kThreads)) ++lane_bits;
  const DeviceInfo& device = current_device();
  const int sms = device.sm_count;
  const int ctas = std::min<int64_t>(ceil_div(t.count, kThreads >> lane_bits), 16 * sms);
  const dim3 grid(ctas, std::min(ceil_div(row_blocks, kThreads), ceil_div(2 * sms, ctas)));
  const auto launcher = t.x.type == FloatType::kFloat16
                            ? launch_dependent<quantize_tokens_kernel<FloatType::kFloat16, Output>,
                                               ScaledTokens, Output, int, int>
                            : launch_dependent<quantize_tokens_kernel<FloatType::kBFloat16, Output>,
                                               ScaledTokens, Output, int, int>;
  // CTAs that start early crowd onto the few SMs that the kernel ahead leaves free, and then are
  // the last to finish. Shared memory that they do not use keeps them to two an SM.
  const int all_ctas = grid.x * grid.y;
  const bool may_crowd = launches_overlap(device) && all_ctas > 4 && all_ctas <= 2 * sms;
  const int shared_bytes = may_crowd   ? device.shared_bytes_per_cta / 2 - 6000
                           : t.offsets ? sizeof(ExpertTable)
                                       : 0;
  launcher({grid, kThreads, shared_bytes}, stream, t, output, row_blocks, lane_bits);
}

}  // namespace

void round_tokens(const ScaledTokens& tokens, void* values, const ScaleProducts& products,
                  cudaStream_t stream) {
  launch(tokens, Rounded{static_cast<uint4*>(values), products}, stream);
}

void pack_tokens(const ScaledTokens& tokens, uint8_t* codes, uint8_t* scales, cudaStream_t stream) {
  const Fp4Matrix matrix{codes, 0, 0, scales, ScaleLayout::kBlocked, ceil_div(tokens.k, 64) * 512};
  launch(tokens, Packed{reinterpret_cast<uint2*>(codes), matrix}, stream);
}

}  // namespace nvfp4
