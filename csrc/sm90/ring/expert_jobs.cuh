// Experts with few tokens each. token_ring.cuh divides the work, and each piece of an expert's
// tokens (common/work/experts.cuh) stands where a batch would. So the panels are only known on the
// device.
#pragma once

#include "common/work/experts.cuh"
#include "sm90/ring/token_ring.cuh"

namespace nvfp4::ring {

// A CTA's first jobs, which its four producer warps look up side by side. With short rows, every
// warp looking up each job for itself would take a tenth of the time.
constexpr int kListedJobs = 128;

template <class Table>
struct Listing : Table {
  int4 jobs[kListedJobs];
};

class ExpertJobs {
 public:
  static constexpr bool kMayHaveOneToken = false;

  template <class Table>
  __device__ ExpertJobs(Listing<Table>& table, int tile_tokens)
      : table_(table), listed_(table.jobs), tile_tokens_(tile_tokens) {}

  // Once the table is built, and ahead of a barrier. Consumers get the first job, if there is one.
  template <class Body>
  __device__ void start(const Source& source, Body with_first) {
    partition_ = Partition::of(source.rows, max(table_.pieces(), 1), gridDim.x, true);
    if (table_.pieces() == 0) partition_.panels = 0;
    const int turn = threadIdx.x - 32 * source.warps;
    if (index_at(max(turn, 0)) >= partition_.panels) return;
    const Job job = look_up(index_at(max(turn, 0)));
    if (turn < 0) return with_first(job);
    listed_[turn] = {job.batch, job.row, job.token, job.octets | job.tokens << 8};
  }

  __device__ bool has_one_token() const { return false; }
  __device__ bool done() const { return index_at(turn_) >= partition_.panels; }

  __device__ Job peek() const {
    if (turn_ >= kListedJobs) return look_up(index_at(turn_));
    const int4 job = listed_[turn_];
    return {{job.x, job.y, job.w & 0xFF}, job.z, job.w >> 8};
  }

  __device__ Job next() {
    const Job job = peek();
    ++turn_;
    return job;
  }

  __device__ int row_of_x(const Job& job, int token) const { return job.token + token; }

 private:
  __device__ static int index_at(int turn) { return blockIdx.x + turn * gridDim.x; }

  __device__ Job look_up(int index) const {
    const Panel panel = partition_[index];
    const ExpertPiece piece = table_[panel.batch];
    return {{piece.expert, panel.row, panel.octets},
            piece.token,
            min(piece.token_end - piece.token, tile_tokens_)};
  }

  const ExpertTable& table_;
  int4* listed_;
  int tile_tokens_;
  Partition partition_;
  int turn_ = 0;
};

// The whole kernel. The table lies just ahead of the stages, and is built from `routing`.
template <FloatType kType, int kTokenTiles, class Jobs, class Table, class Routing>
__device__ void multiply_experts(const Source& source, const LinearParams& p, const Layout& layout,
                                 const Routing& routing) {
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  const TokenRing<kType, kTokenTiles, Jobs> ring(source, layout, shared);
  auto& table = *(reinterpret_cast<Listing<Table>*>(shared + source.stages_offset) - 1);
  Jobs jobs(table, layout.tokens);
  if (threadIdx.x == 0) prefetch_map(source.codes);
  table.build_early(p, routing, layout.tokens, [&] {
    jobs.start(source, [&](const Job& first) { prefetch_start(source, first, kPrefetchStages); });
    __syncwarp();
  });
  __syncthreads();
  ring.run(p, jobs);
}

struct ExpertLaunch : Launch {
  Layout layout;
};

// An expert with more tokens than a tile has its weight read once for each tile.
inline ExpertLaunch plan_experts(const LinearParams& p, const Call& call, int table_bytes) {
  const auto [warps, stages, workers, tile_tokens] = call.config<4>();
  const RingConfig ring{warps, stages, 1, workers};
  const Layout layout{tile_tokens, warps, 1, tile_tokens <= 8 ? 2 : 1};
  check_experts({p});
  check_tokens(layout.tokens, ring, layout.slots);
  const Partition largest = partition_for(p.n, most_pieces(p, layout.tokens), ring, true);
  Launch launch =
      plan_launch(p.weight, p.n, p.k, p.batches, ring, largest, layout.bytes() + table_bytes);
  return {launch, layout};
}

}  // namespace nvfp4::ring
