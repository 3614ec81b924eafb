// How the TMA ring deals out rows. Each batch's rows are cut, in octets, into even panels of up to
// 64 rows, and the persistent workers along the grid's y take the panels in turn.
#pragma once

#include "common/math.h"

namespace nvfp4::ring {

constexpr int kPanelOctets = 8;
constexpr int kPanelRows = 8 * kPanelOctets;

struct Panel {
  int batch;
  int row;
  int octets;
};

struct Partition {
  int batch_panels;
  int octets;       // in a short panel
  int long_panels;  // how many of a batch's panels have one more
  int panels;

  // As few rounds as the panels' size allows, and then as many panels as fill those rounds.
  __host__ __device__ static Partition of(int rows, int batches, int workers) {
    const int batch_octets = ceil_div(rows, 8);
    const int rounds = ceil_div(ceil_div(batch_octets, kPanelOctets) * batches, workers);
    const int count = min(batch_octets, rounds * workers / batches);
    return {count, batch_octets / count, batch_octets % count, count * batches};
  }

  __device__ Panel operator[](unsigned index) const {
    const int batch = index / batch_panels, place = index % batch_panels;
    return {batch, 8 * (place * octets + min(place, long_panels)), octets + (place < long_panels)};
  }
};

// Walks this CTA's panels.
class Panels {
 public:
  __device__ explicit Panels(const Partition& partition) : partition_(partition) {}
  __device__ bool done() const { return index_ >= partition_.panels; }
  __device__ Panel peek() const { return partition_[index_]; }

  __device__ Panel next() {
    const Panel panel = peek();
    index_ += gridDim.y;
    return panel;
  }

 private:
  Partition partition_;
  int index_ = blockIdx.y;
};

}  // namespace nvfp4::ring
