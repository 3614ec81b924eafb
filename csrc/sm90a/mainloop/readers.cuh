// How the lanes of mainloop.cuh take a step of 64 k, for 16-bit tokens.
#pragma once

#include "common/format/dequantizers.cuh"
#include "sm90a/mainloop/mainloop.cuh"

namespace nvfp4::sm90a {

// Lane t of a quad loads the scales of a step's block t, for its two rows.
template <bool kAligned>
class StepScales {
 public:
  struct Bytes {
    uint32_t rows[2];
  };

  __device__ void start(const Tile& tile, LaneRows rows = {}) {
    const auto offset = [&](int r) {
      return scales_in_stage<kAligned>(tile, rows[r]) + threadIdx.x % 4;
    };
    offsets_[0] = kept(offset(0));
    offsets_[1] = kAligned ? offsets_[0] + kScaleBytes : kept(offset(1));
  }

  __device__ Bytes read(const WeightStage& stage, int step) const {
    return {{stage.scales[offsets_[0] + 4 * step], stage.scales[offsets_[1] + 4 * step]}};
  }

 private:
  int offsets_[2];
};

// For tokens in their natural order, which gives lane t byte t of every word of codes.
template <FloatType kTokenType, bool kAligned>
class OrderedReader : public RowReader {
  using Dequantizer = OrderedDequantizer<kTokenType>;

 public:
  static constexpr FloatType kType = kTokenType;
  static constexpr float kRescale = Dequantizer::kRescale;
  static constexpr bool kPermutes = false, kTakesPairedRows = false;

  struct Piece {
    uint4 codes[2][2];  // two blocks of each row, twice
    typename StepScales<kAligned>::Bytes scales;

    __device__ uint32_t loaded() const {
      return codes[0][0].x | codes[0][1].x | codes[1][0].x | codes[1][1].x;
    }
  };

  // It takes only the usual rows.
  __device__ explicit OrderedReader(LaneRows = {}, bool = false) {
#pragma unroll
    for (int index = 0; index < 8; ++index)
      offsets_[index] = kept((8 * lane_row() + (index ^ lane_row() % 8)) * 16);
  }

  __device__ void start(const Tile& tile) { scales_.start(tile); }

  __device__ Piece read(const WeightStage& stage, int step) const {
    Piece piece{{}, scales_.read(stage, step)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto* row = reinterpret_cast<const uint8_t*>(stage.codes[i % 2]);
      piece.codes[i / 2][i % 2] =
          *reinterpret_cast<const uint4*>(row + offsets_[(2 * step + i / 2) ^ i % 2]);
    }
    return piece;
  }

  __device__ void dequantize(const Piece& piece, Fragments& fragments) const {
    const uint32_t own = Dequantizer::shift_scales(piece.scales.rows[0], piece.scales.rows[1]);
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const auto scales = Dequantizer::with_offsets(__shfl_sync(kWholeWarp, own, block, 4));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint4& words = piece.codes[block / 2][r];
        const uint32_t codes = block % 2 == 0 ? prmt(words.x, words.y, own_bytes_)
                                              : prmt(words.z, words.w, own_bytes_);
        Dequantizer::dequantize(codes, scales, r, fragments[block][r], fragments[block][2 + r],
                                tables_);
      }
    }
  }

 private:
  StepScales<kAligned> scales_;
  int offsets_[8];  // of the pieces of the lane's first row, in a stage
  const uint32_t own_bytes_ = kept(0x40 + 0x11 * (threadIdx.x % 4));
  const CodeTables tables_ = CodeTables().held();
};

// For tokens in the order of common/format/shuffled_tokens.cuh. Lane t takes all of a step's block
// t, which saves a fifth of the instructions.
template <FloatType kTokenType, bool kAligned>
class ShuffledReader : public RowReader {
  using Dequantizer = ShuffledDequantizer<kTokenType>;

 public:
  static constexpr FloatType kType = kTokenType;
  static constexpr float kRescale = Dequantizer::kRescale;
  static constexpr bool kPermutes = true, kTakesPairedRows = true;

  struct Piece {
    uint2 codes[2];
    typename StepScales<kAligned>::Bytes scales;

    __device__ uint32_t loaded() const { return codes[0].x | codes[1].x; }
  };

  __device__ explicit ShuffledReader(LaneRows rows = {}, bool paired_rows = false) : rows_(rows) {
#pragma unroll
    for (int i = 0; i < 2 * kStageSteps; ++i) {
      const int row = rows[i % 2], block = i / 2 * 4 + threadIdx.x % 4;
      offsets_[i / 2][i % 2] =
          kept(paired_rows ? row * kPairedRowBytes + 8 * (block + row % 2)
                           : (8 * row + (block / 2 ^ row % 8)) * 16 + block % 2 * 8);
    }
  }

  __device__ void start(const Tile& tile) { scales_.start(tile, rows_); }

  __device__ Piece read(const WeightStage& stage, int step) const {
    const auto* codes = reinterpret_cast<const uint8_t*>(stage.codes);
    return {{*reinterpret_cast<const uint2*>(codes + offsets_[step][0]),
             *reinterpret_cast<const uint2*>(codes + offsets_[step][1])},
            scales_.read(stage, step)};
  }

  __device__ void dequantize(const Piece& piece, Fragments& fragments) const {
    const uint32_t scales = Dequantizer::scales_of(piece.scales.rows[0], piece.scales.rows[1]);
#pragma unroll
    for (int word = 0; word < 2; ++word) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        uint32_t pairs[4];
        Dequantizer::dequantize(word == 0 ? piece.codes[r].x : piece.codes[r].y, scales, r, pairs);
#pragma unroll
        for (int i = 0; i < 4; ++i) fragments[2 * word + i / 2][r + i % 2 * 2] = pairs[i];
      }
    }
  }

 private:
  const LaneRows rows_;
  StepScales<kAligned> scales_;
  int offsets_[kStageSteps][2];  // of the lane's block of each row, in a stage
};

}  // namespace nvfp4::sm90a
