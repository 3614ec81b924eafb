// Experts with 16-bit tokens on the wgmma kernel. expert_schedule.cuh divides the work.
#include "sm90a/expert_schedule.cuh"

namespace nvfp4 {

using namespace sm90a;

void experts_wgmma(const ExpertParams& params, int tile_tokens, cudaStream_t stream) {
  const LinearParams& p = params.linear;
  check_experts(params);
  if (p.tokens == 0 || p.n == 0) return;
  const auto problem_for = [&](int size) { return make_problem(p, {size}, false); };
  if (p.x.type == FloatType::kFloat16)
    return launch_experts<OrderedReader<FloatType::kFloat16, false>>(params, tile_tokens, stream,
                                                                     problem_for);
  launch_experts<OrderedReader<FloatType::kBFloat16, false>>(params, tile_tokens, stream,
                                                             problem_for);
}

static void launch_call(const ExpertParams& p, const Call& call) {
  experts_wgmma(p, call.config<1>()[0], call.stream);
}
const Registered<ExpertParams> kRegistered("wgmma", launch_call);

}  // namespace nvfp4
