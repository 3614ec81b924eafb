// The wgmma kernels' consumers: weights dequantised in registers are A, and tokens are B.
//
// Lane 4g + t of a warp serves the warp's rows 2g and 2g + 1, in the roles of wgmma's rows g and
// g + 8, so that its two outputs for a token are neighbours in memory. A step is four wgmmas.
//
// A Reader (readers.cuh, fp8_reader.cuh) decides which codes of a step a lane takes. It has kType,
// kRescale and what RowReader has. After start(tile), read(stage, step) loads a Piece, and
// dequantize(piece, fragments) turns that into the step's A. A Piece's loaded() depends on all its
// codes.
#pragma once

#include "sm90a/mainloop/tiles.cuh"
#include "sm90a/mainloop/wgmma.cuh"

namespace nvfp4::sm90a {

using Fragments = uint32_t[4][4];  // of a step's wgmmas; register r + 2i is of the lane's row r

// The first of this consumer thread's two rows in a tile.
__device__ inline int lane_row() { return threadIdx.x / 4 * 2; }

// Of the weight as it is stored, and not transposed.
struct RowReader {
  using Stage = WeightStage;

  __device__ static int first_row() { return lane_row(); }
  __device__ static float row_factor(int) { return 1; }  // which the lane's sums of a row lack
};

// Experts choose other rows, to suit the order of their output.
struct LaneRows {
  int first = lane_row();
  int step = 1;

  __device__ int operator[](int r) const { return first + r * step; }
};

// Where a row's scales start in a stage.
template <bool kAligned>
__device__ int scales_in_stage(const Tile& tile, int row) {
  if (kAligned || !tile.problem->forms.skewed_scales) return row * kScaleBytes;
  return row * kSkewedScaleBytes +
         scale_skew<8>(tile.problem->params.weight, tile.batch, tile.row + row);
}

// How a slot holds its steps of x: the distances between steps, and between octets of tokens.
template <int kStepCount, int kStepDistance, int kOctetDistance>
struct TokenSlot {
  static constexpr int kSteps = kStepCount, kStepBytes = kStepDistance,
                       kOctetBytes = kOctetDistance;
};

template <int kTokens>
using SlotOfBoxes = TokenSlot<steps_per_slot(kTokens), step_bytes(kTokens), step_bytes(8)>;

class Mainloop {
 public:
  __device__ Mainloop(const Pipe& weights, const Pipe& tokens)
      : weights_(weights),
        tokens_(tokens),
        first_slot_(__shfl_sync(kWholeWarp, descriptor_start(tokens.slot()), 0)),
        slot_size_(tokens.slot_bytes() / 16) {}

  // While the tensor cores work on one step, the next is dequantised into other registers, and the
  // one after that is loaded. The next tile takes `kept_slots` of tokens again: none, or all.
  //
  // A wgmma that runs on into the loop's next turn holds its registers throughout any outer loop.
  // So a kernel that switches between sizes needs kDrains, which costs 2%.
  template <int kTokens, class Slot = SlotOfBoxes<kTokens>, bool kDrains = false, class Reader>
  __device__ __forceinline__ void multiply(const Tile& tile, const Reader& reader,
                                           float (&sums)[kTokens / 2], int kept_slots = 0) {
    constexpr int kSteps = Reader::kType == FloatType::kFloat8 ? kStageSteps / 2 : kStageSteps;
    constexpr int kSlotSteps = Slot::kSteps;
    // Into the next stage. It pays where dequantising is the limit.
    constexpr bool kLooksAhead = kTokens <= 128 && kSteps == kStageSteps;
    constexpr bool kTakesTokensFirst = kTokens > 64 && kTokens <= 128;  // worth 1 to 3% either way
    const bool arrives = is_first_lane_ && kept_slots == 0;
#pragma unroll
    for (float& sum : sums) sum = 0;
    pin(sums);
    const auto take_stage = [&] {
      return reinterpret_cast<const typename Reader::Stage*>(weights_.wait_until_full());
    };
    const typename Reader::Stage* stage;
    typename Reader::Piece next;
    int stages = unsigned(tile.k_end - tile.k_begin) / kStageK, older_slot = 0, slot = 0;
    uint64_t x = 0;
    Fragments a;
    const auto take_tokens = [&](int step) {
      if (step % kSlotSteps > 0) return;
      older_slot = slot;
      slot = tokens_.index();
      x = take_slot<Slot>();
    };
    const auto prepare = [&](int step) __attribute__((always_inline)) {
      if (step == 0 && !kLooksAhead) next = reader.read(*(stage = take_stage()), 0);
      const auto piece = next;
      if (kTakesTokensFirst) take_tokens(step);
      if (step + 1 == kSteps) {
        Barrier& stage_read = weights_.empty_barrier_after(piece.loaded(), zero_);
        weights_.advance();
        const bool more = kLooksAhead && stages > 1;
        if (more) {
          stage_read.arrive();
          stage = take_stage();
        }
        // At the end it reads the old stage again, since a branch would cost many moves.
        if (kLooksAhead) next = reader.read(*stage, 0);
        if (!more) stage_read.arrive();
      } else {
        next = reader.read(*stage, step + 1);
      }
      reader.dequantize(piece, a);
      pin(a);
      if (!kTakesTokensFirst) take_tokens(step);
    };

    if (kLooksAhead) next = reader.read(*(stage = take_stage()), 0);
    if (kDrains) prepare(0);
    bool releases = kDrains && arrives;
#pragma unroll 1
    while (kDrains || stages > 0) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step > 0 || !kDrains) prepare(step);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int offset = step % kSlotSteps * Slot::kStepBytes + 32 * i;
          wgmma<Reader::kType>(sums, a[i], x + offset / 16);
        }
        wgmma_commit();
        if (step == 0 && kDrains) continue;
        wgmma_wait<1>();
        // Only wgmma reads a slot, so one lane arrives for the warp.
        if (step % kSlotSteps == 0) tokens_.empty_barrier(older_slot).arrive_if(releases);
        releases = arrives;
      }
      --stages;
      if (!kDrains) continue;
      if (stages == 0) break;
      prepare(0);
      wgmma_wait<0>();
      tokens_.empty_barrier(older_slot).arrive_if(arrives);
    }
    wgmma_wait<0>();
    pin(sums);
    tokens_.empty_barrier(slot).arrive_if(arrives);
    if (kept_slots > 0) tokens_.go_back(kept_slots);
  }

 private:
  template <class Slot>
  __device__ uint64_t take_slot() {
    // Without the shuffle, the experts' kernel makes every descriptor in a lane's own registers.
    const uint32_t start = __shfl_sync(kWholeWarp, first_slot_ + tokens_.index() * slot_size_, 0);
    const uint64_t descriptor = swizzled_descriptor<Slot::kOctetBytes>(start);
    tokens_.wait_until_full();
    tokens_.advance();
    return descriptor;
  }

  Pipe weights_;
  Pipe tokens_;
  const uint32_t first_slot_;  // shuffled, or it would be made again in every turn of the loop
  const uint32_t slot_size_;
  const uint32_t zero_ = kept(threadIdx.y);
  const bool is_first_lane_ = kept(threadIdx.x % 32) == 0;
};

}  // namespace nvfp4::sm90a
