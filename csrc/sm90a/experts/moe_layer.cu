// A whole MoE layer on kernel.cuh, in four launches.
//
// The first sorts the ids, and shuffles each token once. The first product gathers its tokens from
// that copy, and writes its output shuffled too, so both dequantise the short way. The last launch
// adds up each token's rows. With FP8, a launch ahead rounds the tokens for the first product.
#include "sm90a/experts/fp8_experts.h"
#include "sm90a/mainloop/readers.cuh"

namespace nvfp4::sm90a {
namespace {

template <FloatType kType>
auto launcher_for(bool light) {
  using Reader = ShuffledReader<kType, false>;
  return light ? launch_pieces<Reader, true> : launch_pieces<Reader>;
}

template <bool kFp8>
void launch(const MoeParams& params, const Call& call) {
  const auto [first_run, second_run, light] = call.config<3>();
  MoeParams p = params;
  LinearParams &first = p.first, &second = p.second;
  check_experts({first});
  require(!first.token_scales.data, "an MoE layer's tokens have no scales here");
  LinearParams unsorted = first;
  unsorted.tokens = second.tokens;
  const int64_t pairs = first.tokens, tokens = second.tokens;
  const int64_t pitch = shuffled_pitch(first.k), hidden_pitch = shuffled_pitch(second.k);
  // The copy of x is done with before the second product writes.
  const auto [pieces, indices, hidden, reused] = call.workspaces(
      PieceList::bytes(first), 12 * pairs, 2 * pairs * hidden_pitch,
      std::max(kFp8 ? fp8_operand_bytes(unsorted) : 2 * tokens * pitch, 2 * pairs * second.n));
  const PieceList list(pieces, light);
  Routing routing = params.routing;
  routing.places = reinterpret_cast<int32_t*>(indices);
  RoutedRows rows{routing.places + pairs};
  p.pass_through(hidden, hidden_pitch);
  second.tokens = pairs;
  second.out.data = reused;
  const auto multiply = first.x.type == FloatType::kFloat16
                            ? launcher_for<FloatType::kFloat16>(light)
                            : launcher_for<FloatType::kBFloat16>(light);
  if constexpr (kFp8) {
    Fp8Operands operands = prepare_fp8_operands(unsorted, reused, call.stream);
    rows.scales = {operands.token_scales, reinterpret_cast<float*>(rows.tokens + pairs)};
    route_into_pieces(first, routing, list, rows, call.stream);
    operands.token_scales = rows.scales.of_rows;
    launch_fp8_pieces(first, operands, list, {rows.tokens, true}, first_run, call.stream);
  } else {
    rows.shuffled = reinterpret_cast<uint4*>(reused);
    route_into_pieces(first, routing, list, rows, call.stream);
    first.x = {reused, first.x.type, pitch};
    multiply(first, list, {rows.tokens, true}, first_run, call.stream);
  }
  multiply(second, list, {nullptr, false, true}, second_run, call.stream);
  weighted_sums({{reused, second.out.type, second.n}, pairs, second.n}, routing.places, p.weights,
                tokens, routing.top_k, params.second.out.data, call.stream);
}

const Registered<MoeParams> kRegistered[] = {{"wgmma", launch<false>}, {"wgmma_fp8", launch<true>}};

}  // namespace
}  // namespace nvfp4::sm90a
