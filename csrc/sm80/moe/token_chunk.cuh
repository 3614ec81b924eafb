// One token times eight rows of a weight, with no shared memory on the way and next to no set-up.
//
// A CTA takes those rows, and its warps take turns over chunks of 1,024 k. A lane holds 32 k of the
// token and of each row, so a warp's load is 512 contiguous bytes. To mma.sync, each quad's 128 k
// are a row of A and also a column of B, and the sums are on the diagonal. So each quad may belong
// to another expert.
#pragma once

#include "common/format/addressing.cuh"
#include "common/format/dequantizers.cuh"

namespace nvfp4::chunks {

constexpr int kRows = 8;
constexpr int kQuadK = 128;
constexpr int kChunkK = 8 * kQuadK;
constexpr int kMaxWarps = 8;

// Addresses cost as many instructions as dequantising does, unless they are narrow and have one
// form for both scale layouts.
struct Strides {
  unsigned k;
  unsigned code_row;
  unsigned scale_row;  // within an octet
  unsigned scale_octet, scale_32_rows, scale_band, scale_quad;

  Strides(const LinearParams& p, bool by_blocks) : k(p.k), code_row(p.weight.row_stride) {
    const unsigned step = p.weight.scale_row_stride;
    const bool linear = p.weight.scale_layout == ScaleLayout::kLinear;
    scale_row = linear ? step : kBlockedRowStride;
    scale_octet = kRows * scale_row;
    scale_32_rows = linear ? 32 * step : 4;
    scale_band = linear ? 128 * step : step;
    scale_quad = linear ? 4 : kBlockedQuadStride;
    const bool is_aligned = CopyForms(p.weight, p.k).wide_codes &&
                            aligned_to(2, p.weight.scales, step, p.weight.scale_batch_stride);
    require(p.n % kRows == 0 && (is_aligned || by_blocks),
            "expected N a multiple of 8, K a multiple of 32, and aligned rows");
    const int64_t scale_rows = linear ? p.n : ceil_div(p.n, 128);
    require((p.n * p.weight.row_stride | scale_rows * p.weight.scale_row_stride) >> 32 == 0,
            "expected an expert to span less than 4 GiB");
  }
};

// The first of the two rows whose sums this lane ends with.
__device__ inline int lane_row() { return blockIdx.x * kRows + threadIdx.x % 4 * 2; }

// kByBlocks loads a lane's two blocks apart, which a K that is an odd multiple of 16 needs.
template <FloatType kType, bool kByBlocks = false>
class Chunk {
  using Dequantizer = AnyOrderDequantizer<kType>;

 public:
  static constexpr float kRescale = Dequantizer::kRescale;

  // A lane past K loads the row's end again, and multiplies that by zeros.
  __device__ Chunk(const Fp4Matrix& weight, const Strides& strides, unsigned batch, unsigned lane_k)
      : k_(lane_k), valid_{lane_k < strides.k, lane_k + kByBlocks * kBlockSize < strides.k} {
    const unsigned octet = blockIdx.x, k = min(lane_k, strides.k - (kByBlocks ? 16 : 32));
    const uint8_t* codes =
        weight.codes + batch * weight.batch_stride + (octet * kRows * strides.code_row + k / 2);
    const uint8_t* scales =
        weight.scales + batch * weight.scale_batch_stride +
        (octet / 16 * strides.scale_band + octet / 4 % 4 * strides.scale_32_rows +
         octet % 4 * strides.scale_octet + k / 64 * strides.scale_quad + k / 16 % 4);
#pragma unroll
    for (auto& row : codes_) {
      codes = kept(codes);
      if constexpr (kByBlocks) {
        auto& blocks = reinterpret_cast<uint32_t (&)[2][2]>(row);
        load_shared_line(blocks[0], codes);
        load_shared_line(blocks[1], codes + 8 * valid_[1]);
      } else {
        load_once(row, codes);
      }
      codes += strides.code_row;
    }
#pragma unroll
    for (uint32_t& pair : scales_) {
      scales = kept(scales);
      pair = kByBlocks
                 ? multiply_add(load_bytes<1>(scales + valid_[1]), 1 << 8, load_bytes<1>(scales))
                 : load_bytes<2>(scales);
      scales += strides.scale_row;
    }
  }

  // Leaves in lane t of a quad that quad's sums of rows 2t and 2t + 1.
  __device__ float2 times(const uint16_t* token, bool wanted) const {
    uint32_t values[4][4] = {};
    if (valid_[0] && wanted) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if (!kByBlocks || valid_[word / 2]) load_and_keep(values[word], token + k_ + 8 * word);
      }
    }
    __syncwarp();  // or the assembler puts off some loads, to spare registers
    uint4 x[4];
#pragma unroll
    for (int word = 0; word < 4; ++word)
      x[word] = Dequantizer::shuffle(
          {values[word][0], values[word][1], values[word][2], values[word][3]});
    const int quad = threadIdx.x / 4 % 8;
    float2 own;
#pragma unroll
    for (int pair = 0; pair < kRows / 2; ++pair) {
      const uint32_t scales[2] = {Dequantizer::convert_scales(scales_[2 * pair]),
                                  Dequantizer::convert_scales(scales_[2 * pair + 1])};
      float sums[4] = {};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        uint32_t upper[4], lower[4];
        Dequantizer::dequantize(codes_[2 * pair][word], scales[0], word / 2, upper);
        Dequantizer::dequantize(codes_[2 * pair + 1][word], scales[1], word / 2, lower);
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
  bool valid_[2];  // each of the two blocks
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

}  // namespace nvfp4::chunks
