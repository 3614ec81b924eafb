// How the loops of product_loops.h read a weight that is stored in FP8.
#pragma once

#include "cpu/product_loops.h"

namespace nvfp4::cpu {
namespace {

struct Fp8Chunk {
  const uint8_t* codes;
  const float* scales;
};

// As RowSpan. Scales may change from step to step, so a chunk brings them and the span's are 1.
class Fp8Span {
 public:
  static constexpr int kBlockBytes = 16;

  void start(const WeightRows& rows, int row, int64_t first_block, int) {
    row = least(row, rows.count - 1);
    codes_ = rows.codes[row] + kBlockBytes * first_block;
    scales_ = reinterpret_cast<const float*>(rows.scales[row]) + first_block / 2;
  }

  Fp8Chunk codes(int chunk) const {
    return {codes_ + chunk * sizeof(padded_), scales_ + chunk * kChunkBlocks / 2};
  }

  Fp8Chunk first_codes(int chunk, int blocks) const {
    __builtin_memset(padded_, 0, sizeof(padded_));
    __builtin_memcpy(padded_, codes(chunk).codes, blocks * kBlockBytes);
    return {padded_, codes(chunk).scales};
  }

  Floats scales(int) const { return all(1); }

 private:
  const uint8_t* codes_;
  const float* scales_;
  mutable uint8_t padded_[kChunkBlocks * kBlockBytes];
};

struct Fp8FloatForm : StepByStep<Fp8FloatForm> {
  static constexpr int kSteps = 8;
  template <int>
  using Span = Fp8Span;

  // The unit is undone first, since a scale may be at either end of float32.
  static Words unscaled(Fp8Chunk chunk, int step) {
    return Words(small_scales(chunk.codes + step * kLanes) * (1 / kScaleUnit) *
                 chunk.scales[step * kLanes / kFp8Columns]);
  }
  static Words scaled(Fp8Chunk chunk, int step, Floats) { return unscaled(chunk, step); }
  static constexpr auto add_products = FloatForm::add_products;
};

}  // namespace
}  // namespace nvfp4::cpu
