// A thread decodes four times 16 bytes of output, so that its small loads overlap.
//
// A short launch is mostly latency, so it may guess: it decodes its input while earlier kernels
// still run, stores that once they finish, and stores again if a second read finds other bytes.
#pragma once

#include "common/addressing.cuh"
#include "common/decode.cuh"
#include "common/epilogue.cuh"
#include "common/half_decode.cuh"
#include "common/math.h"
#include "common/shuffled_tokens.cuh"
#include "sm80/convert.h"

namespace nvfp4::sm80 {

constexpr int kDequantizeThreads = 256;

constexpr int kItems = 4;  // of a thread, each 16 bytes of output

// The same k of four neighbouring rows, so that a warp's stores are contiguous.
template <int kValues>
class FourRows {
 public:
  __host__ __device__ static int64_t threads(const DequantizeParams& p) {
    return p.batches * ceil_div(p.rows, kItems) * (p.k / kValues);
  }

  __device__ FourRows(const DequantizeParams& p, int64_t thread) : pieces_(p.k / kValues) {
    const int64_t groups = ceil_div(p.rows, kItems), group = thread / pieces_;
    k_ = (thread - group * pieces_) * kValues;
    batch = p.batches == 1 ? 0 : group / groups;
    first_row_ = (group - batch * groups) * kItems;
    last_item_ = min(p.rows - first_row_, int64_t{kItems}) - 1;
    out_ = static_cast<uint4*>(p.out) + (batch * p.rows + first_row_) * pieces_ + k_ / kValues;
  }

  __device__ int64_t row(int item) const { return first_row_ + min(item, last_item_); }
  __device__ int k(int) const { return k_; }
  __device__ static void arrange(uint4 (&)[kItems]) {}

  __device__ void store(const uint4 (&values)[kItems]) const {
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (item <= last_item_) out_[item * pieces_] = values[item];
    }
  }

  int64_t batch;

 private:
  uint4* out_;
  int64_t first_row_;
  int pieces_;
  int last_item_;
  int k_;
};

// Half a run of one row (common/shuffled_tokens.cuh). K is a whole number of runs.
class ShuffledHalf {
 public:
  __host__ __device__ static int64_t threads(const DequantizeParams& p) {
    return p.batches * p.rows * (p.k / kShuffledHalf);
  }

  __device__ ShuffledHalf(const DequantizeParams& p, int64_t thread)
      : out_(static_cast<uint4*>(p.out) + kItems * thread) {
    const int64_t halves = p.k / kShuffledHalf, row = thread / halves;
    half_ = thread - row * halves;
    batch = p.batches == 1 ? 0 : row / p.rows;
    row_ = row - batch * p.rows;
  }

  __device__ int64_t row(int) const { return row_; }
  __device__ int k(int item) const { return k_of_half(half_, item); }
  __device__ static void arrange(uint4 (&values)[kItems]) { shuffle_half(values); }

  __device__ void store(const uint4 (&values)[kItems]) const {
#pragma unroll
    for (int item = 0; item < kItems; ++item) out_[item] = values[item];
  }

  int64_t batch;

 private:
  uint4* out_;
  int64_t row_;
  int half_;
};

template <FloatType kType, bool kShuffled = false>
struct Dequantizer {
  static constexpr int kValues = kType == FloatType::kFloat32 ? 4 : 8;
  using Items = std::conditional_t<kShuffled, ShuffledHalf, FourRows<kValues>>;

  // A guess is in bfloat16, with no global scales.
  template <bool kGuess>
  __device__ static void run(const DequantizeParams& p, int64_t thread) {
    if (thread >= Items::threads(p)) return;
    const Items items(p, thread);
    const auto load = [&](uint32_t (&codes)[kItems], uint32_t (&scales)[kItems]) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const uint8_t* code = code_row(p.matrix, items.batch, items.row(i)) + items.k(i) / 2;
        const uint8_t* scale = scale_row(p.matrix, items.batch, items.row(i)) +
                               scale_column(p.matrix, items.k(i) / kBlockSize);
        codes[i] = kGuess ? load_afresh<kValues / 2>(code) : load_bytes<kValues / 2>(code);
        scales[i] = kGuess ? load_afresh<1>(scale) : load_bytes<1>(scale);
      }
    };
    uint32_t old_codes[kItems], old_scales[kItems], codes[kItems], scales[kItems];
    uint4 values[kItems];
    if constexpr (kGuess) {
      load(old_codes, old_scales);
#pragma unroll
      for (int i = 0; i < kItems; ++i) values[i] = decode_unscaled(old_codes[i], old_scales[i]);
      Items::arrange(values);
      finish_first(values);
    }
    // A CTA's first thread always gets here, so no kernel ends before those ahead of it.
    wait_for_earlier_kernels();
    load(codes, scales);
    if constexpr (kGuess) {
      items.store(values);
      bool differs = false;
#pragma unroll
      for (int i = 0; i < kItems; ++i)
        differs |= codes[i] != old_codes[i] || scales[i] != old_scales[i];
      if (!differs) return;
    }
    float global_scales[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i)
      global_scales[i] = kGuess ? 1 : read_scale(p.global_scales, items.batch, items.row(i));
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] = decode(codes[i], scales[i], global_scales[i]);
    Items::arrange(values);
    items.store(values);
  }

  // The assembler would move this work after the wait, unless a branch needs it.
  __device__ static void finish_first(const uint4 (&values)[kItems]) {
    uint32_t all = ~0u;
#pragma unroll
    for (const uint4& four : values) all &= four.x & four.y & four.z & four.w;
    if (all == ~0u) __nanosleep(0);
  }

  __device__ static uint4 decode_unscaled(uint32_t codes, uint32_t scale_byte) {
    using Decoder = OrderedDecoder<FloatType::kBFloat16>;
    const Decoder::Scales scales = Decoder::with_offsets(Decoder::convert_scales(scale_byte));
    uint4 values;
    Decoder::decode(codes, scales, 0, values.x, values.y);
    Decoder::decode(codes >> 16, scales, 0, values.z, values.w);
    return values;
  }

  __device__ static uint4 decode(uint32_t codes, uint32_t scale_byte, float global_scale) {
    // Under the exponent of 2^15, a byte in bits 8 to 15 counts in ones.
    constexpr float kOffset = 0x1p15f + kCodeBias;
    const float half_scale = 0.5f * __low2float(scale_pair(scale_byte));
    float v[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const uint32_t bits =
          prmt(biased_bytes(codes >> i / 4 * 16), 0x47000000u, 0x7404 + i % 4 * 0x10);
      v[i] =
          __fmul_rn(fmaf(__uint_as_float(bits), half_scale, -kOffset * half_scale), global_scale);
    }
    if constexpr (kType == FloatType::kFloat32) {
      return bit_cast<uint4>(float4{v[0], v[1], v[2], v[3]});
    } else {
      return {round_pair(kType, v[0], v[1]), round_pair(kType, v[2], v[3]),
              round_pair(kType, v[4], v[5]), round_pair(kType, v[6], v[7])};
    }
  }
};

}  // namespace nvfp4::sm80
