// CTAs take turns over contiguous tiles, of kLoads 16-byte words for each thread.
#include "sm80/bench/pure_read.h"

#include <algorithm>

#include "common/host/device.h"
#include "common/math.h"
#include "common/ptx/sm80.cuh"

namespace nvfp4 {
namespace {

template <int kLoads>
__global__ void pure_read_kernel(const uint4* data, int64_t count, uint32_t* sink) {
  const int64_t tile = int64_t(blockDim.x) * kLoads;
  uint32_t digest = 0;
  for (int64_t first = blockIdx.x * tile + threadIdx.x; first < count; first += gridDim.x * tile) {
    uint32_t words[kLoads][4] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * blockDim.x < count) load_once(words[i], data + first + i * blockDim.x);
    }
#pragma unroll
    for (const auto& word : words) digest ^= word[0] ^ word[1] ^ word[2] ^ word[3];
  }
  // A store that depends on the data keeps the loads alive.
  if (digest == 0x9E3779B9u) *sink = digest;
}

}  // namespace

void pure_read(const void* data, int64_t bytes, uint32_t* sink, int threads, int loads_in_flight,
               int ctas_per_sm, cudaStream_t stream) {
  require(aligned_to(16, data) && bytes >= 16 && threads > 0 &&
              (loads_in_flight == 4 || loads_in_flight == 8),
          "a pure read takes at least 16 aligned bytes, with 4 or 8 loads in flight");
  const int64_t count = bytes / 16;
  int64_t ctas = ceil_div(count, threads * loads_in_flight);
  if (ctas_per_sm > 0) ctas = std::min<int64_t>(ctas, ctas_per_sm * current_device().sm_count);
  const auto kernel = loads_in_flight == 4 ? pure_read_kernel<4> : pure_read_kernel<8>;
  kernel<<<ctas, threads, 0, stream>>>(static_cast<const uint4*>(data), count, sink);
  check_cuda(cudaGetLastError(), "launching a pure read");
}

}  // namespace nvfp4
