// Writes the list of pieces (pieces.h). One CTA does that, with a thread for each expert.
//
// For an MoE layer the first CTAs each place a run of the pairs, and count all the ids for
// themselves, which saves a launch. The others shuffle the tokens meanwhile.
#include "sm90a/experts/pieces.h"

#include "common/format/shuffled_tokens.cuh"
#include "common/host/launch.cuh"
#include "common/work/routing.cuh"
#include "sm90a/mainloop/tiles.cuh"
#include "sm90a/schedule/step_times.h"

namespace nvfp4::sm90a {
namespace {

constexpr int kPlanThreads = kMaxExperts;
constexpr int kLimits = kLargestPiece / kPieceLimitStep;
constexpr int kLoads = 4;

// What tells how far pieces have to be cut to fill the GPU.
struct Grid {
  int ctas;
  int row_tiles;

  explicit Grid(const LinearParams& p)
      : ctas(current_device().sm_count), row_tiles(ceil_div(p.n, kTileRows)) {}
};

struct Tallies {
  int of_limits[kLimits];  // pieces
  int of_sizes[32];        // pieces, by their tiles' octets
  int of_warps[32];
  int tokens;
  int most_tokens;

  // Called by every thread, ahead of a barrier.
  __device__ void clear() {
    if (threadIdx.x < sizeof(Tallies) / 4) reinterpret_cast<int*>(this)[threadIdx.x] = 0;
  }
};

template <class Combine>
__device__ int scan_warp(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(value, other);
  }
  return value;
}

// Called by every thread, once. It combines the values up to this thread's; none is negative.
template <class Combine>
__device__ int scan(int value, Tallies& tallies, Combine combine) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  value = scan_warp(value, combine);
  if (lane == 31) tallies.of_warps[warp] = value;
  __syncthreads();
  const int before = scan_warp(lane < warp ? tallies.of_warps[lane] : 0, combine);
  return combine(value, __shfl_sync(kWholeWarp, before, 31));
}

// Called by every thread. Lane i tries pieces of up to 32 (i + 1) tokens.
__device__ int best_limit(int tokens, const Grid& grid, Tallies& tallies) {
  const int lane = threadIdx.x % 32;
  if (__any_sync(kWholeWarp, tokens > 0)) {
    int own = 0;
#pragma unroll
    for (int i = 0; i < kLimits; ++i) {
      const int sum =
          __reduce_add_sync(kWholeWarp, ceil_div(unsigned(tokens), (i + 1) * kPieceLimitStep));
      own = lane == i ? sum : own;
    }
    if (lane < kLimits) atomicAdd(tallies.of_limits + lane, own);
    atomicAdd(&tallies.tokens, tokens);
    atomicMax(&tallies.most_tokens, tokens);
  }
  __syncthreads();
  const int limit = (lane % kLimits + 1) * kPieceLimitStep;
  const float pieces = max(tallies.of_limits[lane % kLimits], 1);
  const float rounds = ceilf(__fdividef(pieces * grid.row_tiles - 0.5f, grid.ctas));
  // The first round has the largest pieces.
  constexpr Cost kPieceStage = kMultiplyingStage;
  const float time = kPieceStage(min(tallies.most_tokens, limit)) +
                     (rounds - 1) * kPieceStage(__fdividef(tallies.tokens, pieces));
  const uint32_t key = __float_as_uint(time) / kLimits * kLimits + kLimits - 1 - lane % kLimits;
  return (kLimits - __reduce_min_sync(kWholeWarp, key) % kLimits) * kPieceLimitStep;
}

// Called by every thread, with its expert's rows. Those are cut evenly.
__device__ void write_pieces(int first, int tokens, const Grid& grid, Tallies& tallies,
                             const PieceList& list) {
  const unsigned limit = list.is_light ? kLargestLightPiece : best_limit(tokens, grid, tallies);
  const unsigned count = tokens;
  int parts = tokens > 0, tile = tile_of_piece(tokens);
  if (count > limit) {
    tile = tile_of_piece(ceil_div(count, ceil_div(count, limit)));
    parts = ceil_div(count, tile);
  }
  const int size = parts > 0 ? (kLargestPiece - tile) / 8 : 0;
  int place = parts > 0 ? atomicAdd(tallies.of_sizes + size, parts) : 0;
  __syncthreads();
  const int own = tallies.of_sizes[threadIdx.x % 32];
  const int ends = scan_warp(own, [](int a, int b) { return a + b; });
  const unsigned sizes = __ballot_sync(kWholeWarp, own > 0);
  if (threadIdx.x == 31) *list.counts = {ends, sizes ? kLargestPiece - 8 * (__ffs(sizes) - 1) : 8};
  place += __shfl_sync(kWholeWarp, ends - own, size);
#pragma unroll 1
  for (int done = 0; done < tokens; done += tile)
    list.pieces[place++] = {first + done, uint16_t(min(tile, tokens - done)),
                            uint16_t(threadIdx.x)};
}

__global__ void __launch_bounds__(kPlanThreads)
    cut_into_pieces_kernel(const __grid_constant__ ExpertParams params, const Grid grid,
                           const PieceList list, bool zeroes_rest) {
  __shared__ Tallies tallies;
  __shared__ int ends[kMaxExperts];
  const LinearParams& p = params.linear;
  let_next_kernel_start();
  ExpertTable::prefetch(p, params.offsets);
  tallies.clear();
  __syncthreads();
  wait_for_earlier_kernels();
  const int own = threadIdx.x < p.batches ? end_of(p.tokens, params.offsets + threadIdx.x) : 0;
  const int end = ends[threadIdx.x] = scan(own, tallies, [](int a, int b) { return max(a, b); });
  __syncthreads();
  const int first = threadIdx.x > 0 ? ends[threadIdx.x - 1] : 0;
  if (blockIdx.x == 0) write_pieces(first, end - first, grid, tallies, list);
  if (zeroes_rest) zero_rows_from(ends[kMaxExperts - 1], p);
}

struct RoutingJob {
  Routing routing;
  int pairs;
  int experts;
  int placers;  // CTAs
  int run;      // of pairs, for each of those
  Divisor top_k;
  Grid grid;
  PieceList list;
  RoutedRows rows;
  TokenShuffle shuffle;
};

// Calls body(pair, expert), with several loads in flight.
template <class Body>
__device__ void for_each_pair(const RoutingJob& job, int begin, int end, Body body) {
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kLoads * kPlanThreads) {
    int experts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      experts[i] = expert_of(job.routing, min(first + i * kPlanThreads, end - 1), job.experts);
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      if (first + i * kPlanThreads < end) body(first + i * kPlanThreads, experts[i]);
  }
}

// The first CTA places no pairs, and writes the pieces.
__global__ void __launch_bounds__(kPlanThreads)
    route_into_pieces_kernel(const __grid_constant__ RoutingJob job) {
  __shared__ Tallies tallies;
  __shared__ int earlier[kMaxExperts], later[kMaxExperts];  // than this CTA's first pair
  let_next_kernel_start();
  if (blockIdx.x > job.placers) {
    const unsigned ctas = gridDim.x - job.placers - 1;
    WaitOnce wait;
#pragma unroll 1
    for (unsigned piece = (blockIdx.x - job.placers - 1) * kPlanThreads; piece < job.shuffle.pieces;
         piece += TokenShuffle::kLoads * ctas * kPlanThreads)
      job.shuffle.copy(piece + threadIdx.x, ctas * kPlanThreads, wait);
    return;
  }
  tallies.clear();
  earlier[threadIdx.x] = later[threadIdx.x] = 0;
  __syncthreads();
  wait_for_earlier_kernels();
  const int begin = (int(blockIdx.x) - 1) * job.run;
  for_each_pair(job, 0, job.pairs, [&](int pair, int expert) {
    if (expert >= 0) atomicAdd((pair < begin ? earlier : later) + expert, 1);
  });
  __syncthreads();
  const int tokens = earlier[threadIdx.x] + later[threadIdx.x];
  const int first = scan(tokens, tallies, [](int a, int b) { return a + b; }) - tokens;
  if (blockIdx.x == 0) return write_pieces(first, tokens, job.grid, tallies, job.list);
  earlier[threadIdx.x] += first;
  __syncthreads();
  for_each_pair(job, begin, min(begin + job.run, job.pairs), [&](int pair, int expert) {
    const int place = job.routing.places[pair] = expert < 0 ? -1 : atomicAdd(earlier + expert, 1);
    if (place < 0) return;
    const int token = job.rows.tokens[place] = job.top_k.divide(pair);
    const SortedScales& scales = job.rows.scales;
    if (scales.of_tokens) scales.of_rows[place] = scales.of_tokens[token];
  });
}

}  // namespace

void cut_into_pieces(const ExpertParams& params, const PieceList& list, cudaStream_t stream,
                     bool zeroes_rest) {
  const LinearParams& p = params.linear;
  constexpr int kZerosOfACta = 1 << 17;
  const Grid grid(p);
  const unsigned ctas =
      zeroes_rest ? std::min<int64_t>(ceil_div(p.tokens * p.n, kZerosOfACta), grid.ctas) : 1;
  launch_dependent<cut_into_pieces_kernel>({ctas, kPlanThreads}, stream, params, grid, list,
                                           zeroes_rest);
}

void route_into_pieces(const LinearParams& p, const Routing& routing, const PieceList& list,
                       const RoutedRows& rows, cudaStream_t stream) {
  const Grid grid(p);
  const int placers = std::min<int>(ceil_div(p.tokens, 2 * kPlanThreads), ceil_div(grid.ctas, 8));
  const RoutingJob job{routing,
                       int(p.tokens),
                       int(p.batches),
                       placers,
                       int(ceil_div(p.tokens, placers)),
                       Divisor(routing.top_k),
                       grid,
                       list,
                       rows,
                       {p.x, rows.shuffled ? p.tokens / routing.top_k : 0, p.k, 1, rows.shuffled}};
  const unsigned shufflers = std::min<int64_t>(ceil_div(job.shuffle.pieces, kPlanThreads),
                                               std::max(grid.ctas - placers - 1, 1));
  launch_dependent<route_into_pieces_kernel>({1 + placers + shufflers, kPlanThreads}, stream, job);
}

}  // namespace nvfp4::sm90a
