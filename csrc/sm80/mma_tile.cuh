// One tile of a product on mma.sync, with no TMA.
//
// Each of a CTA's eight warps takes 32 weight rows, all the tile's tokens, and 64 k of every stage.
// With few tokens all the warps share the same rows and split K; with more, they spread over rows.
// Lane 4g + t loads block t of four rows straight into registers, three stages ahead, and x comes
// through shared memory. The warps that split K add their sums in shared memory, in a fixed order.
#pragma once

#include "common/addressing.cuh"
#include "common/block_dot.cuh"
#include "common/epilogue.cuh"
#include "common/error.h"
#include "common/half_decode.cuh"
#include "common/math.h"

namespace nvfp4::sm80 {

constexpr int kTileThreads = 256;

// Multiplies one word of codes from each of rows g and g + 8 by the same eight k of token g of each
// tile. The order of k within a product is free, so each lane keeps to the k that it loaded.
template <FloatType kType, int kTokenTiles>
__device__ inline void multiply_words(float (&sums)[kTokenTiles][4], const uint32_t (&words)[2],
                                      const typename OrderedDecoder<kType>::Scales (&scales)[2],
                                      int block, const uint4 (&x)[kTokenTiles]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t a[4];
    OrderedDecoder<kType>::decode(words[0] >> 16 * half, scales[0], block, a[0], a[2]);
    OrderedDecoder<kType>::decode(words[1] >> 16 * half, scales[1], block, a[1], a[3]);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      mma<kType>(sums[tile], a, half ? x[tile].z : x[tile].x, half ? x[tile].w : x[tile].y);
    }
  }
}

template <FloatType kType, int kTokens>
class MmaTile {
  using Decoder = OrderedDecoder<kType>;
  static constexpr int kTokenTiles = kTokens / 8;
  static constexpr int kWarpsAlongK = kTokens <= 16 ? 8 : 128 / kTokens;
  static constexpr int kStageK = 64 * kWarpsAlongK;
  static constexpr int kStages = 3;
  static constexpr int kPitch = 2 * kStageK + 16;  // padded against bank conflicts

 public:
  static constexpr int kRows = 32 * (8 / kWarpsAlongK);

 private:
  static constexpr int kSumPitch = kRows + 4;
  static constexpr int kSumBytes = kWarpsAlongK * kTokens * kSumPitch * sizeof(float);
  static constexpr int kTokenBytes = kStages * kTokens * kPitch;

 public:
  static constexpr int kSharedBytes = kSumBytes > kTokenBytes ? kSumBytes : kTokenBytes;

  static constexpr int kTileTokens = kTokens;

  __host__ __device__ static int64_t count(const LinearParams& p) {
    return p.batches * ceil_div(p.n, kRows) * ceil_div(p.tokens, kTokens);
  }

  // Tokens run fastest, so that neighbours share the weight's rows through L2.
  __device__ static MmaTile numbered(const LinearParams& p, int64_t index, uint8_t* shared) {
    const int64_t token_tiles = ceil_div(p.tokens, kTokens), row_tiles = ceil_div(p.n, kRows);
    const int64_t rows = index / token_tiles;
    return {
        p,     rows / row_tiles, rows % row_tiles * kRows, index % token_tiles * kTokens, p.tokens,
        shared};
  }

  __device__ MmaTile(const LinearParams& p, int64_t batch, int64_t row, int64_t token,
                     int64_t token_end, uint8_t* shared)
      : p_(p),
        batch_(batch),
        row_(row),
        token_(token),
        tokens_(min(token_end - token, int64_t{kTokens})),
        shared_(shared) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Rows past the end repeat the last one, which keeps the loop free of row checks.
      const int64_t own = min(row + warp_row() + 8 * i, p.n - 1);
      codes_[i] = code_row(p.weight, batch, own);
      scales_[i] = scale_row(p.weight, batch, own);
    }
  }

  __device__ void run() const {
    const int k_extent = p_.k;
    float sums[2][kTokenTiles][4] = {};
    PackedChunk<1> weights[kStages][4];
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      load_weights(stage * kStageK, weights[stage]);
      if (stage < kStages - 1) copy_tokens(stage * kStageK, stage);
    }
    for (int k = 0; k < k_extent;) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage, k += kStageK) {
        if (k >= k_extent) break;
        wait_for_committed_copies<kStages - 2>();
        __syncthreads();
        copy_tokens(k + (kStages - 1) * kStageK, (stage + kStages - 1) % kStages);
        multiply(weights[stage], stage, sums);
        load_weights(k + kStages * kStageK, weights[stage]);
      }
    }
    wait_for_own_copies();
    __syncthreads();
    store(sums);
    __syncthreads();
  }

 private:
  __device__ static int warp_row() {
    return threadIdx.x / 32 / kWarpsAlongK * 32 + threadIdx.x % 32 / 4;
  }
  __device__ static int warp_along_k() { return threadIdx.x / 32 % kWarpsAlongK; }
  __device__ static int lane_k() { return warp_along_k() * 64 + threadIdx.x % 4 * kBlockSize; }

  __device__ void load_weights(int stage_k, PackedChunk<1> (&rows)[4]) const {
    const int k = stage_k + lane_k();
    const int64_t column = scale_column(p_.weight, k / kBlockSize);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows[i] = {};
      if (k < p_.k) {
        load_once(rows[i].codes, codes_[i] + k / 2);
        rows[i].scales = load_bytes<1>(scales_[i] + column);
      }
    }
  }

  __device__ void copy_tokens(int stage_k, int slot) const {
    constexpr int kPieces = kStageK / 8, kTokensAtOnce = kTileThreads / kPieces;
    const int k = threadIdx.x % kPieces * 8;
    const uint16_t* x = static_cast<const uint16_t*>(p_.x.data) + batch_ * p_.x.batch_stride;
#pragma unroll
    for (int first = 0; first < kTokens; first += kTokensAtOnce) {
      const int token = first + threadIdx.x / kPieces;
      copy_async<16>(shared_ + (slot * kTokens + token) * kPitch + 2 * k,
                     x + (token_ + token) * p_.x.row_stride + stage_k + k,
                     token < tokens_ && stage_k + k < p_.k);
    }
    commit_copies();
  }

  __device__ void multiply(const PackedChunk<1> (&rows)[4], int slot,
                           float (&sums)[2][kTokenTiles][4]) const {
    const uint8_t* own = shared_ + (slot * kTokens + threadIdx.x % 32 / 4) * kPitch + 2 * lane_k();
    // The two tiles of rows take the two halves of each pair of scales.
    const typename Decoder::Scales scales[2] = {
        Decoder::with_offsets(Decoder::convert_scales(rows[0].scales | rows[2].scales << 8)),
        Decoder::with_offsets(Decoder::convert_scales(rows[1].scales | rows[3].scales << 8))};
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      uint4 x[kTokenTiles];
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        x[tile] = *reinterpret_cast<const uint4*>(own + 8 * tile * kPitch + 16 * word);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        multiply_words<kType>(sums[i], {rows[2 * i].codes[word], rows[2 * i + 1].codes[word]},
                              scales, i, x);
      }
    }
  }

  __device__ void store(const float (&sums)[2][kTokenTiles][4]) const {
    auto* partial = reinterpret_cast<float (*)[kTokens][kSumPitch]>(shared_);
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles * 4; ++i) {
      const int rows = i / (4 * kTokenTiles), tile = i / 4 % kTokenTiles, element = i % 4;
      partial[warp_along_k()][8 * tile + threadIdx.x % 4 * 2 + element % 2]
             [warp_row() + 16 * rows + element / 2 * 8] = sums[rows][tile][element];
    }
    const int row = threadIdx.x % kRows;
    const auto epilogue =
        RowEpilogue::finish(p_, RowEpilogue::load(p_, batch_, row_ + row), Decoder::kRescale);
    __syncthreads();
    const bool present = row_ + row < p_.n;
    const Outputs out(p_, batch_, token_, row_ + row);
    for (int token = threadIdx.x / kRows; token < tokens_; token += kTileThreads / kRows) {
      float total = 0;
#pragma unroll
      for (int part = 0; part < kWarpsAlongK; ++part) total += partial[part][token][row];
      if (p_.gated) {
        out.store_gated<1>(token, 0, epilogue.apply(total), present);
      } else if (present) {
        epilogue.store(p_, batch_, token_ + token, row_ + row, total);
      }
    }
  }

  const LinearParams& p_;
  const int64_t batch_, row_, token_;
  const int tokens_;
  uint8_t* const shared_;
  const uint8_t* codes_[4];
  const uint8_t* scales_[4];
};

// Calls launch(MmaTile's type as a null pointer), for x's type and a number of tokens.
template <FloatType kType, class Launch>
void with_tile(int tile_tokens, Launch launch) {
  switch (tile_tokens) {
    case 8:
      return launch(static_cast<MmaTile<kType, 8>*>(nullptr));
    case 16:
      return launch(static_cast<MmaTile<kType, 16>*>(nullptr));
    case 32:
      return launch(static_cast<MmaTile<kType, 32>*>(nullptr));
    case 64:
      return launch(static_cast<MmaTile<kType, 64>*>(nullptr));
    default:
      throw std::invalid_argument("the portable kernel has no tile of that many tokens");
  }
}

template <class Launch>
void with_tile(FloatType type, int tile_tokens, Launch launch) {
  if (type == FloatType::kFloat16) return with_tile<FloatType::kFloat16>(tile_tokens, launch);
  with_tile<FloatType::kBFloat16>(tile_tokens, launch);
}

inline void check_tile_operands(const LinearParams& p) {
  require(p.k % kBlockSize == 0 && p.k <= 1 << 30, "K must be a multiple of 16, up to 2^30");
  require(aligned_to(8, p.weight.codes, p.weight.row_stride, p.weight.batch_stride),
          "the portable kernel needs codes aligned to 8 bytes");
}

}  // namespace nvfp4::sm80
