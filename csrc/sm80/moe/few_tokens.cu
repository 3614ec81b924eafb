// An MoE layer for few tokens, in two launches and with no sorting. A CTA takes eight rows of a
// weight and one token (token_chunk.cuh).
//
// In the first, the grid's z is a token, and its y one of that token's ids. In the second, y is a
// token, whose experts lie end to end along k, so their weighted sum is part of the product.
//
// An SM holds two or three of the widest CTAs. With three, registers spill, which costs a tenth at
// one token; but more loads are in flight, which wins once there are many rounds of CTAs.
#include "common/epilogue/fragment.cuh"
#include "common/host/launch.cuh"
#include "sm80/moe/token_chunk.cuh"

namespace nvfp4 {
namespace {

using namespace chunks;

// -1 if the id names none. Through L1, since thousands of warps want the same few ids.
__device__ int expert_of(const Routing& routing, unsigned pair, unsigned experts) {
  const auto* id = static_cast<const uint32_t*>(routing.ids) + (pair << routing.wide_ids);
  const uint32_t low = load_bytes<4>(id), high = load_bytes<4>(id + routing.wide_ids);
  return low < experts && (high == 0 || !routing.wide_ids) ? int(low) : -1;
}

// Of the lane's two rows. They wait in shared memory, since registers limit the loads in flight.
__device__ void fetch_scales(float2& to, const RowValues& scales, unsigned expert) {
  if (!scales.data) return void(to = {1, 1});
  const float* own = static_cast<const float*>(scales.data) + expert * scales.batch_stride +
                     lane_row() * scales.row_stride;
  copy_async<4>(&to.x, own, true);
  copy_async<4>(&to.y, own + scales.row_stride, true);
}

// Of the lane's row r.
__device__ float bias_of(const RowValues& bias, int expert, int r) {
  return bias.data ? read_value(bias, expert, lane_row() + r) : 0;
}

template <FloatType kType, int kWidestCtas>
__global__ void __launch_bounds__(32 * kMaxWarps, kWidestCtas)
    first_products_kernel(const __grid_constant__ MoeParams params, const Strides strides) {
  const LinearParams& p = params.first;
  const unsigned token = blockIdx.z, pair = token * gridDim.y + blockIdx.y;
  // In this order, so that the second kernel may read all but this one's output as it starts.
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int expert = expert_of(params.routing, pair, p.batches);
  if (expert < 0) return;
  __shared__ float2 scales[4];
  if (threadIdx.x < 4) fetch_scales(scales[threadIdx.x], p.row_scales, expert);
  const auto* x = static_cast<const uint16_t*>(p.x.data) + token * p.x.row_stride;
  float2 sums = {};
#pragma unroll 1
  for (unsigned k = 32 * threadIdx.x; k / kChunkK * kChunkK < strides.k; k += 32 * blockDim.x) {
    const float2 part = Chunk<kType>(p.weight, strides, expert, k).times(x, true);
    sums = {sums.x + part.x, sums.y + part.y};
  }
  sums = total_of(sums);
  if (threadIdx.x >= 4) return;
  wait_for_own_copies();
  const float rescale = Chunk<kType>::kRescale * p.alpha;
  float totals[2] = {sums.x, sums.y};
  Fragment<OneTokenLayout, 2, Terms::kOfExperts>(p, {0, int(pair), lane_row(), 2, 1}, totals)
      .store({scales[threadIdx.x].x * rescale, bias_of(p.bias, expert, 0)},
             {scales[threadIdx.x].y * rescale, bias_of(p.bias, expert, 1)});
}

template <FloatType kType, int kWidestCtas, bool kByBlocks>
__global__ void __launch_bounds__(32 * kMaxWarps, kWidestCtas)
    second_products_kernel(const __grid_constant__ MoeParams params, const Strides strides,
                           const Divisor quads) {
  const LinearParams& p = params.second;
  const unsigned token = blockIdx.y, top_k = params.routing.top_k;
  const DenseMatrix& weights = params.weights;
  let_next_kernel_start();
  float2 sums = {};
#pragma unroll 1
  for (unsigned place = threadIdx.x / 4; quads.divide(place / 8 * 8) < top_k;
       place += blockDim.x / 4) {
    unsigned quad = place;
    const unsigned slot = quads.take_from(quad), pair = token * top_k + min(slot, top_k - 1);
    const int expert = expert_of(params.routing, pair, p.batches);
    const bool counts = slot < top_k && expert >= 0;
    if (!__any_sync(kWholeWarp, counts)) continue;
    const unsigned batch = max(expert, 0);
    const Chunk<kType, kByBlocks> chunk(p.weight, strides, batch,
                                        quad * kQuadK + threadIdx.x % 4 * 32);
    __shared__ float2 all_scales[32 * kMaxWarps];
    float2& scales = all_scales[threadIdx.x];
    fetch_scales(scales, p.row_scales, batch);
    const uint32_t weight = load_bits(element_at(weights.data, weights.type, pair), weights.type);
    wait_for_earlier_kernels();
    const float2 part =
        chunk.times(static_cast<const uint16_t*>(p.x.data) + pair * p.x.row_stride, counts);
    const float factor = float_of(weight, weights.type) * chunk.kRescale;
    wait_for_own_copies();
    if (counts)
      sums = {fmaf(part.x * scales.x, factor, sums.x), fmaf(part.y * scales.y, factor, sums.y)};
  }
  wait_for_earlier_kernels();
  sums = total_of(sums);
  if (threadIdx.x >= 4) return;
#pragma unroll 1
  for (unsigned pair = token * top_k; p.bias.data && pair < (token + 1) * top_k; ++pair) {
    const int expert = expert_of(params.routing, pair, p.batches);
    if (expert < 0) continue;
    const float weight = read_value({weights.data, weights.type, 1}, 0, pair);
    sums = {fmaf(bias_of(p.bias, expert, 0), weight, sums.x),
            fmaf(bias_of(p.bias, expert, 1), weight, sums.y)};
  }
  store_output(p.out, 0, token, lane_row(), sums.x);
  store_output(p.out, 0, token, lane_row() + 1, sums.y);
}

template <FloatType kType, int kWidestCtas>
void launch_as(const MoeParams& p, const Call& call) {
  const auto [first_warps, second_warps, _] = call.config<3>();
  const unsigned tokens = p.second.tokens, top_k = p.routing.top_k;
  require(p.first.tokens >= 1 && p.first.tokens <= kMaxRoutedPairs && p.first.n >= 1 &&
              std::min(first_warps, second_warps) >= 1 &&
              std::max(first_warps, second_warps) <= kMaxWarps,
          "expected 1 to 1,024 ids, and 1 to 8 warps");
  check_terms(p.first, Terms::kOfExperts);
  const bool is_odd = p.second.k % 32 != 0;
  const Strides first_strides(p.first, false), second_strides(p.second, is_odd);
  const LaunchShape first{{unsigned(p.first.n / kRows), top_k, tokens}, 32 * first_warps},
      second{{unsigned(p.second.n / kRows), tokens}, 32 * second_warps};
  launch_dependent<first_products_kernel<kType, kWidestCtas>>(first, call.stream, p, first_strides);
  const auto launch_second =
      is_odd ? launch_dependent<second_products_kernel<kType, kWidestCtas, true>, MoeParams,
                                Strides, Divisor>
             : launch_dependent<second_products_kernel<kType, kWidestCtas, false>, MoeParams,
                                Strides, Divisor>;
  launch_second(second, call.stream, p, second_strides, Divisor(ceil_div(p.second.k, kQuadK)));
}

template <FloatType kType>
auto launcher_for(int widest_ctas) {
  require(widest_ctas == 2 || widest_ctas == 3, "an SM holds two or three of the widest CTAs");
  return widest_ctas == 2 ? launch_as<kType, 2> : launch_as<kType, 3>;
}

void launch_call(const MoeParams& params, const Call& call) {
  MoeParams p = params;
  p.pass_through(call.workspace(2 * p.first.tokens * p.second.k), p.second.k);
  const int widest_ctas = call.config<3>()[2];
  const auto launch = p.first.x.type == FloatType::kFloat16
                          ? launcher_for<FloatType::kFloat16>(widest_ctas)
                          : launcher_for<FloatType::kBFloat16>(widest_ctas);
  launch(p, call);
}
const Registered<MoeParams> kRegistered("portable", launch_call);

}  // namespace
}  // namespace nvfp4
