// The TMA ring: streams an NVFP4 matrix through shared memory, once, as it is stored.
//
// A CTA walks each of its panels (panels.cuh) along K in slabs, and down each slab in stages of 16
// rows. Each consumer warp owns 128 k of the slab; its lane 4g + t reads 32 of them, from rows g
// and g + 8. Four more warps produce: two bring the matrix (copies.cuh), and two are the
// kernel's own.
// Where rows are few, a cluster splits K (cluster.cuh), and takes only one panel.
//
// A CTA claims its whole share of an SM, so the next kernel's CTA starts there when this one ends,
// and prefetches while the rest of this grid drains.
#pragma once

#include <algorithm>
#include <climits>

#include "common/format/addressing.cuh"
#include "common/format/block_dot.cuh"
#include "common/format/fp4_copies.cuh"
#include "common/host/launch.cuh"
#include "common/ptx/cluster.cuh"
#include "common/ptx/pipe.cuh"
#include "sm90/ring/panels.cuh"

namespace nvfp4::ring {

constexpr int kMaxWarps = 16;
constexpr int kProducers = 4;
constexpr int kMaxThreads = 32 * (kMaxWarps + kProducers);
constexpr int kWarpK = 128;
constexpr int kMaxSlabK = kMaxWarps * kWarpK;
constexpr int kStageRows = 16;
constexpr int kPanelStages = kPanelRows / kStageRows;
constexpr int kScalePitch = kMaxSlabK / kBlockSize + 16;  // padded against bank conflicts
constexpr int kScaleBytes = kStageRows * kScalePitch;     // a stage's codes follow its scales
constexpr int kSkewRoom = 32;  // after a skewed row of codes; 16 would make bank conflicts

struct RingConfig {
  int warps;    // consumers, from 1 to 16; a slab is 128 k for each
  int stages;   // from 2 to 8, or as many of them as fit
  int splits;   // split-K: CTAs that share a panel, up to 8
  int workers;  // CTAs, or clusters of `splits`, that run at once
};

// The matrix, and the ring's shape.
struct Source {
  CUtensorMap codes;
  Fp4Matrix matrix;
  Partition partition;
  int rows;
  int k;
  int split_k;  // each CTA's share of K, in whole slabs
  int warps;
  int code_pitch;
  int stages;
  int stages_offset;  // in shared memory, after what the kernel keeps there
  bool wide_scales;   // 16 scales of a row can be copied at once
  bool loose_scales;  // a row's may start or end in the middle of a word
  bool early_loads;   // no earlier kernel writes the matrix
  Eviction eviction;

  __device__ int k_begin() const { return split_rank() * split_k; }
  __device__ int k_end() const { return min(k, k_begin() + split_k); }
  __host__ __device__ int slab_k() const { return warps * kWarpK; }
  __host__ __device__ int stage_bytes() const { return kScaleBytes + kStageRows * code_pitch; }
};

struct Launch {
  Source source;
  LaunchShape shape;
};

inline Partition partition_for(int64_t rows, int64_t batches, const RingConfig& config,
                               bool whole_stages) {
  require(ceil_div(rows, 8) * batches <= INT_MAX / 16, "too many rows for the TMA ring");
  require(config.workers > 0, "invalid configuration for the TMA ring");
  return Partition::of(rows, batches, config.workers, whole_stages);
}

// `kernel_bytes` is the shared memory that the kernel keeps ahead of the stages.
inline Launch plan_launch(const Fp4Matrix& matrix, int64_t rows, int64_t k, int64_t batches,
                          const RingConfig& config, const Partition& partition, int kernel_bytes,
                          bool skewed_rows = false) {
  require(config.warps >= 1 && config.warps <= kMaxWarps && config.stages <= kMaxSlots &&
              config.splits >= 1 && config.splits <= kMaxSplits,
          "invalid configuration for the TMA ring");
  const DeviceInfo& device = current_device();

  Source source{{}, matrix, partition, int(rows), int(k), 0, config.warps};
  source.split_k = ceil_div(k, config.splits * source.slab_k()) * source.slab_k();
  require(int64_t(config.splits - 1) * source.split_k < k, "K is too short for so many splits");
  const CopyForms forms(matrix, k);
  source.code_pitch = source.slab_k() / 2 + (skewed_rows ? kSkewRoom : 0);
  if (skewed_rows) {
    // The copy of an odd last row would run past the matrix.
    require(batches == 1 && rows % 2 == 0, "skewed rows come in pairs, and in one batch");
  } else {
    require(forms.wide_codes, "the TMA ring needs rows of codes aligned to 16 bytes");
    // A lane reads two at once, and is skewed alike in every panel and slab.
    require(!forms.skewed_scales ||
                (aligned_to(2, matrix.scales, matrix.scale_row_stride, config.warps) &&
                 (batches == 1 || aligned_to(16, matrix.scale_batch_stride))),
            "scales that are not in whole words need an even number of warps in the TMA ring, rows "
            "aligned to 2 bytes, and batches 16 bytes apart");
    source.codes = map_codes(matrix, rows, k, batches, source.code_pitch, 8);
  }
  source.eviction = eviction_of_stream(matrix, 2 * kLineBytes);  // with one, a split K loses 3%
  source.wide_scales = forms.wide_scales && source.slab_k() % 256 == 0;
  source.loose_scales = forms.loose_scales;
  source.stages_offset = ceil_div(kernel_bytes, 128) * 128;
  const int room = device.shared_bytes_per_cta - source.stages_offset;
  source.stages = std::min(config.stages, room / source.stage_bytes());
  require(source.stages >= 2, "the TMA ring needs room for two stages");

  const int ctas_per_sm = ceil_div(config.workers * config.splits, device.sm_count);
  const int bytes = std::max(source.stages_offset + source.stages * source.stage_bytes(),
                             device.shared_bytes_to_keep_to(ctas_per_sm));
  const int panels = source.partition.panels;
  const dim3 grid(config.splits > 1 ? panels : std::min(config.workers, panels), config.splits);
  return {source, {grid, 32 * (config.warps + kProducers), bytes, {1, grid.y}}};
}

// Called by every thread, ahead of a barrier.
__device__ inline Pipe open_ring(const Source& source, PipeBarriers& barriers, uint8_t* shared,
                                 int lead = kMaxSlots) {
  barriers.init(source.stages, 32 + 1, 32 * source.warps);  // each lane's scales, and the codes
  return {barriers, shared + source.stages_offset, source.stage_bytes(), source.stages, lead};
}

// Each test asks afresh. Tests of one value become a jump table, which is cold at every launch.
__device__ inline bool is_consumer(const Source& source) { return warp_index() < source.warps; }

__device__ inline bool is_producer(const Source& source, int index) {
  return warp_index() == source.warps + index;
}

// Where a stage has a matrix whose K is a multiple of 32. sm90/ring/skewed_rows.cuh takes the
// others.
struct AlignedRows {
  static constexpr bool kSkewed = false;

  // The row at a place in the panels.
  __device__ static int row_at(const Source&, int place) { return place; }

  __device__ static int skew_of_codes(const Source&, int) { return 0; }

  __device__ static int skew_of_scales(const Source& source, int row) {
    return source.loose_scales ? scale_skew<16>(source.matrix, 0, row) : 0;
  }

  // Two blocks.
  __device__ static PackedChunk<2> read(const uint8_t* codes, const uint8_t* scales) {
    const uint4 words = *reinterpret_cast<const uint4*>(codes);
    return {{words.x, words.y, words.z, words.w}, *reinterpret_cast<const uint16_t*>(scales)};
  }
};

// Called by the consumers. If K is split, each CTA but the first will send it `count` sums.
__device__ inline void expect_sums(Inbox& inbox, int count) {
  if (split_count() == 1) return;
  inbox.get_ready(split_rank() == 0 ? (split_count() - 1) * count * sizeof(float) : 0);
}

// A consumer lane's end of the ring.
template <class Rows = AlignedRows>
class StageReader {
 public:
  __device__ StageReader(const Source& source, const Pipe& pipe, int lane_k)
      : pipe_(pipe), octet_bytes_(8 * source.code_pitch) {
    const int row = threadIdx.x % 32 / 4;
    codes_ =
        kept(kScaleBytes + row * source.code_pitch + lane_k / 2 + Rows::skew_of_codes(source, row));
    scales_ = kept(row * kScalePitch + lane_k / kBlockSize + Rows::skew_of_scales(source, row));
  }

  // Moves this lane's part of the next stage into registers, and frees the stage. If the stage has
  // only eight rows, rows[1] is noise.
  __device__ void take(PackedChunk<2> (&rows)[2]) {
    const uint8_t* stage = pipe_.wait_until_full();
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      rows[octet] = Rows::read(stage + octet * octet_bytes_ + codes_,
                               stage + octet * 8 * kScalePitch + scales_);
    }
    uint32_t loaded = rows[0].codes[0] | rows[1].codes[0];
    if (Rows::kSkewed) loaded |= rows[0].codes[2] | rows[1].codes[2];  // loads of their own
    pipe_.empty_barrier_after(loaded).arrive();
    pipe_.advance();
  }

 private:
  Pipe pipe_;
  int octet_bytes_;
  int codes_;
  int scales_;
};

}  // namespace nvfp4::ring
