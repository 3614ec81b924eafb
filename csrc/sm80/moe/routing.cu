// An MoE layer's way from tokens to rows sorted by expert, and back.
//
// To sort, a CTA takes a run of the pairs. It counts all the ids for itself, which costs little
// beside the copying and saves a launch. Its first warp then deals out places in the pairs' order,
// and all its warps copy rows. To add up, a thread takes eight columns of one token.
#include "common/work/routing.cuh"

#include <algorithm>
#include <climits>

#include "common/host/launch.cuh"
#include "sm80/moe/routing.h"

namespace nvfp4 {
namespace {

constexpr int kSortThreads = 1024;
constexpr int kSumThreads = 128;
constexpr int kLoads = 8;

// Turns a warp's experts into places. `taken` counts each expert's earlier pairs.
__device__ int deal_places(int expert, const ExpertTable& table, int* taken) {
  const unsigned peers = __match_any_sync(kWholeWarp, expert);
  const int rank = __popc(peers & ((1u << threadIdx.x) - 1));
  const int place = expert < 0 ? -1 : table.begin_of(expert) + taken[expert] + rank;
  __syncwarp();
  if (expert >= 0 && rank == 0) taken[expert] += __popc(peers);
  __syncwarp();
  return place;
}

// A warp copies 32 * kLoads pieces of a row at a time.
__device__ void copy_rows(const Tokens& t, int top_k, int first, int count, const int* places,
                          uint4* rows) {
  const int pieces = t.k / 8, parts = ceil_div(pieces, 32 * kLoads);
#pragma unroll 1
  for (int job = threadIdx.x / 32; job < count * parts; job += kSortThreads / 32) {
    const int place = places[job / parts], start = job % parts * 32 * kLoads + threadIdx.x % 32;
    const auto* from =
        static_cast<const uint4*>(t.x.data) + (first + job / parts) / top_k * (t.x.row_stride / 8);
    const int end = place < 0 ? 0 : pieces;
    uint32_t words[kLoads][4];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (start + 32 * i < end) load_shared_line(words[i], from + start + 32 * i);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (start + 32 * i < end)
        rows[int64_t(place) * pieces + start + 32 * i] = {words[i][0], words[i][1], words[i][2],
                                                          words[i][3]};
    }
  }
}

__global__ void __launch_bounds__(kSortThreads)
    sort_tokens_kernel(const __grid_constant__ Tokens t, const Routing routing, int experts,
                       int run, uint4* rows, const SortedScales scales) {
  __shared__ ExpertTable table;
  __shared__ int taken[kMaxExperts], places[kSortThreads];
  const int pairs = t.count * routing.top_k, begin = blockIdx.x * run,
            end = min(begin + run, pairs);
  for (int i = threadIdx.x; i < experts; i += kSortThreads) taken[i] = 0;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  table.fill_from_counts(experts, 1 << 30, [&](int* counts) {
#pragma unroll 1
    for (int first = threadIdx.x; first < pairs; first += kLoads * kSortThreads) {
      int found[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int pair = first + i * kSortThreads;
        found[i] = pair < pairs ? expert_of(routing, pair, experts) : -1;
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (found[i] < 0) continue;
        atomicAdd(counts + found[i], 1);
        if (first + i * kSortThreads < begin) atomicAdd(taken + found[i], 1);
      }
    }
  });
  if (blockIdx.x == 0) table.write_offsets(routing.offsets);
#pragma unroll 1
  for (int first = begin; first < end; first += kSortThreads) {
    const int count = min(end - first, kSortThreads);
    places[threadIdx.x] =
        threadIdx.x < count ? expert_of(routing, first + threadIdx.x, experts) : -1;
    __syncthreads();
    if (warp_index() == 0) {
      for (int i = 0; i < count; i += 32)
        places[i + threadIdx.x] = deal_places(places[i + threadIdx.x], table, taken);
    }
    __syncthreads();
    if (threadIdx.x < count) routing.places[first + threadIdx.x] = places[threadIdx.x];
    if (scales.of_tokens && places[threadIdx.x] >= 0)
      scales.of_rows[places[threadIdx.x]] = scales.of_tokens[(first + threadIdx.x) / routing.top_k];
    copy_rows(t, routing.top_k, first, count, places, rows);
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kSumThreads)
    weighted_sums_kernel(const __grid_constant__ Tokens rows, const int32_t* places,
                         const __grid_constant__ DenseMatrix weights, int top_k, uint4* out) {
  const int pieces = rows.k / 8, piece = blockIdx.y * kSumThreads + threadIdx.x;
  const int64_t token = blockIdx.x;
  const FloatType type = rows.x.type;
  float sums[8] = {};
  if (threadIdx.x == 0)
    prefetch_to_l2(element_at(weights.data, weights.type, token * weights.row_stride));
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (piece >= pieces) return;
#pragma unroll 1
  for (int first = 0; first < top_k; first += kLoads) {
    uint32_t found[kLoads], factors[kLoads], words[kLoads][4] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int id = min(first + i, top_k - 1);
      found[i] = load_bytes<4>(places + token * top_k + id);
      factors[i] = load_bits(
          element_at(weights.data, weights.type, token * weights.row_stride + id), weights.type);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i >= top_k || found[i] >= rows.count) {
        factors[i] = 0;
      } else {
        load_once(words[i], static_cast<const uint4*>(rows.x.data) +
                                found[i] * (rows.x.row_stride / 8) + piece);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kLoads; ++i) {
      const float value = float_of(words[i / 8][i % 8 / 2] >> i % 2 * 16, type);
      sums[i % 8] = fmaf(value, float_of(factors[i / 8], weights.type), sums[i % 8]);
    }
  }
  out[token * pieces + piece] = {
      round_pair(type, sums[0], sums[1]), round_pair(type, sums[2], sums[3]),
      round_pair(type, sums[4], sums[5]), round_pair(type, sums[6], sums[7])};
}

}  // namespace

void sort_tokens(const Tokens& tokens, const Routing& routing, int experts, void* rows,
                 const SortedScales& scales, cudaStream_t stream) {
  const int64_t pairs = tokens.count * routing.top_k;
  require(pairs > 0 && pairs <= 1 << 30 && experts >= 1 && experts <= kMaxExperts &&
              tokens.k % 8 == 0 && tokens.k <= 1 << 30,
          "expected 1 to 2^30 ids, and 1 to 1,024 experts");
  const int run = ceil_div(pairs, current_device().sm_count);
  launch_dependent<sort_tokens_kernel>({unsigned(ceil_div(pairs, run)), kSortThreads}, stream,
                                       tokens, routing, experts, run, static_cast<uint4*>(rows),
                                       scales);
}

void weighted_sums(const Tokens& rows, const int32_t* places, const DenseMatrix& weights,
                   int64_t tokens, int top_k, void* out, cudaStream_t stream) {
  const int64_t parts = ceil_div(rows.k, 8 * kSumThreads);
  require(tokens > 0 && tokens <= INT_MAX && rows.k % 8 == 0 && parts >= 1 && parts <= 65535,
          "expected some tokens, of fewer than 2^26 columns");
  launch_dependent<weighted_sums_kernel>({{unsigned(tokens), unsigned(parts)}, kSumThreads}, stream,
                                         rows, places, weights, top_k, static_cast<uint4*>(out));
}

}  // namespace nvfp4
