// How the TMA ring deals out rows. Each batch's rows are cut into even panels of up to 64, and the
// persistent workers along the grid's x take the panels in turn.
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
  int batch_octets;
  int batch_panels;
  int octets;       // in a short panel
  int step;         // how many more a long one has
  int long_panels;  // in a batch
  int panels;

  // As few rounds as the panels' size allows, and then as many panels as fill those rounds. Over
  // several rounds, panels of `whole_stages` even out without the waste of half-empty stages.
  __host__ __device__ static Partition of(int rows, int batches, int workers, bool whole_stages) {
    const int batch_octets = ceil_div(rows, 8);
    const int rounds = ceil_div(ceil_div(batch_octets, kPanelOctets) * batches, workers);
    const int step = whole_stages && rounds > 1 ? 2 : 1, steps = ceil_div(batch_octets, step);
    const int count = min(steps, rounds * workers / batches);
    return {batch_octets, count, steps / count * step, step, steps % count, count * batches};
  }

  __device__ Panel operator[](unsigned index) const {
    const int batch = index < batch_panels ? 0 : index / batch_panels;
    const int place = index - batch * batch_panels;
    const int first = place * octets + min(place, long_panels) * step;
    return {batch, 8 * first, min(octets + (place < long_panels ? step : 0), batch_octets - first)};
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
    index_ += gridDim.x;
    return panel;
  }

 private:
  const Partition& partition_;
  int index_ = blockIdx.x;
};

}  // namespace nvfp4::ring
