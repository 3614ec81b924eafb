// Experts with few tokens each. token_ring.cuh divides the work, and each piece of an expert's
// tokens (common/experts.cuh) stands where a batch would. So the panels are only known on the
// device.
#include "common/experts.cuh"
#include "sm90/linear_ring.h"
#include "sm90/token_ring.cuh"

namespace nvfp4 {
namespace {

using namespace ring;

class ExpertJobs {
 public:
  __device__ ExpertJobs(const ExpertTable& table, int tile_tokens)
      : table_(table), tile_tokens_(tile_tokens) {}

  // Once the table is built.
  __device__ void start(int rows) {
    partition_ = Partition::of(rows, max(table_.pieces(), 1), gridDim.x, true);
    if (table_.pieces() == 0) partition_.panels = 0;
    if (!done()) first_ = look_up();
  }

  __device__ bool done() const { return index_ >= partition_.panels; }
  __device__ Job peek() const { return index_ == blockIdx.x ? first_ : look_up(); }

  __device__ Job next() {
    const Job job = peek();
    index_ += gridDim.x;
    return job;
  }

 private:
  __device__ Job look_up() const {
    const Panel panel = partition_[index_];
    const ExpertPiece piece = table_[panel.batch];
    return {{piece.expert, panel.row, panel.octets},
            piece.token,
            min(piece.token_end - piece.token, tile_tokens_)};
  }

  const ExpertTable& table_;
  int tile_tokens_;
  Partition partition_;
  Job first_;
  int index_ = blockIdx.x;
};

// For one token tile, this leaves registers for two CTAs of eight consumer warps.
template <int kTokenTiles>
constexpr int kThreadBound = kTokenTiles == 1 ? 2 * 32 * (8 + 4) : kMaxThreads + kFactorThreads;

// The table lies just ahead of the stages.
template <FloatType kType, int kTokenTiles>
__global__ void __launch_bounds__(kThreadBound<kTokenTiles>, 1)
    experts_ring_kernel(const __grid_constant__ Source source,
                        const __grid_constant__ ExpertParams params,
                        const __grid_constant__ Layout layout) {
  extern __shared__ __align__(128) uint8_t shared[];
  ExpertTable::prefetch(params.linear, params.offsets);
  auto& table = *(reinterpret_cast<ExpertTable*>(shared + source.stages_offset) - 1);
  multiply_tokens<kType, kTokenTiles, false, false>(source, params.linear, layout, shared, [&] {
    if (threadIdx.x == 0) prefetch_map(source.codes);
    ExpertJobs jobs(table, layout.tokens);
    table.build_early(params.linear, params.offsets, layout.tokens, [&] {
      jobs.start(source.rows);
      if (!jobs.done() && is_consumer(source)) prefetch_start(source, jobs.peek(), kPrefetchStages);
    });
    return jobs;
  });
}

template <FloatType kType>
auto launcher_for(int tokens) {
  return tokens <= 8
             ? launch_dependent<experts_ring_kernel<kType, 1>, Source, ExpertParams, Layout>
             : launch_dependent<experts_ring_kernel<kType, 2>, Source, ExpertParams, Layout>;
}

}  // namespace

void experts_ring(const ExpertParams& params, const ExpertRingConfig& config, cudaStream_t stream) {
  const LinearParams& p = params.linear;
  const RingConfig ring{config.warps, config.stages, 1, config.workers};
  const Layout layout{config.tile_tokens, ring.warps, 1, config.tile_tokens <= 8 ? 2 : 1};
  check_experts(params);
  check_tokens(layout.tokens, ring, layout.slots);
  if (p.tokens == 0 || p.n == 0) return;
  const Partition largest = partition_for(p.n, most_pieces(p, layout.tokens), ring, true);
  Launch launch = plan_launch(p.weight, p.n, p.k, p.batches, ring, largest,
                              layout.bytes() + sizeof(ExpertTable));
  launch.shape.threads += kFactorThreads;
  const auto launcher = p.x.type == FloatType::kFloat16
                            ? launcher_for<FloatType::kFloat16>(layout.tokens)
                            : launcher_for<FloatType::kBFloat16>(layout.tokens);
  launcher(launch.shape, stream, launch.source, params, layout);
}

static void launch_call(const ExpertParams& p, const Call& call) {
  const auto [warps, stages, workers, tile_tokens] = call.config<4>();
  experts_ring(p, {warps, stages, workers, tile_tokens}, call.stream);
}
const Registered<ExpertParams> kRegistered("ring", launch_call);

}  // namespace nvfp4
