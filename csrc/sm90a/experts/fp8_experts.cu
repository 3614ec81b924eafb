// Experts on FP8 tensor cores: a launch to round the tokens, and then kernel.cuh.
#include "sm90a/experts/fp8_experts.h"

#include "sm90a/mainloop/fp8_reader.cuh"

namespace nvfp4::sm90a {

void launch_fp8_pieces(const LinearParams& p, const Fp8Operands& operands, const PieceList& list,
                       ExpertPlace place, int run, cudaStream_t stream) {
  place.fp8_row_factors = operands.row_factors;
  launch_pieces<Fp8Reader>(operands.in_place_of(p), list, place, run, stream);
}

static void launch(const ExpertParams& params, const Call& call) {
  const LinearParams& p = params.linear;
  const auto [run] = call.config<1>();
  check_experts(params);
  const auto [pieces, rounded] = call.workspaces(PieceList::bytes(p), fp8_operand_bytes(p));
  const PieceList list(pieces);
  const Fp8Operands operands = prepare_fp8_operands(p, rounded, call.stream);
  cut_into_pieces(params, list, call.stream);
  launch_fp8_pieces(p, operands, list, {}, run, call.stream);
}

const Registered<ExpertParams> kRegistered("wgmma_fp8", launch);

}  // namespace nvfp4::sm90a
