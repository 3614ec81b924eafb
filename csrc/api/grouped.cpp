// Operators for groups and experts. Tensors are batch last, as in gemv.
#include "api/tensors.h"
#include "sm80/linear_portable.h"
#include "sm90/linear_ring.h"
#include "sm90a/linear_wgmma.h"

namespace nvfp4::api {
namespace {

void on_portable(const std::vector<LinearParams>& groups, int tile_tokens, const MaybeTensor&,
                 cudaStream_t stream) {
  grouped_portable(groups, tile_tokens, stream);
}

#ifdef NVFP4_WITH_SM90A
void on_wgmma(const std::vector<LinearParams>& groups, int tile_tokens,
              const MaybeTensor& workspace, cudaStream_t stream) {
  GroupedWgmmaConfig config{tile_tokens};
  if (workspace) config = {tile_tokens, workspace->mutable_data_ptr(), compact_bytes(*workspace)};
  grouped_wgmma(groups, config, stream);
}
#endif

template <auto kLaunch>
void grouped(Tensors x, Tensors codes, Tensors scales, Tensors out, Tensors alpha_tensors,
             std::vector<int64_t> alpha_slots, std::vector<double> alphas, double beta,
             MaybeTensor workspace, int64_t tile_tokens) {
  std::vector<LinearParams> groups;
  for (size_t i = 0; i < x.size(); ++i) {
    require_same_device(x[i], workspace.value_or(x[0]));
    groups.push_back(linear_params(x[i], codes.at(i), scales.at(i), out.at(i),
                                   alpha_tensor_of(alpha_tensors, alpha_slots.at(i)), {}, {}));
    groups.back().alpha = float(alphas.at(i));
    groups.back().beta = float(beta);
  }
  const LaunchScope scope(x.at(0));
  kLaunch(groups, tile_tokens, workspace, scope.stream());
}

template <class Config, auto kKernel, class... Integers>
void experts(Tensor x, Tensor codes, Tensor scales, Tensor out, MaybeTensor row_scales,
             Tensor offsets, bool gated, Integers... config) {
  const LinearParams params = linear_params(x, codes, scales, out, row_scales, {}, {}, gated, true);
  require_same_device(x, offsets);
  require(x.dim() == 2 && out.dim() == 2 && offsets.scalar_type() == ScalarType::Int &&
              offsets.is_contiguous() && offsets.numel() == params.batches,
          "expected one x, one out, and a compact int32 offset for each expert");
  const LaunchScope scope(x);
  kKernel({params, static_cast<const int32_t*>(offsets.const_data_ptr())}, Config{int(config)...},
          scope.stream());
}

}  // namespace

#define NVFP4_GROUP_ARGUMENTS                                                                \
  "(Tensor[] x, Tensor[] codes, Tensor[] scales, Tensor(a!)[] out, Tensor[] alpha_tensors, " \
  "int[] alpha_slots, float[] alphas, float beta, Tensor(b!)? workspace, int tile_tokens) -> ()"
#define NVFP4_EXPERT_ARGUMENTS                                                                   \
  "(Tensor x, Tensor codes, Tensor scales, Tensor(a!) out, Tensor? row_scales, Tensor offsets, " \
  "bool gated, "

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def("grouped_portable" NVFP4_GROUP_ARGUMENTS);
  m.def("grouped_wgmma" NVFP4_GROUP_ARGUMENTS);
  m.def("experts_portable" NVFP4_EXPERT_ARGUMENTS "int tile_tokens) -> ()");
  m.def("experts_ring" NVFP4_EXPERT_ARGUMENTS
        "int warps, int stages, int workers, int tile_tokens) -> ()");
  m.def("experts_wgmma" NVFP4_EXPERT_ARGUMENTS "int tile_tokens) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) {
  constexpr auto kGroupedPortable = &grouped<on_portable>;
  constexpr auto kExpertsPortable = &experts<int, experts_portable, int64_t>;
  m.impl("grouped_portable", TORCH_BOX(kGroupedPortable));
  m.impl("experts_portable", TORCH_BOX(kExpertsPortable));
#ifdef NVFP4_WITH_SM90
  constexpr auto kExpertsRing =
      &experts<ExpertRingConfig, experts_ring, int64_t, int64_t, int64_t, int64_t>;
  m.impl("experts_ring", TORCH_BOX(kExpertsRing));
#endif
#ifdef NVFP4_WITH_SM90A
  constexpr auto kGroupedWgmma = &grouped<on_wgmma>;
  constexpr auto kExpertsWgmma = &experts<int, experts_wgmma, int64_t>;
  m.impl("grouped_wgmma", TORCH_BOX(kGroupedWgmma));
  m.impl("experts_wgmma", TORCH_BOX(kExpertsWgmma));
#endif
}

}  // namespace nvfp4::api
