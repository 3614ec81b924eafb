// A layer on FP8 tensor cores: one launch to round the tokens, and then
// the wide kernel (kernel.cuh) with mainloop/fp8_reader.cuh.
#include "sm80/convert/fp8_operands.h"
#include "sm90a/mainloop/fp8_reader.cuh"
#include "sm90a/schedule/dense.cuh"
#include "sm90a/wide/kernel.cuh"

namespace nvfp4::sm90a {
namespace {

void launch(const LinearParams& p, const Call& call) {
  const WgmmaConfig config = WgmmaConfig::of(call);
  const Fp8Operands operands =
      prepare_fp8_operands(p, call.workspace(fp8_operand_bytes(p)), call.stream);
  Problem problem = make_problem(operands.in_place_of(p), config, true);
  problem.fp8_row_factors = operands.row_factors;
  launch_schedule_as<Fp8Reader>(DenseSchedule{problem, TileOrder(problem)}, config, call.stream);
}

const Registered<LinearParams> kRegistered("wgmma_fp8", launch);

}  // namespace
}  // namespace nvfp4::sm90a
