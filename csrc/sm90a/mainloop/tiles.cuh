// The wgmma kernels' units of work, and their shared memory.
#pragma once

#include <algorithm>

#include "common/epilogue/fragment.cuh"
#include "common/format/fp4_copies.cuh"
#include "common/ptx/cluster.cuh"
#include "common/ptx/pipe.cuh"
#include "sm90a/mainloop/config.h"

namespace nvfp4::sm90a {

constexpr int kTileRows = 128;  // of the weight: 64 for each of two consumer warpgroups
constexpr int kConsumerWarps = 8;
constexpr int kConsumers = 32 * kConsumerWarps;
constexpr int kThreads = kConsumers + 128;
constexpr int kStepK = 64;    // one swizzled row of x, which holds twice that in FP8
constexpr int kStageK = 256;  // one swizzled row of codes
constexpr int kStageSteps = kStageK / kStepK;

template <int kTokens>
struct TileSize {
  static constexpr int kValue = kTokens;
};

#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ __forceinline__ void for_each_tile_size(Body body) {
  body(TileSize<256>{});
  body(TileSize<192>{});
  body(TileSize<160>{});
  body(TileSize<128>{});
  body(TileSize<96>{});
  body(TileSize<64>{});
  body(TileSize<32>{});
}

// The smallest, or 0 if there is none.
inline int tile_that_holds(int tokens) {
  int tile = 0;
  for_each_tile_size([&](auto size) { tile = tokens <= size.kValue ? size.kValue : tile; });
  return tile;
}

// In place of a kernel's tile: each problem has its own, and they come from large to small.
constexpr int kOwnTile = 0;

// A row's scales in a stage. Those that may start at any byte come with all of the three aligned
// pieces of 8 bytes that they touch.
constexpr int kScaleBytes = kStageK / kBlockSize;
constexpr int kSkewedScaleBytes = kScaleBytes + 8;

struct WeightStage {
  uint8_t scales[kTileRows * kSkewedScaleBytes];
  uint4 codes[kTileRows][8];  // piece p of row r is at p ^ r % 8
};

// Where every other row of codes starts between two pieces, TMA can take rows in pairs, with the
// odd one from 8 bytes early. Then a stage's rows are this long, and have no swizzle.
constexpr int kPairedRowBytes = kStageK / 2 + 16;

// A slot of x holds more steps when tokens are few, to keep the barriers' share of the work small.
__host__ __device__ constexpr int steps_per_slot(int tile_tokens) {
  return tile_tokens <= 16 ? kStageSteps : tile_tokens <= 128 ? 2 : 1;
}

__host__ __device__ constexpr int step_bytes(int tile_tokens) { return tile_tokens * kStepK * 2; }

__host__ __device__ constexpr int slot_bytes(int tile_tokens) {
  return steps_per_slot(tile_tokens) * step_bytes(tile_tokens);
}

struct alignas(1024) Barriers {
  PipeBarriers weights;
  PipeBarriers tokens;
  Barrier tokens_copied[kMaxSlots];  // and not yet shuffled (shufflers.cuh)
  Inbox inbox;
};

// One product, ready for TMA.
struct Problem {
  CUtensorMap codes;  // if they are wide, or in pairs
  CUtensorMap x;
  LinearParams params;
  CopyForms forms;
  Pairs pairs;
  int tile_tokens;
  int loaded_tokens;  // of a tile. Its other rows are stale, and their sums are dropped.
  Divisor splits;
  Eviction eviction;
  const float* fp8_row_factors;

  __host__ __device__ int code_bytes() const {
    return forms.paired_codes ? kTileRows * kPairedRowBytes : sizeof(WeightStage::codes);
  }

  template <bool kMayPair>
  __device__ BoxCorner codes_at(int batch, int row, int k) const {
    const int word = k / 2 / kWordBytes;
    if (kMayPair && forms.paired_codes) return {word, 0, (batch * int(params.n) + row) >> 1};
    return {word, row, batch};
  }
};

// The tokens of each tile, if as few tiles as hold them take equal shares.
inline int even_share(int64_t tokens, int tile_tokens) {
  return ceil_div(tokens, ceil_div(tokens, tile_tokens));
}

inline void check_sizes(const LinearParams& p, const WgmmaConfig& config) {
  require(p.tokens <= 1 << 30 && p.n <= 1 << 30, "too many tokens or rows for the wgmma kernel");
  require(config.splits >= 1 && config.splits <= ceil_div(p.k, kStageK),
          "invalid configuration for the wgmma kernel");
}

// All but the map of x.
inline Problem weight_problem(const LinearParams& p, const WgmmaConfig& config, int loaded_tokens,
                              bool has_experts) {
  check_sizes(p, config);
  check_terms(p, has_experts ? Terms::kOfExperts : Terms::kOfLayers);
  const bool is_read_once = has_experts || p.tokens <= config.tile_tokens;
  const CopyForms forms(p.weight, p.k);
  return {forms.wide_codes ? map_codes(p.weight, p.n, p.k, p.batches, kStageK / 2, kTileRows,
                                       CU_TENSOR_MAP_SWIZZLE_128B)
                           : CUtensorMap{},
          {},
          p,
          forms,
          pairs_of(p),
          config.tile_tokens,
          loaded_tokens,
          Divisor(config.splits),
          is_read_once ? eviction_of_stream(p.weight) : Eviction::kNormal};
}

// For ShuffledReader, which can take a block from any multiple of 8 bytes.
inline Problem with_paired_rows(Problem problem) {
  const LinearParams& p = problem.params;
  const int64_t pitch = p.weight.row_stride, rows = p.batches * p.n;
  problem.forms.paired_codes = aligned_to(16, p.weight.codes, pitch + 8) && pitch > 8 &&
                               p.n % 2 == 0 && rows <= 1 << 30 &&
                               (p.batches == 1 || p.weight.batch_stride == p.n * pitch);
  if (problem.forms.paired_codes) {
    problem.codes =
        make_tensor_map({p.weight.codes, p.k / 2 + 8, 2, rows / 2, pitch - 8, 2 * pitch},
                        kPairedRowBytes, 2, CU_TENSOR_MAP_SWIZZLE_NONE, kTileRows / 2);
  }
  return problem;
}

// TMA fills rows past the last token far more slowly than it loads them, so the tiles take equal
// shares.
inline int tokens_to_load(const LinearParams& p, const WgmmaConfig& config) {
  const int64_t share = even_share(p.tokens, config.tile_tokens);
  return std::min(share + share % 2, p.tokens);  // no tile parts a pair
}

// Tokens that are `permuted` fill their padded rows.
inline CUtensorMap map_tokens(const LinearParams& p, int loaded_tokens, bool permuted = false) {
  const int64_t stride = p.x.type == FloatType::kFloat8 ? p.x.row_stride : 2 * p.x.row_stride;
  const WordRows x{p.x.data, permuted ? stride : 2 * p.k, p.tokens, p.batches,
                   stride,   2 * p.x.batch_stride};
  return make_tensor_map(x, 2 * kStepK, loaded_tokens, CU_TENSOR_MAP_SWIZZLE_128B);
}

inline Problem problem_with_tokens(const LinearParams& p, const WgmmaConfig& config,
                                   bool permuted = false) {
  Problem problem = weight_problem(p, config, tokens_to_load(p, config), false);
  problem.x = map_tokens(p, problem.loaded_tokens, permuted);
  return problem;
}

// The same, for a tile that is not narrow.
inline Problem make_problem(const LinearParams& p, const WgmmaConfig& config,
                            bool permuted = false) {
  require(config.tile_tokens > 0 && config.tile_tokens == tile_that_holds(config.tile_tokens),
          "invalid configuration for the wgmma kernel");
  return problem_with_tokens(p, config, permuted);
}

// What a cluster computes at a time: a tile of rows by a tile of tokens.
struct WorkTile {
  const Problem* problem;
  int batch;
  int row;
  int token;
  int token_end;
};

// One CTA's part of a work tile.
struct Tile : WorkTile {
  int k_begin;
  int k_end;  // a whole number of stages after k_begin

  __device__ int stages() const { return ceil_div(int(problem->params.k), kStageK); }
};

// Numbers the work tiles of one product. Neighbours share x or the weight through L2: they run down
// a band of four token tiles, and then across the rows.
class TileOrder {
 public:
  TileOrder() = default;

  explicit TileOrder(const Problem& problem) {
    const int64_t row_tiles = ceil_div(problem.params.n, kTileRows),
                  token_tiles = ceil_div(problem.params.tokens, problem.loaded_tokens);
    require(row_tiles * token_tiles <= (1 << 30) / problem.params.batches,
            "too many tiles for the wgmma kernel");
    work_tiles_ = problem.params.batches * row_tiles * token_tiles;
    last_band_ = (token_tiles - 1) / kBand;
    batch_size_ = Divisor(row_tiles * token_tiles);
    band_size_ = Divisor(kBand * row_tiles);
    band_tiles_[0] = Divisor(kBand);
    band_tiles_[1] = Divisor(token_tiles - kBand * last_band_);
  }

  __host__ __device__ int work_tiles() const { return work_tiles_; }

  __host__ __device__ WorkTile operator()(const Problem& problem, unsigned index) const {
    const int batch = batch_size_.take_from(index), band = band_size_.take_from(index);
    const int row_tile = (band == last_band_ ? band_tiles_[1] : band_tiles_[0]).take_from(index);
    const int token = (kBand * band + index) * problem.loaded_tokens;
    return {&problem, batch, row_tile * kTileRows, token,
            min(token + problem.loaded_tokens, int(problem.params.tokens))};
  }

 private:
  static constexpr int kBand = 4;
  int work_tiles_;
  int last_band_;
  Divisor batch_size_;
  Divisor band_size_;
  Divisor band_tiles_[2];  // a whole band's, and the last one's
};

}  // namespace nvfp4::sm90a
