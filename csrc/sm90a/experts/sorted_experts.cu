// Experts whose 16-bit tokens are sorted already, on kernel.cuh.
#include "sm90a/experts/kernel.cuh"
#include "sm90a/mainloop/readers.cuh"

namespace nvfp4::sm90a {
namespace {

template <bool kZeroesRest>
void launch(const ExpertParams& params, const Call& call) {
  const LinearParams& p = params.linear;
  const auto [run] = call.config<1>();
  check_experts(params);
  const PieceList list(call.workspace(PieceList::bytes(p)));
  cut_into_pieces(params, list, call.stream, kZeroesRest);
  const auto launcher = p.x.type == FloatType::kFloat16
                            ? launch_pieces<OrderedReader<FloatType::kFloat16, false>>
                            : launch_pieces<OrderedReader<FloatType::kBFloat16, false>>;
  launcher(p, list, {}, run, call.stream);
}

const Registered<ExpertParams> kRegistered[] = {{"wgmma", launch<true>},
                                                {"wgmma_in_moe", launch<false>}};

}  // namespace
}  // namespace nvfp4::sm90a
