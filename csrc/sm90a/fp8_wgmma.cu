// A layer, or a mixture's experts, on FP8 tensor cores: one launch to round the tokens, and then
// the wgmma kernel (kernel.cuh) with fp8_reader.cuh.
#include "sm80/fp8_operands.h"
#include "sm90a/dense_schedule.cuh"
#include "sm90a/expert_schedule.cuh"
#include "sm90a/fp8_reader.cuh"

namespace nvfp4 {
namespace {

using namespace sm90a;

Problem fp8_problem(LinearParams p, const Fp8Operands& operands, const WgmmaConfig& config,
                    bool evenly_cut) {
  p.x = {operands.tokens, FloatType::kFloat8, operands.pitch, 0};
  p.row_scales = {operands.row_scales, FloatType::kFloat32, 1, p.n};
  Problem problem = make_problem(p, config, evenly_cut, true);
  problem.fp8_token_scales = operands.token_scales;
  problem.fp8_row_factors = operands.row_factors;
  return problem;
}

void launch_dense(const LinearParams& p, const Call& call) {
  const auto [tile_tokens, splits] = call.config<2>();
  const WgmmaConfig config{tile_tokens, splits};
  const Problem problem = fp8_problem(p, prepare_fp8_operands(p, call), config, true);
  const DenseSchedule schedule{problem, TileOrder(problem)};
  launch_schedule_as<Fp8Reader>(schedule, schedule.order.works(), config, call.stream);
}

void launch_mixture(const ExpertParams& params, const Call& call) {
  check_experts(params);
  const Fp8Operands operands = prepare_fp8_operands(params.linear, call);
  launch_experts<Fp8Reader>(params, call.config<1>()[0], call.stream, [&](int size) {
    return fp8_problem(params.linear, operands, {size}, false);
  });
}

const Registered<LinearParams> kDense("wgmma_fp8", launch_dense);
const Registered<ExpertParams> kExperts("wgmma_fp8", launch_mixture);

}  // namespace
}  // namespace nvfp4
