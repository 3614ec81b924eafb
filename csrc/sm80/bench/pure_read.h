#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace nvfp4 {

// Loads `bytes` bytes, 16 at a time, and does nothing with them: the floor that `bench` compares
// kernels with. Each thread keeps 4 or 8 loads in flight. With `ctas_per_sm` at 0 the grid covers
// the data once; otherwise it is persistent. `sink` is almost never written.
void pure_read(const void* data, int64_t bytes, uint32_t* sink, int threads, int loads_in_flight,
               int ctas_per_sm, cudaStream_t stream);

}  // namespace nvfp4
