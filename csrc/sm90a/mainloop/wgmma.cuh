// wgmma with A in registers and B in shared memory.
#pragma once

#include "common/ptx/tma.cuh"
#include "params.h"

namespace nvfp4::sm90a {

// The half of a descriptor that says where a tile starts. It counts in 16 bytes.
__device__ inline uint32_t descriptor_start(const void* tile) {
  return 1 << 16 | (shared_address(tile) >> 4 & 0x3FFF);
}

// Describes K-major rows of 128 bytes with the 128-byte swizzle, in octets kOctetBytes apart.
// If the compiler saw its bits, each offset from it would take three instructions.
template <int kOctetBytes>
__device__ uint64_t swizzled_descriptor(uint32_t start) {
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(start), "n"(1 << 30 | kOctetBytes / 16));
  return descriptor;
}

// An asm statement takes only literal lists, so the accumulators' are built up in parts.
#define NVFP4_SUMS_4 "%0, %1, %2, %3"
#define NVFP4_SUMS_8 NVFP4_SUMS_4 ", %4, %5, %6, %7"
#define NVFP4_SUMS_12 NVFP4_SUMS_8 ", %8, %9, %10, %11"
#define NVFP4_SUMS_16 NVFP4_SUMS_12 ", %12, %13, %14, %15"
#define NVFP4_SUMS_20 NVFP4_SUMS_16 ", %16, %17, %18, %19"
#define NVFP4_SUMS_24 NVFP4_SUMS_20 ", %20, %21, %22, %23"
#define NVFP4_SUMS_32 NVFP4_SUMS_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NVFP4_SUMS_40 NVFP4_SUMS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NVFP4_SUMS_48 NVFP4_SUMS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NVFP4_SUMS_56 NVFP4_SUMS_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NVFP4_SUMS_64 NVFP4_SUMS_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NVFP4_SUMS_72 NVFP4_SUMS_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NVFP4_SUMS_80 NVFP4_SUMS_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NVFP4_SUMS_88 NVFP4_SUMS_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NVFP4_SUMS_96 NVFP4_SUMS_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NVFP4_SUMS_104 NVFP4_SUMS_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NVFP4_SUMS_112 NVFP4_SUMS_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NVFP4_SUMS_120 NVFP4_SUMS_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NVFP4_SUMS_128 NVFP4_SUMS_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define NVFP4_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define NVFP4_BIND_4 NVFP4_FOUR(0)
#define NVFP4_BIND_8 NVFP4_BIND_4, NVFP4_FOUR(4)
#define NVFP4_BIND_12 NVFP4_BIND_8, NVFP4_FOUR(8)
#define NVFP4_BIND_16 NVFP4_BIND_12, NVFP4_FOUR(12)
#define NVFP4_BIND_20 NVFP4_BIND_16, NVFP4_FOUR(16)
#define NVFP4_BIND_24 NVFP4_BIND_20, NVFP4_FOUR(20)
#define NVFP4_BIND_32 NVFP4_BIND_24, NVFP4_FOUR(24), NVFP4_FOUR(28)
#define NVFP4_BIND_40 NVFP4_BIND_32, NVFP4_FOUR(32), NVFP4_FOUR(36)
#define NVFP4_BIND_48 NVFP4_BIND_40, NVFP4_FOUR(40), NVFP4_FOUR(44)
#define NVFP4_BIND_56 NVFP4_BIND_48, NVFP4_FOUR(48), NVFP4_FOUR(52)
#define NVFP4_BIND_64 NVFP4_BIND_56, NVFP4_FOUR(56), NVFP4_FOUR(60)
#define NVFP4_BIND_72 NVFP4_BIND_64, NVFP4_FOUR(64), NVFP4_FOUR(68)
#define NVFP4_BIND_80 NVFP4_BIND_72, NVFP4_FOUR(72), NVFP4_FOUR(76)
#define NVFP4_BIND_88 NVFP4_BIND_80, NVFP4_FOUR(80), NVFP4_FOUR(84)
#define NVFP4_BIND_96 NVFP4_BIND_88, NVFP4_FOUR(88), NVFP4_FOUR(92)
#define NVFP4_BIND_104 NVFP4_BIND_96, NVFP4_FOUR(96), NVFP4_FOUR(100)
#define NVFP4_BIND_112 NVFP4_BIND_104, NVFP4_FOUR(104), NVFP4_FOUR(108)
#define NVFP4_BIND_120 NVFP4_BIND_112, NVFP4_FOUR(112), NVFP4_FOUR(116)
#define NVFP4_BIND_128 NVFP4_BIND_120, NVFP4_FOUR(120), NVFP4_FOUR(124)

#define NVFP4_WGMMA(n, form, list, inputs, ...)                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n form " {" list "}, " inputs ";" \
               : __VA_ARGS__                                                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// sums[64 x n] += a[64 x k] * b[n x k]^T, in the background. k is 32 bytes.
#define NVFP4_DEFINE_WGMMA(n, count, inputs)                                               \
  template <FloatType kType>                                                               \
  __device__ inline void wgmma(float (&sums)[count], const uint32_t (&a)[4], uint64_t b) { \
    if constexpr (kType == FloatType::kFloat16) {                                          \
      NVFP4_WGMMA(n, "k16.f32.f16.f16", NVFP4_SUMS_##count, inputs ", 1, 1, 1, 0",         \
                  NVFP4_BIND_##count);                                                     \
    } else if constexpr (kType == FloatType::kBFloat16) {                                  \
      NVFP4_WGMMA(n, "k16.f32.bf16.bf16", NVFP4_SUMS_##count, inputs ", 1, 1, 1, 0",       \
                  NVFP4_BIND_##count);                                                     \
    } else {                                                                               \
      NVFP4_WGMMA(n, "k32.f32.e4m3.e4m3", NVFP4_SUMS_##count, inputs ", 1, 1, 1",          \
                  NVFP4_BIND_##count);                                                     \
    }                                                                                      \
  }

NVFP4_DEFINE_WGMMA(8, 4, "{%4, %5, %6, %7}, %8")
NVFP4_DEFINE_WGMMA(16, 8, "{%8, %9, %10, %11}, %12")
NVFP4_DEFINE_WGMMA(24, 12, "{%12, %13, %14, %15}, %16")
NVFP4_DEFINE_WGMMA(32, 16, "{%16, %17, %18, %19}, %20")
NVFP4_DEFINE_WGMMA(40, 20, "{%20, %21, %22, %23}, %24")
NVFP4_DEFINE_WGMMA(48, 24, "{%24, %25, %26, %27}, %28")
NVFP4_DEFINE_WGMMA(64, 32, "{%32, %33, %34, %35}, %36")
NVFP4_DEFINE_WGMMA(80, 40, "{%40, %41, %42, %43}, %44")
NVFP4_DEFINE_WGMMA(96, 48, "{%48, %49, %50, %51}, %52")
NVFP4_DEFINE_WGMMA(112, 56, "{%56, %57, %58, %59}, %60")
NVFP4_DEFINE_WGMMA(128, 64, "{%64, %65, %66, %67}, %68")
NVFP4_DEFINE_WGMMA(144, 72, "{%72, %73, %74, %75}, %76")
NVFP4_DEFINE_WGMMA(160, 80, "{%80, %81, %82, %83}, %84")
NVFP4_DEFINE_WGMMA(176, 88, "{%88, %89, %90, %91}, %92")
NVFP4_DEFINE_WGMMA(192, 96, "{%96, %97, %98, %99}, %100")
NVFP4_DEFINE_WGMMA(208, 104, "{%104, %105, %106, %107}, %108")
NVFP4_DEFINE_WGMMA(224, 112, "{%112, %113, %114, %115}, %116")
NVFP4_DEFINE_WGMMA(240, 120, "{%120, %121, %122, %123}, %124")
NVFP4_DEFINE_WGMMA(256, 128, "{%128, %129, %130, %131}, %132")

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the making or the use of a register across this point.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int kCount>
__device__ inline void pin(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) pin(value);
}

}  // namespace nvfp4::sm90a
