// The two producer warps that token_ring.cuh adds to the ring's.
#pragma once

#include "sm90/ring/token_layout.cuh"

namespace nvfp4::ring {

template <bool kCluster, class Jobs>
__device__ void copy_tokens(const Source& source, const LinearParams& p, const Layout& layout,
                            Header& header, Pipe pipe, Jobs panels) {
  const bool paired = kCluster && layout.paired;
  const bool is_skewed = layout.skewed() && !panels.has_one_token();
  if (!elect_one()) return;
  WaitOnce wait;
  bool is_first = true;
  while (!panels.done()) {
    const Job job = panels.next();
    const uint16_t* x = static_cast<const uint16_t*>(p.x.data) + job.batch * p.x.batch_stride;
#pragma unroll 1
    for (int k = source.k_begin(); k < source.k_end(); k += source.slab_k()) {
      const int bytes = 2 * min(source.k - k, source.slab_k());
      uint8_t* slot = pipe.wait_until_free();
      pipe.full_barrier().arrive_and_expect(job.tokens * bytes);
      wait();
      const auto load = [&](int token, int offset, int skew, int size) {
        uint8_t* to = slot + token * layout.pitch() + offset + skew;
        const uint16_t* from = x + panels.row_of_x(job, token) * p.x.row_stride + k + offset / 2;
        if (paired) {
          load_range_for_pair(to, from, size, pipe.full_barrier());
        } else {
          load_range(to, from, size, pipe.full_barrier());
        }
      };
      // CTAs that asked in one order would all queue at the same slices of L2.
      const int shuffled = 1 << (31 - __clz(job.tokens)), order = blockIdx.x & (shuffled - 1) & ~1;
      const int first = is_skewed ? min(bytes, source.slab_k()) : bytes;
#pragma unroll 1
      for (int i = paired ? blockIdx.x % 2 : 0; i < job.tokens; i += 1 + paired) {
        const int token = i < shuffled ? i ^ order : i;
        load(token, 0, 0, first);
        if (first < bytes) load(token, first, kSkewBytes, bytes - first);
      }
      if (is_first) {
        // The weight's first stages go next, ahead of a second slab of tokens.
        header.tokens_requested.arrive();
        pipe.wait_until_full();
      }
      is_first = false;
      pipe.advance();
    }
  }
  // This CTA has to outlive the other's last arrivals at its barriers.
  for (int slot = 0; paired && slot < layout.slots; ++slot, pipe.advance()) pipe.wait_until_free();
}

// A warp of its own fetches each panel's scales and biases, so that no consumer waits for them.
template <class Jobs>
__device__ void fetch_row_terms(const LinearParams& p, Header& header, Jobs panels, float rescale) {
  const int row = threadIdx.x % 32 * 2;
  wait_for_earlier_kernels();
  for (int turn = 0; !panels.done(); ++turn) {
    const Panel panel = panels.next();
    const RawRowPair raw = RawRowPair::load(p, panel.batch, panel.row + row);
    header.sums_read.wait(turn % 2 ^ 1);
    header.terms[row] = raw.finish(p, 0, rescale);
    header.terms[row + 1] = raw.finish(p, 1, rescale);
    header.sums_written.arrive();
  }
}

}  // namespace nvfp4::ring
