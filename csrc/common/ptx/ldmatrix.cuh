#pragma once

#include "common/ptx/sm80.cuh"

namespace nvfp4 {

// Four 8 x 8 matrices of 16 bits. Each lane gives the address of one row.
template <bool kTransposed>
__device__ void load_matrices(uint32_t (&words)[4], const void* row) {
#define NVFP4_LOAD(form)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(shared_address(row))                                                 \
               : "memory")
  if constexpr (kTransposed) {
    NVFP4_LOAD(".trans");
  } else {
    NVFP4_LOAD("");
  }
#undef NVFP4_LOAD
}

}  // namespace nvfp4
