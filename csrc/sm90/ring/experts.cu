// Experts whose tokens are sorted already. expert_jobs.cuh divides the work.
#include "sm90/ring/expert_jobs.cuh"

namespace nvfp4::ring {
namespace {

template <FloatType kType, int kTokenTiles>
__global__ void __launch_bounds__(kThreadBound<kTokenTiles>, 1)
    experts_ring_kernel(const __grid_constant__ Source source,
                        const __grid_constant__ ExpertParams params,
                        const __grid_constant__ Layout layout) {
  ExpertTable::prefetch(params.linear, params.offsets);
  multiply_experts<kType, kTokenTiles, ExpertJobs, ExpertTable>(source, params.linear, layout,
                                                                params.offsets);
}

template <FloatType kType>
auto launcher_for(int tokens) {
  return tokens <= 8
             ? launch_dependent<experts_ring_kernel<kType, 1>, Source, ExpertParams, Layout>
             : launch_dependent<experts_ring_kernel<kType, 2>, Source, ExpertParams, Layout>;
}

void launch_call(const ExpertParams& params, const Call& call) {
  const LinearParams& p = params.linear;
  const ExpertLaunch launch = plan_experts(p, call, sizeof(Listing<ExpertTable>));
  const Layout& layout = launch.layout;
  const auto launcher = p.x.type == FloatType::kFloat16
                            ? launcher_for<FloatType::kFloat16>(layout.tokens)
                            : launcher_for<FloatType::kBFloat16>(layout.tokens);
  launcher(launch.shape, call.stream, launch.source, params, layout);
}

const Registered<ExpertParams> kRegistered("ring", launch_call);

}  // namespace
}  // namespace nvfp4::ring
