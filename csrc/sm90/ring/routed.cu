// An MoE layer's first product, for few tokens. expert_jobs.cuh divides the work. Each CTA sorts
// the ids for itself (common/work/routing.cuh), and copies tokens from where they lie.
#include "common/work/routing.cuh"
#include "sm90/ring/expert_jobs.cuh"

namespace nvfp4::ring {
namespace {

class RoutedJobs : public ExpertJobs {
 public:
  __device__ RoutedJobs(Listing<RoutedTable>& table, int tile_tokens)
      : ExpertJobs(table, tile_tokens), table_(table) {}

  __device__ int row_of_x(const Job& job, int token) const {
    return table_.token_at(job.token + token);
  }

 private:
  const RoutedTable& table_;
};

template <FloatType kType>
__global__ void __launch_bounds__(kThreadBound<1>, 1)
    routed_ring_kernel(const __grid_constant__ Source source,
                       const __grid_constant__ RoutedParams params,
                       const __grid_constant__ Layout layout) {
  if (threadIdx.x * (8 >> params.routing.wide_ids) < params.linear.tokens)
    prefetch_to_l2(static_cast<const uint8_t*>(params.routing.ids) + 32 * threadIdx.x);
  multiply_experts<kType, 1, RoutedJobs, RoutedTable>(source, params.linear, layout,
                                                      params.routing);
}

void launch_call(const RoutedParams& params, const Call& call) {
  const LinearParams& p = params.linear;
  const ExpertLaunch launch = plan_experts(p, call, sizeof(Listing<RoutedTable>));
  require(p.tokens <= kMaxRoutedPairs && launch.layout.tokens <= 8,
          "the ring sorts up to 1,024 ids, into tiles of up to eight tokens");
  const auto launcher =
      p.x.type == FloatType::kFloat16
          ? launch_dependent<routed_ring_kernel<FloatType::kFloat16>, Source, RoutedParams, Layout>
          : launch_dependent<routed_ring_kernel<FloatType::kBFloat16>, Source, RoutedParams,
                             Layout>;
  launcher(launch.shape, call.stream, launch.source, params, launch.layout);
}
const Registered<RoutedParams> kRegistered("ring", launch_call);

}  // namespace
}  // namespace nvfp4::ring
