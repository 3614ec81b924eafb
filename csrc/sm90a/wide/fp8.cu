// A layer, or experts, on FP8 tensor cores: one launch to round the tokens, and then
// the wide kernel (kernel.cuh) with mainloop/fp8_reader.cuh.
#include "sm80/convert/fp8_operands.h"
#include "sm90a/mainloop/fp8_reader.cuh"
#include "sm90a/schedule/dense.cuh"
#include "sm90a/wide/expert_schedule.cuh"

namespace nvfp4::sm90a {
namespace {

Problem fp8_problem(LinearParams p, const Fp8Operands& operands, const WgmmaConfig& config,
                    bool has_experts) {
  p.x = {operands.tokens, FloatType::kFloat8, operands.pitch, 0};
  require(!p.token_scales.data, "FP8 tokens have scales of their own");
  p.token_scales = {operands.token_scales, FloatType::kFloat32, 1};
  p.row_scales = {operands.row_scales, FloatType::kFloat32, 1, p.n};
  Problem problem = make_problem(p, config, has_experts, true);
  problem.fp8_row_factors = operands.row_factors;
  return problem;
}

void launch_dense(const LinearParams& p, const Call& call) {
  const WgmmaConfig config = WgmmaConfig::of(call);
  const Problem problem = fp8_problem(p, prepare_fp8_operands(p, call), config, false);
  const DenseSchedule schedule{problem, TileOrder(problem)};
  launch_schedule_as<Fp8Reader>(schedule, config, call.stream);
}

void launch_of_experts(const ExpertParams& params, const Call& call) {
  check_experts(params);
  const Fp8Operands operands = prepare_fp8_operands(params.linear, call);
  launch_experts<Fp8Reader>(
      params, call, [&](int size) { return fp8_problem(params.linear, operands, {size}, true); });
}

const Registered<LinearParams> kDense("wgmma_fp8", launch_dense);
const Registered<ExpertParams> kExperts("wgmma_fp8", launch_of_experts);

}  // namespace
}  // namespace nvfp4::sm90a
