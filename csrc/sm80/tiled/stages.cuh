// The portable kernel's tiles, their stages in shared memory, and the copies that fill those.
#pragma once

#include "sm80/tiled/walk.cuh"

namespace nvfp4::sm80 {

constexpr int kStepK = 64;  // a block for each lane of a quad
constexpr int kStepBytes = kStepK / 2;
constexpr int kSumsBarrier = 1;
constexpr int kLeastSharedBytes = 101376;  // of any GPU from Ampere on

// A warp takes all the tokens, some rows, and kWarpSteps steps of every stage.
template <int kTokens_, int kRows_, int kRowWarps_, int kKWarps_, int kWarpSteps_, int kStages_,
          int kProducerWarps_ = 4>
struct TileShape {
  static constexpr int kTokens = kTokens_, kRows = kRows_, kRowWarps = kRowWarps_,
                       kKWarps = kKWarps_, kWarpSteps = kWarpSteps_, kStages = kStages_,
                       kProducerWarps = kProducerWarps_;
  // With no producers, a second CTA multiplies while the first copies.
  static constexpr int kCtasPerSm = kProducerWarps > 0 ? 1 : 2;
  static constexpr int kOwners = 32 * kRowWarps;  // threads that end with the sums
  static constexpr int kConsumers = kOwners * kKWarps;
  static constexpr int kThreads = kConsumers + 32 * kProducerWarps;
  static constexpr int kCopiers = kProducerWarps > 0 ? 32 * kProducerWarps : kThreads;
  static constexpr int kRowTiles = kRows / kRowWarps / 16;  // of a warp
  static constexpr int kOctets = kTokens / 8;
  static constexpr int kSteps = kKWarps * kWarpSteps;
  static constexpr int kStageK = kSteps * kStepK;

  // A row of scales has a word more, since its first may start anywhere in a word.
  static constexpr int kScalePitch = 4 * (kSteps + 1);
  static constexpr int kTokenPitch = 2 * kStageK + 16;  // padded against bank conflicts
  static constexpr int kScalesOffset = kRows * kSteps * kStepBytes;
  static constexpr int kTokensOffset = kScalesOffset + kRows * kScalePitch;
  static constexpr int kStageBytes = ceil_div(kTokensOffset + kTokens * kTokenPitch, 128) * 128;
  static constexpr int kSharedBytes = kStages * kStageBytes + 128;  // and their barriers

  static_assert(kCtasPerSm * (kSharedBytes + 1024) <= kLeastSharedBytes + 1024);

  // A half warp reads one step of four alternate rows, which this puts in different banks.
  __device__ static int code_offset(int row, int step) {
    const unsigned index = row * kSteps + step;
    return (index ^ (index / (kSteps > 1 ? 2 * kSteps : 4) & 3)) * kStepBytes;
  }

  __device__ static int warp_row() { return threadIdx.x / 32 % kRowWarps * kRowTiles * 16; }
  __device__ static int warp_step() { return threadIdx.x / kOwners * kWarpSteps; }
  // The first of a lane's two neighbouring rows, in its first 16.
  __device__ static int lane_row() { return warp_row() + threadIdx.x % 32 / 4 * 2; }
};

// A CTA's threads over kRows rows of kPieces pieces, in passes of whole rows.
template <int kThreads, int kRows, int kPieces>
struct Cover {
  static constexpr int kPassRows = kThreads / kPieces;
  static constexpr int kPasses = ceil_div(kRows, kPassRows);
  static_assert(kThreads % kPieces == 0 && (kPasses == 1 || kRows % kPassRows == 0));

  __device__ static int row() { return threadIdx.x % kThreads / kPieces; }
  __device__ static int piece() { return threadIdx.x % kPieces; }
  __device__ static bool takes_part() { return kPassRows <= kRows || row() < kRows; }

  const uint8_t* from;  // for the first pass of the next stage
  int rows_left;        // from this thread's first on
  int to;

  __device__ bool has(int pass) const { return pass * kPassRows < rows_left; }
};

// Runs ahead of the products, from one segment into the next. Past K, scales and tokens become
// zeros. Rows and tokens past their end may be anything, since their sums are dropped.
template <class Shape, class Tiles>
class StageLoader {
  using Codes = Cover<Shape::kCopiers, Shape::kRows, 2 * Shape::kSteps>;
  using Scales = Cover<Shape::kCopiers, Shape::kRows, Shape::kSteps>;
  using Tokens = Cover<Shape::kCopiers, Shape::kTokens, Shape::kStageK / 8>;
  static_assert(Shape::kConsumers % Shape::kCopiers == 0);
  static_assert(Codes::kPassRows % (Shape::kSteps > 1 ? 2 : 16) == 0, "see copy_codes");
  static_assert(Scales::kPasses <= 8 && Scales::kPassRows % 4 == 0, "passes share a skew");

  // Threads that also multiply have no time for checks, so only whole, aligned tiles are plain.
  static constexpr bool kUnchecked = Shape::kProducerWarps == 0;

 public:
  __device__ explicit StageLoader(const Walk<Tiles>& walk) : walk_(walk) {
    codes_.to =
        kept(Shape::code_offset(Codes::row(), Codes::piece() / 2) + Codes::piece() % 2 * 16);
    scales_.to =
        kept(Shape::kScalesOffset + Scales::row() * Shape::kScalePitch + 4 * Scales::piece());
    tokens_.to =
        kept(Shape::kTokensOffset + Tokens::row() * Shape::kTokenPitch + 16 * Tokens::piece());
    start_segment();
  }

  // Waits for earlier kernels. If they may still run, the first stages come into L2 meanwhile.
  __device__ void wait_with_prefetch() const {
#if __CUDA_ARCH__ >= 900
    if (overlaps_) prefetch();
#endif
    wait_for_earlier_kernels();
  }

  __device__ bool has_more() {
    if (stages_left_ == 0) start_segment();
    return stages_left_ > 0;
  }

  __device__ void fill(uint32_t stage) {
    if (plain_stages_ > 0) {
      copy<true>(stage);
    } else {
      copy<false>(stage);
    }
  }

 private:
  __device__ void prefetch() const {
#pragma unroll 1
    for (int stage = 0; stage < min(stages_left_, Shape::kStages - 1); ++stage) {
      const int k = stage * Shape::kStageK;
#pragma unroll
      for (int pass = 0; pass < Codes::kPasses; ++pass) {
        if (Codes::piece() % 4 == 0 && codes_.has(pass) && k + 32 * Codes::piece() < k_left_)
          prefetch_to_l2(codes_.from + pass * code_step_ + k / 2);
      }
#pragma unroll
      for (int pass = 0; pass < Scales::kPasses; ++pass) {
        if (scales_.has(pass) && k + Scales::piece() * kStepK < k_left_)
          prefetch_to_l2(scales_of(pass) + stage * scale_advance_);
      }
    }
  }

  __device__ void start_segment() {
    if (walk_.done()) return;
    const Segment segment = walk_.next();
    const LinearParams& p = segment.problem->params;
    const int k = segment.begin * Shape::kStageK;
    const int rows = min(int(p.n) - segment.row, Shape::kRows);
    stages_left_ = segment.end - segment.begin;
    k_left_ = p.k - k;
    overlaps_ = segment.problem->overlaps;
    wide_codes_ = segment.problem->forms.wide_codes;
    skewed_scales_ = segment.problem->forms.skewed_scales;
    plain_stages_ = min(stages_left_, (k_left_ - skewed_scales_ * kStepK) / Shape::kStageK);
    if (kUnchecked &&
        (rows < Shape::kRows || segment.tokens < Shape::kTokens || !wide_codes_ || skewed_scales_))
      plain_stages_ = 0;

    codes_.rows_left = rows - Codes::row();
    codes_.from =
        code_row(p.weight, segment.batch, segment.row + Codes::row()) + k / 2 + 16 * Codes::piece();
    code_step_ = Codes::kPassRows * p.weight.row_stride;

    const auto row_of = [&](int pass) {
      const int row = segment.row + Scales::row() + pass * Scales::kPassRows;
      return scale_row(p.weight, segment.batch, row);
    };
    scales_.rows_left = rows - Scales::row();
    scale_skew_ = uintptr_t(row_of(0)) % 4;
    scales_.from = row_of(0) - scale_skew_ +
                   int64_t(k / kStepK + Scales::piece()) * scale_quad_stride(p.weight);
#pragma unroll
    for (int bit = 0; 1 << bit < Scales::kPasses; ++bit)
      scale_steps_[bit] = row_of(1 << bit) - row_of(0);
    scale_advance_ = Shape::kSteps * scale_quad_stride(p.weight);

    token_count_ = segment.tokens;
    tokens_.rows_left = segment.tokens - Tokens::row();
    tokens_.from = static_cast<const uint8_t*>(p.x.data) +
                   2 * (segment.batch * p.x.batch_stride +
                        (segment.token + Tokens::row()) * p.x.row_stride + k + 8 * Tokens::piece());
    token_step_ = 2 * Tokens::kPassRows * p.x.row_stride;
  }

  // In both layouts, each bit of a row's number adds its own offset.
  __device__ const uint8_t* scales_of(int pass) const {
    const uint8_t* from = scales_.from;
#pragma unroll
    for (int bit = 0; 1 << bit < Scales::kPasses; ++bit)
      from += pass >> bit & 1 ? scale_steps_[bit] : 0;
    return from;
  }

  // A plain stage is far enough from the end of K to need no checks against it.
  template <bool kPlain>
  __device__ void copy(uint32_t stage) {
    if (Codes::takes_part()) copy_codes<kPlain>(stage);
    if (Scales::takes_part()) copy_scales<kPlain>(stage + scales_.to);
    if (Tokens::takes_part()) copy_tokens<kPlain>(stage + tokens_.to);
    codes_.from += Shape::kStageK / 2;
    scales_.from += scale_advance_;
    tokens_.from += 2 * Shape::kStageK;
    k_left_ -= Shape::kStageK;
    plain_stages_ -= kPlain;
    --stages_left_;
  }

  template <bool kPlain, class Part>
  __device__ static bool has_row(const Part& part, int pass) {
    return (kPlain && kUnchecked) || part.has(pass);
  }

  template <bool kPlain>
  __device__ void copy_codes(uint32_t stage) const {
    // The swizzle is linear in the bits of a row's number.
    const auto to = [&](int pass) {
      const int row = pass * Codes::kPassRows, start = row * Shape::kSteps * kStepBytes;
      return stage + (codes_.to ^ (Shape::code_offset(row, 0) ^ start)) + start;
    };
    const auto has = [&](int pass, int block) {
      return has_row<kPlain>(codes_, pass) &&
             (kPlain || 32 * Codes::piece() + block * kBlockSize < k_left_);
    };
    if ((kPlain && kUnchecked) || wide_codes_) {
#pragma unroll
      for (int pass = 0; pass < Codes::kPasses; ++pass)
        copy_async<16>(to(pass), codes_.from + pass * code_step_, has(pass, 0));
    } else {
#pragma unroll
      for (int i = 0; i < 2 * Codes::kPasses; ++i) {
        copy_async<8>(to(i / 2) + i % 2 * 8, codes_.from + i / 2 * code_step_ + i % 2 * 8,
                      has(i / 2, i % 2));
      }
    }
  }

  template <bool kPlain>
  __device__ void copy_scales(uint32_t to) const {
    const auto copy_word = [&](int word) {
      const int bytes = scale_skew_ + k_left_ / kBlockSize - 4 * (Scales::piece() + word);
#pragma unroll
      for (int pass = 0; pass < Scales::kPasses; ++pass) {
        const uint32_t address = to + pass * Scales::kPassRows * Shape::kScalePitch + 4 * word;
        const uint8_t* from = scales_of(pass) + 4 * word;
        if (kPlain) {
          copy_async<4>(address, from, has_row<kPlain>(scales_, pass));
        } else {
          copy_part<4>(address, from, scales_.has(pass) ? max(min(bytes, 4), 0) : 0);
        }
      }
    };
    copy_word(0);
    if (!(kPlain && kUnchecked) && skewed_scales_ && Scales::piece() == Shape::kSteps - 1)
      copy_word(1);
  }

  template <bool kPlain>
  __device__ void copy_tokens(uint32_t to) const {
#pragma unroll
    for (int pass = 0; pass < Tokens::kPasses; ++pass) {
      if (Shape::kProducerWarps > 0 && pass % 2 == 1 && pass * Tokens::kPassRows >= token_count_)
        break;
      copy_async<16>(to + pass * Tokens::kPassRows * Shape::kTokenPitch,
                     tokens_.from + pass * token_step_,
                     has_row<kPlain>(tokens_, pass) && (kPlain || 8 * Tokens::piece() < k_left_));
    }
  }

  Walk<Tiles> walk_;
  int stages_left_ = 0;
  int plain_stages_ = 0;
  int k_left_;
  int token_count_;
  bool overlaps_ = false;
  int wide_codes_;
  int skewed_scales_;
  Codes codes_;
  Scales scales_;  // in whole words, which start `scale_skew_` bytes early
  Tokens tokens_;
  int scale_skew_;
  int scale_advance_;  // from stage to stage
  // From pass to pass.
  int64_t code_step_;
  int64_t scale_steps_[3];
  int64_t token_step_;
};

}  // namespace nvfp4::sm80
