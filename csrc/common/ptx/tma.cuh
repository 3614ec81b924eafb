// Tensor maps, tensor copies and the barriers that they complete on. Hopper and later.
#pragma once

#include "common/host/tensor_map.h"
#include "common/ptx/eviction.h"
#include "common/ptx/sm80.cuh"

namespace nvfp4 {

// Batches of rows of 64-bit words. Words, not bytes, since a box is at most 256 elements wide.
constexpr int kWordBytes = 8;

struct WordRows {
  const void* data;
  int64_t row_bytes;
  int64_t rows;
  int64_t batches;
  int64_t row_stride;
  int64_t batch_stride;
};

// The driver is reached through the runtime, so that the library loads where there is none.
inline decltype(&cuTensorMapEncodeTiled) tensor_map_encoder() {
  static void* const encoder = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    const cudaError_t status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                                12000, cudaEnableDefault);
#else
    const cudaError_t status =
        cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    check_cuda(status, "looking up cuTensorMapEncodeTiled");
    if (!function) throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled");
    return function;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encoder);
}

// The map has the rows' true width, so whatever a box covers past an edge arrives as zeros.
inline CUtensorMap make_tensor_map(const WordRows& source, int box_bytes, int box_rows,
                                   CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE,
                                   int box_batches = 1) {
  const cuuint64_t extents[] = {cuuint64_t(source.row_bytes / kWordBytes), cuuint64_t(source.rows),
                                cuuint64_t(source.batches)};
  const cuuint64_t strides[] = {cuuint64_t(source.row_stride), cuuint64_t(source.batch_stride)};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / kWordBytes), cuuint32_t(box_rows),
                            cuuint32_t(box_batches)};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  encode_tensor_map(tensor_map_encoder(), &map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 3,
                    const_cast<void*>(source.data), extents, strides, box, steps,
                    CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

// An mbarrier in shared memory.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_if(bool wanted) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            address()),
        "r"(int(wanted))
        : "memory");
  }

  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's copy_async calls have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  __device__ void wait(int parity) {
    uint32_t done;
    do {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "selp.u32 %0, 1, 0, p;}"
          : "=r"(done)
          : "r"(address()), "r"(parity)
          : "memory");
    } while (!done);
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Makes this thread's new barriers visible to TMA and to the cluster, after the next barrier.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders this thread's accesses to shared memory against those of TMA.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct BoxCorner {
  int word;
  int row;
  int batch;
};

// Compute capability 12.x has no fast copy to shared::cluster, and PTX before 8.6 no other.
#if __CUDA_ARCH__ >= 1200
#define NVFP4_TMA_TARGET "shared::cta"
#else
#define NVFP4_TMA_TARGET "shared::cluster"
#endif

__device__ inline void load_box(void* to, const CUtensorMap& map, BoxCorner corner,
                                Barrier& barrier, Eviction eviction = Eviction::kNormal) {
  asm volatile("cp.async.bulk.tensor.3d." NVFP4_TMA_TARGET
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
               "l"(&map), "r"(corner.word), "r"(corner.row), "r"(corner.batch),
               "r"(barrier.address()), "l"(uint64_t(eviction))
               : "memory");
}

__device__ inline void store_box(const void* from, const CUtensorMap& map, BoxCorner corner) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(corner.word), "r"(corner.row), "r"(corner.batch), "r"(shared_address(from))
      : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// This thread's, which then need their shared memory no more.
__device__ inline void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Both addresses and the size are multiples of 16.
__device__ inline void load_range(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk." NVFP4_TMA_TARGET
      ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline void prefetch_box(const CUtensorMap& map, BoxCorner corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(corner.word), "r"(corner.row), "r"(corner.batch));
}

// Both the address and the size are multiples of 16.
__device__ inline void prefetch_range(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// True in one lane of a converged warp. The compiler knows that, and keeps TMA's operands uniform.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

}  // namespace nvfp4
