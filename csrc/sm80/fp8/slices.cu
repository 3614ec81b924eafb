// A slice of an FP8 weight in 16 bits, for torch's product.
//
// The slice is a run of pieces of eight codes, and a CTA's threads take turns over 1,024 of them.
#include "common/host/launch.cuh"
#include "sm80/fp8/weight.cuh"

namespace nvfp4 {
namespace {

constexpr int kThreads = 256;
constexpr int kPieces = 4;
constexpr int kPieceK = 8;

template <FloatType kType>
__global__ void __launch_bounds__(kThreads)
    fp8_slice_kernel(const __grid_constant__ Fp8SliceParams p, Divisor pieces_of_row) {
  const Fp8Weight& weight = p.weight;
  const unsigned first = blockIdx.x * kThreads * kPieces + threadIdx.x;
  const unsigned count = p.rows * pieces_of_row.value();
  wait_for_earlier_kernels();
  let_next_kernel_start();
  // All the loads come before any use, so that they overlap.
  uint32_t codes[kPieces][2], scale_bits[kPieces][1];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    unsigned piece = min(first + i * kThreads, count - 1);
    const int row = p.first_row + pieces_of_row.take_from(piece);
    const int column = p.first_column + piece * kPieceK;
    load_once(codes[i], weight.codes + int64_t(row) * weight.k + column);
    if (p.scaled) load_scales(weight, {first_scale_of(weight, row)}, column, scale_bits[i]);
  }
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const float scale = p.scaled ? scale_of(weight, scale_bits[i][0]) : 1.0f;
    const auto pair = [&](int index) {
      const uint32_t halves = widen_pair<FloatType::kFloat16>(codes[i][index / 2], index % 2);
      const float2 values = __half22float2(bit_cast<__half2>(halves));
      return round_pair(kType, values.x * scale, values.y * scale);
    };
    if (first + i * kThreads < count)
      static_cast<uint4*>(p.out)[first + i * kThreads] = {pair(0), pair(1), pair(2), pair(3)};
  }
}

}  // namespace

void dequantize_fp8(const Fp8SliceParams& p, cudaStream_t stream) {
  const int64_t pieces = int64_t(p.rows) * p.columns / kPieceK;
  require((p.first_column | p.columns) % kPieceK == 0 && pieces > 0 && pieces <= INT32_MAX &&
              aligned_to(16, p.out),
          "expected a slice of whole pieces of 8 codes, and an out that is aligned to 16 bytes");
  const LaunchShape shape{unsigned(ceil_div(pieces, kThreads * kPieces)), kThreads};
  const Divisor pieces_of_row(p.columns / kPieceK);
  if (p.type == FloatType::kFloat16) {
    launch_dependent<fp8_slice_kernel<FloatType::kFloat16>>(shape, stream, p, pieces_of_row);
  } else {
    launch_dependent<fp8_slice_kernel<FloatType::kBFloat16>>(shape, stream, p, pieces_of_row);
  }
}

}  // namespace nvfp4
