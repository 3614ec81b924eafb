// A mixture for few tokens, in two launches and with no sorting (single_tokens.cuh).
//
// In the first, the grid's z is a token, and its y one of that one's ids. In the second, y is a token, whose
// experts lie end to end along k, so their weighted sum is part of the product.
#include "sm80/single_tokens.cuh"
#include "sm80/single_tokens.h"

namespace nvfp4 {
namespace {

using namespace single;

// -1 if the id names none. Through L1, since thousands of warps want the same few ids.
__device__ int expert_of(const Routing& routing, unsigned pair, unsigned experts) {
  const auto* id = static_cast<const uint32_t*>(routing.ids) + (pair << routing.wide_ids);
  const uint32_t low = load_bytes<4>(id), high = load_bytes<4>(id + routing.wide_ids);
  return low < experts && (high == 0 || !routing.wide_ids) ? int(low) : -1;
}

template <FloatType kType>
__global__ void __launch_bounds__(32 * kMaxWarps, 3)
    first_products_kernel(const __grid_constant__ MixtureParams p, const Strides strides) {
  const unsigned token = blockIdx.z, pair = token * gridDim.y + blockIdx.y;
  // In this order, so that the second kernel may read all but this one's output as it starts.
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int expert = expert_of(p.routing, pair, p.first.batches);
  if (expert >= 0) multiply<kType>(p.first, strides, expert, token, pair);
}

template <FloatType kType>
__global__ void __launch_bounds__(32 * kMaxWarps, 3)
    second_products_kernel(const __grid_constant__ MixtureParams params, const Strides strides,
                           const Divisor quads) {
  const LinearParams& p = params.second;
  const unsigned token = blockIdx.y, top_k = params.routing.top_k;
  let_next_kernel_start();
  float2 sums = {};
#pragma unroll 1
  for (unsigned place = threadIdx.x / 4; quads.divide(place / 8 * 8) < top_k; place += blockDim.x / 4) {
    unsigned quad = place;
    const unsigned slot = quads.take_from(quad), pair = token * top_k + min(slot, top_k - 1);
    const int expert = expert_of(params.routing, pair, p.batches);
    const bool counts = slot < top_k && expert >= 0;
    if (!__any_sync(kWholeWarp, counts)) continue;
    const unsigned batch = max(expert, 0);
    const Chunk<kType> chunk(p.weight, strides, batch, quad * kQuadK + threadIdx.x % 4 * 32);
    // A lane's own, in shared memory to spare registers.
    __shared__ float2 all_scales[32 * kMaxWarps];
    float2& scales = all_scales[threadIdx.x];
    if (const RowValues& all = p.row_scales; all.data) {
      const float* own = static_cast<const float*>(all.data) + batch * all.batch_stride + lane_row() * all.row_stride;
      copy_async<4>(&scales.x, own, true);
      copy_async<4>(&scales.y, own + all.row_stride, true);
    } else {
      scales = {1, 1};
    }
    const DenseMatrix& weights = params.weights;
    const uint32_t weight = load_bits(element_at(weights.data, weights.type, pair), weights.type);
    wait_for_earlier_kernels();
    const float2 part = chunk.times(static_cast<const uint16_t*>(p.x.data) + pair * p.x.row_stride, counts);
    const float factor = float_of(weight, weights.type) * chunk.kRescale;
    wait_for_own_copies();
    if (counts) sums = {fmaf(part.x * scales.x, factor, sums.x), fmaf(part.y * scales.y, factor, sums.y)};
  }
  wait_for_earlier_kernels();
  sums = total_of(sums);
  if (threadIdx.x >= 4) return;
  const Outputs out(p, 0, token, lane_row());
  out.store(0, 0, sums.x, true);
  out.store(0, 1, sums.y, true);
}

template <FloatType kType>
void launch_as(const MixtureParams& p, const Call& call) {
  const auto [first_warps, second_warps] = call.config<2>();
  LaunchShape first = shape_for(p.first, p.routing.top_k, first_warps),
              second = shape_for(p.second, p.second.tokens, second_warps);
  first.grid.z = p.second.tokens;
  launch_dependent<first_products_kernel<kType>>(first, call.stream, p, Strides(p.first));
  launch_dependent<second_products_kernel<kType>>(second, call.stream, p, Strides(p.second),
                                                  Divisor(ceil_div(p.second.k, kQuadK)));
}

void launch_call(const MixtureParams& p, const Call& call) {
  (p.first.x.type == FloatType::kFloat16 ? launch_as<FloatType::kFloat16>
                                         : launch_as<FloatType::kBFloat16>)(p, call);
}
const Registered<MixtureParams> kRegistered("single", launch_call);

}  // namespace
}  // namespace nvfp4
