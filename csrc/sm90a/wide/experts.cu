// Experts with 16-bit tokens on the wide kernel. expert_schedule.cuh divides the work.
#include "sm90a/wide/expert_schedule.cuh"

namespace nvfp4::sm90a {
namespace {

void launch(const ExpertParams& params, const Call& call) {
  const LinearParams& p = params.linear;
  check_experts(params);
  const auto problem_for = [&](int size) { return make_problem(p, {size}, true); };
  if (p.x.type == FloatType::kFloat16)
    return launch_experts<OrderedReader<FloatType::kFloat16, false>>(params, call, problem_for);
  launch_experts<OrderedReader<FloatType::kBFloat16, false>>(params, call, problem_for);
}

const Registered<ExpertParams> kRegistered("wgmma", launch);

}  // namespace
}  // namespace nvfp4::sm90a
