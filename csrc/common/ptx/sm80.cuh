// PTX that every GPU from Ampere on has, or that compiles to nothing there.
#pragma once

#include <cstdint>
#include <cstring>

namespace nvfp4 {

constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

template <class To, class From>
__device__ inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// The shuffle tells the compiler that branches on this never split a warp.
__device__ inline int warp_index() { return __shfl_sync(kWholeWarp, threadIdx.x / 32, 0); }

// Leaves in each of `width` neighbouring lanes, a power of two, the sums of all their values.
template <int kCount>
__device__ inline void add_across(int width, float (&sums)[kCount]) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= width) break;
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
}

// Called by every thread of a CTA, once.
__device__ inline uint32_t max_in_cta(uint32_t value) {
  __shared__ uint32_t of_warps[32];
  const unsigned lane = threadIdx.x % 32;
  value = __reduce_max_sync(kWholeWarp, value);
  if (lane == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(kWholeWarp, lane < blockDim.x / 32 ? of_warps[lane] : 0);
}

// These hide how an address was made, or it would be made again in every turn of a loop.
__device__ inline const uint8_t* kept(const uint8_t* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// For whole warps. The assembler sees through anything less than a shuffle.
__device__ inline int kept(int offset) { return __shfl_xor_sync(kWholeWarp, offset, 0); }

// Unlike __byte_perm, this honours bit 3 of a selector: fill the byte with the pick's top bit.
__device__ inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// One instruction. Written out in C++, the compiler merges it with its neighbours into more.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t where_clear) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(bits) : "r"(where_set), "r"(where_clear), "r"(mask));
  return bits;
}

__device__ inline uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ inline float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float min_keeping_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline int dp4a_unsigned_signed(uint32_t a, uint32_t b, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// Programmatic dependent launch. Until the wait returns, earlier kernels may still be writing.
// Before it a kernel may only prefetch, load a static weight, or make a guess that it checks after.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For loops: waits the first time, so that all the set-up ahead of that happens early.
class WaitOnce {
 public:
  __device__ explicit WaitOnce(bool needed = true) : needed_(needed) {}

  __device__ void operator()() {
    if (needed_) wait_for_earlier_kernels();
    needed_ = false;
  }

 private:
  bool needed_;
};

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// No load here is .nc: the assembler may move those above the wait for earlier kernels.
#define NVFP4_DEFINE_LOADS(name, hint)                                            \
  __device__ inline void name(uint32_t (&words)[4], const void* address) {        \
    asm volatile("ld.global." hint ".v4.u32 {%0, %1, %2, %3}, [%4];"              \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) \
                 : "l"(address));                                                 \
  }                                                                               \
  __device__ inline void name(uint32_t (&words)[2], const void* address) {        \
    asm volatile("ld.global." hint ".v2.u32 {%0, %1}, [%2];"                      \
                 : "=r"(words[0]), "=r"(words[1])                                 \
                 : "l"(address));                                                 \
  }
NVFP4_DEFINE_LOADS(load_once, "L1::no_allocate")
NVFP4_DEFINE_LOADS(load_and_keep, "L1::evict_last")
NVFP4_DEFINE_LOADS(load_shared_line, "L1::evict_first")  // neighbouring loads want the rest of it
#undef NVFP4_DEFINE_LOADS

template <int kBytes>
__device__ inline uint32_t load_bytes(const void* address) {
  uint32_t value;
  if constexpr (kBytes == 1) {
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(value) : "l"(address));
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(value) : "l"(address));
  } else {
    static_assert(kBytes == 4);
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(value) : "l"(address));
  }
  return value;
}

// Or else 0. With a branch in place of the predicate, each load would wait for the one before.
template <int kBytes>
__device__ inline uint32_t load_if(const void* address, bool wanted) {
  uint32_t value = 0;
#define NVFP4_LOAD(type)                                                               \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global." type " %0, [%1];}" \
               : "+r"(value)                                                           \
               : "l"(address), "r"(int(wanted)))
  if constexpr (kBytes == 2) {
    NVFP4_LOAD("u16");
  } else {
    NVFP4_LOAD("u32");
  }
#undef NVFP4_LOAD
  return value;
}

// From L2, for what may have been read before the wait for earlier kernels: L1 could hold that.
template <int kBytes>
__device__ inline uint32_t load_afresh(const void* address) {
  uint32_t value;
  if constexpr (kBytes == 1) {
    asm volatile("ld.relaxed.gpu.global.u8 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  } else {
    static_assert(kBytes == 4);
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  }
  return value;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// For whole warps. An address of shared memory is otherwise made again from a special register
// wherever it is used, and each time the warp waits for that.
__device__ inline uint8_t* kept_shared(uint8_t* pointer) {
  const uint32_t address = __shfl_sync(kWholeWarp, shared_address(pointer), 0);
  return static_cast<uint8_t*>(__cvta_shared_to_generic(address));
}

// Copies the first `size` of kBytes to shared memory in the background, and zeros for the rest.
// It takes no Eviction, since ptxas 13.0 can make an illegal instruction of that.
template <int kBytes>
__device__ inline void copy_part(uint32_t address, const void* from, int size) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], %3, %2;" ::"r"(address), "l"(from),
                 "r"(size), "n"(kBytes)
                 : "memory");
  }
}

// All kBytes, or zeros if `valid` is false.
template <int kBytes>
__device__ inline void copy_async(void* to, const void* from, bool valid) {
  copy_part<kBytes>(shared_address(to), from, valid ? kBytes : 0);
}

// The same to a shared address. Skipping by a predicate suits a `valid` that is worked out afresh.
template <int kBytes>
__device__ inline void copy_async(uint32_t to, const void* from, bool valid) {
#define NVFP4_COPY(cache)                                               \
  asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async." cache   \
               ".shared.global.L2::256B [%0], [%1], %3, p;}" ::"r"(to), \
               "l"(from), "r"(int(valid)), "n"(kBytes)                  \
               : "memory")
  if constexpr (kBytes == 16) {
    NVFP4_COPY("cg");
  } else {
    NVFP4_COPY("ca");
  }
#undef NVFP4_COPY
}

// Sixteen bytes, as above; but nothing at all unless they are `wanted`.
__device__ inline void copy_async_if(uint32_t to, const void* from, bool wanted, bool valid) {
  asm volatile(
      "{.reg .pred p, q; setp.ne.b32 p, %2, 0; setp.eq.b32 q, %3, 0;"
      "@p cp.async.cg.shared.global.L2::256B [%0], [%1], 16, q;}" ::"r"(to),
      "l"(from), "r"(int(wanted)), "r"(int(valid))
      : "memory");
}

template <int kBytes>
__device__ inline void store_shared(uint32_t address, uint32_t value) {
  if constexpr (kBytes == 2) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(uint16_t(value)));
  } else {
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(value));
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ inline void wait_for_committed_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A barrier among some of a CTA's warps. Barrier 0 is __syncthreads's.
__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The same, for those that need not wait.
__device__ inline void arrive_among_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace nvfp4
