// The portable product: cp.async and mma.sync, within 99 KB of shared memory.
//
// Persistent CTAs take tiles of weight rows by tokens (walk.cuh), through a queue of stages in
// shared memory (stages.cuh, pipes.cuh). The weight is mma.sync's A: in each step of 64
// k, lane 4g + t dequantises block t of rows 2g and 2g + 1 of every 16, and reads the same 16 k of
// token g of every 8. Warps that split K, and CTAs that share a tile, add their sums at its end
// (sums.cuh).
#pragma once

#include "common/format/dequantizers.cuh"
#include "common/host/launch.cuh"
#include "sm80/tiled/pipes.cuh"
#include "sm80/tiled/sums.cuh"

namespace nvfp4::sm80 {

// Shuffling the tokens to suit the shorter dequantiser pays while they are few beside a warp's
// rows.
template <FloatType kType, class Shape, int kOctets>
using DequantizerFor = std::conditional_t<kOctets <= Shape::kRowTiles, AnyOrderDequantizer<kType>,
                                          InOrderDequantizer<kType>>;

template <FloatType kType, class Shape>
class StageReader {
  static constexpr int kRowTiles = Shape::kRowTiles;

 public:
  __device__ explicit StageReader(const Segment& segment) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = Shape::lane_row() + r, block = 4 * Shape::warp_step() + threadIdx.x % 4;
      const Fp4Matrix& weight = segment.problem->params.weight;
      const int skew = scale_skew<4>(weight, segment.batch, segment.row + row);
      scales_[r] = kept(Shape::kScalesOffset + row * Shape::kScalePitch + skew + block);
      codes_[r] = kept(Shape::code_offset(row, Shape::warp_step()) + threadIdx.x % 4 * 8);
    }
  }

  // With the first kOctets octets of tokens. It returns the factor that the sums lack.
  template <int kOctets>
  __device__ float multiply(const uint8_t* stage, TileSums<Shape>& sums) const {
    using Dequantizer = DequantizerFor<kType, Shape, kOctets>;
#pragma unroll
    for (int step = 0; step < Shape::kWarpSteps; ++step) {
      uint2 codes[kRowTiles][2];
      typename Dequantizer::Scales scales[kRowTiles];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        uint32_t bytes[2];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          codes[tile][r] = *reinterpret_cast<const uint2*>(stage + (codes_[r] ^ step * kStepBytes) +
                                                           tile * 16 * Shape::kSteps * kStepBytes);
          bytes[r] = stage[scales_[r] + tile * 16 * Shape::kScalePitch + 4 * step];
        }
        scales[tile] = Dequantizer::scales_of(bytes[0], bytes[1]);
      }
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        uint32_t a[kRowTiles][2][4];
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          const uint2 block = codes[i / 2][i % 2];
          Dequantizer::dequantize(word ? block.y : block.x, scales[i / 2], i % 2, a[i / 2][i % 2]);
        }
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          const uint4 x = Dequantizer::shuffle(*reinterpret_cast<const uint4*>(
              stage + tokens_ + 8 * octet * Shape::kTokenPitch + 2 * step * kStepK + 16 * word));
#pragma unroll
          for (int i = 0; i < 2 * kRowTiles; ++i) {
            const int tile = i % kRowTiles, at = i / kRowTiles * 2;
            mma<kType>(reinterpret_cast<float (&)[4]>(sums.values[tile][4 * octet]),
                       {a[tile][0][at], a[tile][1][at], a[tile][0][at + 1], a[tile][1][at + 1]},
                       at ? x.z : x.x, at ? x.w : x.y);
          }
        }
      }
    }
    return Dequantizer::kRescale;
  }

  // The same with the fewest octets that hold `tokens`, in quarters of the tile.
  template <int kOctets = ceil_div(Shape::kOctets, 4)>
  __device__ float multiply_some(const uint8_t* stage, TileSums<Shape>& sums, int tokens) const {
    if constexpr (kOctets < Shape::kOctets) {
      if (tokens > 8 * kOctets)
        return multiply_some<kOctets + ceil_div(Shape::kOctets, 4)>(stage, sums, tokens);
    }
    return multiply<kOctets>(stage, sums);
  }

 private:
  // Where the lane's first values are in a stage.
  int codes_[2];
  int scales_[2];
  const int tokens_ = kept(Shape::kTokensOffset + threadIdx.x % 32 / 4 * Shape::kTokenPitch +
                           2 * (Shape::warp_step() * kStepK + threadIdx.x % 4 * kBlockSize));
};

// Those of a lane that stores.
template <class Shape>
struct LaneTerms {
  // Left unset, these would hold their registers all through the main loop.
  RawRowPair of_tiles[Shape::kRowTiles] = {};

  __device__ void load(const Segment& segment) {
#pragma unroll
    for (int tile = 0; tile < Shape::kRowTiles; ++tile) {
      if (threadIdx.x < Shape::kOwners && segment.begin == 0)
        of_tiles[tile] = RawRowPair::load(segment.problem->params, segment.batch,
                                          segment.row + Shape::lane_row() + 16 * tile);
    }
  }
};

// `stage` is the segment's last, which is not yet released.
template <class Shape, Terms kTerms, class Pipe>
__device__ void finish_segment(const Segment& segment, TileSums<Shape>& sums,
                               RawRowPair (&terms)[Shape::kRowTiles], float rescale, Pipe& pipe,
                               uint8_t* stage, const Shares& shares, uint8_t* workspace) {
  const LinearParams& p = segment.problem->params;
  const int row = segment.row + Shape::lane_row();
  sums.add_across_warps(stage, segment.tokens);
  pipe.release();
  if (threadIdx.x >= Shape::kOwners) return;
  const Handoff<Shape> handoff(workspace);
  if (segment.begin > 0) return handoff.send(sums, segment.tokens);
  if (const int stages_left = segment.problem->stages - segment.end)
    handoff.collect(sums, segment.tokens, shares, stages_left);

  // Shifting the sums down keeps this a loop, so that the epilogue's code stands once.
#pragma unroll 1
  for (int tile = 0; tile < Shape::kRowTiles; ++tile) {
    // What follows from the token would be worked out early, and two CTAs lack the registers.
    const int token = Shape::kCtasPerSm > 1 ? kept(sums.first_token()) : sums.first_token();
    const int own_row = row + 16 * tile;
    const Corner corner{segment.batch, segment.token + token, own_row, int(p.n) - own_row,
                        segment.tokens - token};
    constexpr bool kHasRoom = Shape::kOctets > 2 && Shape::kCtasPerSm == 1;  // in its registers
    Fragment<MmaLayout, 4 * Shape::kOctets, kTerms, kHasRoom>(p, corner, sums.values[0])
        .store(terms[0].finish(p, 0, rescale), terms[0].finish(p, 1, rescale),
               segment.problem->pairs);
#pragma unroll
    for (int i = 1; i < Shape::kRowTiles; ++i) {
      terms[i - 1] = terms[i];
      memcpy(sums.values[i - 1], sums.values[i], sizeof(sums.values[i]));
    }
  }
}

// The whole kernel. Many of experts' tiles have few of the tokens that they could.
template <FloatType kType, class Shape, Terms kTerms, class Tiles>
__device__ void multiply_tiles(const Tiles& tiles, const Shares& shares, uint8_t* workspace,
                               uint8_t* shared) {
  Walk<Tiles> walk(tiles, shares);
  StagePipe<Shape, Tiles> pipe(walk, shared);
  if (!pipe.start()) return;
#pragma unroll 1
  while (!walk.done()) {
    const Segment segment = walk.next();
    // Experts' tiles are often too short to hide a late load.
    constexpr bool kLoadsEarly = kTerms == Terms::kOfExperts;
    LaneTerms<Shape> terms;
    if (kLoadsEarly)
      terms.load(segment);
    else if (segment.begin == 0 && threadIdx.x < Shape::kRows)
      RowTerms::prefetch(segment.problem->params, segment.batch, segment.row + threadIdx.x);
    const StageReader<kType, Shape> reader(segment);
    TileSums<Shape> sums;
    uint8_t* stage;
    float rescale;
#pragma unroll 1
    for (int left = segment.end - segment.begin;; pipe.release()) {
      stage = pipe.take();
      if constexpr (kTerms == Terms::kOfExperts) {
        rescale = reader.multiply_some(stage, sums, segment.tokens);
      } else {
        rescale = reader.template multiply<Shape::kOctets>(stage, sums);
      }
      if (--left == 0) break;
    }
    if (!kLoadsEarly) terms.load(segment);
    finish_segment<Shape, kTerms>(segment, sums, terms.of_tiles, rescale, pipe, stage, shares,
                                  workspace);
  }
}

template <class Shape>
Problem make_problem(const LinearParams& p) {
  require(p.n <= 1 << 30 && p.tokens <= 1 << 30, "too many tokens or rows for the portable kernel");
  return {p, pairs_of(p), int(ceil_div(p.k, Shape::kStageK)), CopyForms(p.weight, p.k),
          launches_overlap()};
}

// The grid of a configuration, and with stream-K its workspace.
template <class Shape>
struct Launch {
  LaunchShape shape;
  uint8_t* workspace = nullptr;

  // `most_tiles` bounds the launch's tiles, and `other_bytes` follows the stages.
  Launch(const Call& call, int64_t most_tiles, int other_bytes = 0) {
    const auto [tile_tokens, tile_rows, wanted, stream_k] = call.config<4>();
    require(wanted > 0, "expected some CTAs");
    const int64_t ctas = stream_k ? wanted : std::min<int64_t>(wanted, most_tiles);
    if (stream_k) workspace = call.workspace(ctas * Handoff<Shape>::kBytesPerCta);
    const int share = current_device().shared_bytes_to_keep_to(Shape::kCtasPerSm);
    shape = {unsigned(ctas), Shape::kThreads,
             std::max(Shape::kSharedBytes + other_bytes, launches_overlap() ? share : 0)};
  }
};

template <class Shape>
struct DenseTiles {
  Problem problem;
  TileOrder<Shape> order;
};

}  // namespace nvfp4::sm80
