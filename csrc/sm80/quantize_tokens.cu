// Tokens to NVFP4 on their way into a product. A thread takes one block of 16 values at a time,
// and the grid strides over the blocks, so that a CTA looks at the experts' offsets only once.
#include <algorithm>

#include "common/addressing.cuh"
#include "common/experts.cuh"
#include "common/launch.cuh"
#include "sm80/quantize_block.cuh"
#include "sm80/tokens.h"

namespace nvfp4 {
namespace {

constexpr int kThreads = 256;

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
    for (int i = blockIdx.x * kThreads + threadIdx.x; i < products.count; i += gridDim.x * kThreads)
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

template <FloatType kType, class Output>
__global__ void __launch_bounds__(kThreads)
    quantize_tokens_kernel(const __grid_constant__ ScaledTokens t,
                           const __grid_constant__ Output output, int row_blocks) {
  extern __shared__ __align__(16) uint8_t shared[];
  auto& table = *reinterpret_cast<ExpertTable*>(shared);
  const int blocks = t.k / kBlockSize, step = gridDim.x * kThreads;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (t.offsets) table.fill(t.experts, t.count, t.offsets, 1);
  output.begin(t);
  const int start = blockIdx.x * kThreads + threadIdx.x;
#pragma unroll 1
  for (int token = start / row_blocks, index = start % row_blocks; token < t.count;) {
    Block block{token, index};
    // Tokens past the last offset count as the last expert's.
    if (t.offsets) {
      block.expert = token < table.pieces() ? table[token].expert : t.experts - 1;
      block.first_token = table.begin_of(block.expert);
    }
    if (index < blocks) {
      float values[kBlockSize];
      load_block<kType>(static_cast<const uint16_t*>(t.x.data) + token * t.x.row_stride, index,
                        values);
      const float global_scale = read_scale(t.global_scales, block.expert, 0);
      block.scale = block_scale(values, global_scale);
      block.codes = block_codes(values, block.scale, global_scale);
    }
    output.template store<kType>(block, blocks);
    index += step % row_blocks;
    token += step / row_blocks + (index >= row_blocks);
    index -= index >= row_blocks ? row_blocks : 0;
  }
}

template <class Output>
void launch(const ScaledTokens& t, const Output& output, cudaStream_t stream) {
  require(t.count > 0 && t.count <= 1 << 30 && t.k > 0 && t.k <= 1 << 30 && t.k % kBlockSize == 0 &&
              (!t.offsets || (t.experts >= 1 && t.experts <= kMaxExperts)),
          "expected up to 2^30 tokens of whole blocks, and 1 to 1,024 experts");
  const int row_blocks = Output::row_blocks(t.k);
  const unsigned ctas =
      std::min<int64_t>(ceil_div(t.count * row_blocks, kThreads), 16 * current_device().sm_count);
  const auto launcher = t.x.type == FloatType::kFloat16
                            ? launch_dependent<quantize_tokens_kernel<FloatType::kFloat16, Output>,
                                               ScaledTokens, Output, int>
                            : launch_dependent<quantize_tokens_kernel<FloatType::kBFloat16, Output>,
                                               ScaledTokens, Output, int>;
  launcher({ctas, kThreads, t.offsets ? int(sizeof(ExpertTable)) : 0}, stream, t, output,
           row_blocks);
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
