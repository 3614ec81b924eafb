// Experts with few tokens each. token_ring.cuh divides the work, and each piece of an expert's
// tokens (common/experts.cuh) stands where a batch would. So the panels are only known on the
// device.
#pragma once

#include "common/experts.cuh"
#include "sm90/linear_ring.h"
#include "sm90/token_ring.cuh"

namespace nvfp4::ring {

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

  __device__ int row_of_x(const Job& job, int token) const { return job.token + token; }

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

// Builds the table from `routing`, and prefetches this CTA's first panel.
template <class Jobs, class Table, class Routing>
__device__ Jobs started(Jobs jobs, Table& table, const Routing& routing, const Source& source,
                        const LinearParams& p, const Layout& layout) {
  if (threadIdx.x == 0) prefetch_map(source.codes);
  table.build_early(p, routing, layout.tokens, [&] {
    jobs.start(source.rows);
    if (!jobs.done() && is_consumer(source)) prefetch_start(source, jobs.peek(), kPrefetchStages);
  });
  return jobs;
}

// It lies just ahead of the stages.
template <class Table>
__device__ Table& table_in(uint8_t* shared, const Source& source) {
  return *(reinterpret_cast<Table*>(shared + source.stages_offset) - 1);
}

struct ExpertLaunch : Launch {
  Layout layout;
};

inline ExpertLaunch plan_experts(const LinearParams& p, const ExpertRingConfig& config,
                                 int table_bytes) {
  const RingConfig ring{config.warps, config.stages, 1, config.workers};
  const Layout layout{config.tile_tokens, ring.warps, 1, config.tile_tokens <= 8 ? 2 : 1};
  check_experts({p});
  check_tokens(layout.tokens, ring, layout.slots);
  const Partition largest = partition_for(p.n, most_pieces(p, layout.tokens), ring, true);
  Launch launch =
      plan_launch(p.weight, p.n, p.k, p.batches, ring, largest, layout.bytes() + table_bytes);
  launch.shape.threads += kFactorThreads;
  return {launch, layout};
}

}  // namespace nvfp4::ring
