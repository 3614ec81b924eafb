// A mixture's first product, for few tokens. expert_jobs.cuh divides the work. Each CTA sorts the
// ids for itself (common/routing.cuh), and copies tokens from where they lie. Once it has asked for
// all its weights it prefetches some of the second product's, so that memory stays busy between.
#include "common/routing.cuh"
#include "sm90/expert_jobs.cuh"

namespace nvfp4 {
namespace {

using namespace ring;

class RoutedJobs : public ExpertJobs {
 public:
  __device__ RoutedJobs(const RoutedTable& table, int tile_tokens, const RoutedParams& params,
                        int prefetched_rows)
      : ExpertJobs(table, tile_tokens),
        table_(table),
        params_(params),
        prefetched_rows_(prefetched_rows) {}

  __device__ int row_of_x(const Job& job, int token) const {
    return table_.token_at(job.token + token);
  }

  // A lane takes a row at a time, of the rows that the second product reads first.
  __device__ void after_last_load() const {
    const Fp4Matrix& next = params_.next_weight;
    const int n = params_.next_n, blocks = params_.next_k / kBlockSize;
    const int rows = min(int64_t(table_.pieces()) * n, int64_t(prefetched_rows_));
    const int step = next.scale_layout == ScaleLayout::kLinear ? 64 : 4;
#pragma unroll 1
    for (int i = 32 * blockIdx.x + threadIdx.x % 32; i < rows; i += 32 * gridDim.x) {
      const int expert = table_[i / n].expert, row = i % n;
      prefetch_range(code_row(next, expert, row), 8 * blocks);
#pragma unroll 1
      for (int block = 0; block < blocks; block += step)
        prefetch_to_l2(scale_row(next, expert, row) + scale_column(next, block));
    }
  }

 private:
  const RoutedTable& table_;
  const RoutedParams& params_;
  int prefetched_rows_;
};

template <FloatType kType>
__global__ void __launch_bounds__(kThreadBound<1>, 1)
    routed_ring_kernel(const __grid_constant__ Source source,
                       const __grid_constant__ RoutedParams params,
                       const __grid_constant__ Layout layout, int prefetched_rows) {
  extern __shared__ __align__(128) uint8_t shared[];
  if (threadIdx.x * (8 >> params.routing.wide_ids) < params.linear.tokens)
    prefetch_to_l2(static_cast<const uint8_t*>(params.routing.ids) + 32 * threadIdx.x);
  auto& table = table_in<RoutedTable>(shared, source);
  multiply_tokens<kType, 1, false, false>(source, params.linear, layout, shared, [&] {
    return started(RoutedJobs(table, layout.tokens, params, prefetched_rows), table, params.routing,
                   source, params.linear, layout);
  });
}

void launch_call(const RoutedParams& params, const Call& call) {
  const auto [warps, stages, workers, tile_tokens, prefetched_rows] = call.config<5>();
  const LinearParams& p = params.linear;
  require(p.tokens >= 1 && p.tokens <= kMaxRoutedPairs && p.n >= 1 && tile_tokens <= 8 &&
              params.next_n >= 1 && params.next_n <= 1 << 30,
          "the ring sorts 1 to 1,024 ids, into tiles of up to eight tokens");
  const ExpertLaunch launch =
      plan_experts(p, {warps, stages, workers, tile_tokens}, sizeof(RoutedTable));
  const bool can_prefetch = CopyForms(params.next_weight, params.next_k).wide_codes;
  const auto launcher = p.x.type == FloatType::kFloat16
                            ? launch_dependent<routed_ring_kernel<FloatType::kFloat16>, Source,
                                               RoutedParams, Layout, int>
                            : launch_dependent<routed_ring_kernel<FloatType::kBFloat16>, Source,
                                               RoutedParams, Layout, int>;
  launcher(launch.shape, call.stream, launch.source, params, launch.layout,
           can_prefetch ? prefetched_rows : 0);
}
const Registered<RoutedParams> kRegistered("ring", launch_call);

}  // namespace
}  // namespace nvfp4
