// What the stand-ins for Blackwell's instructions share. They follow the PTX manual, and use
// nothing from csrc, whose kernels they judge. Each has finished when it returns.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstdio>

// lowering.py calls these by name. Helpers are inlined, so that no two files' names can clash.
#define INSTRUCTION extern "C" __device__
#define HELPER static __device__ __forceinline__

// What the hardware would fault on, or what is not emulated.
#define REQUIRE(condition)                                       \
  do {                                                           \
    if (!(condition)) {                                          \
      printf("emulation: this does not hold: " #condition "\n"); \
      __trap();                                                  \
    }                                                            \
  } while (false)

constexpr unsigned kWholeWarp = ~0u;
constexpr int kMaxClusterSize = 16;

HELPER int lane_id() { return threadIdx.x % 32; }
HELPER void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

HELPER uint32_t own_rank() { return __clusterRelativeBlockRank(); }

HELPER uint32_t rank_of(uint32_t address) {
  asm("getctarank.shared::cluster.u32 %0, %0;" : "+r"(address));
  return address;
}

HELPER uint32_t in_cta(uint32_t rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

HELPER uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address));
  return v;
}

HELPER void store_shared(uint32_t address, uint4 v) {
  asm volatile("st.shared::cluster.v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w), "r"(address)
               : "memory");
}

HELPER void complete_bytes(uint32_t barrier, uint32_t bytes) {
  fence();
  asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(barrier),
               "r"(bytes)
               : "memory");
}

// `span` is the swizzle's width in bytes; 16 is none.
HELPER uint32_t swizzled(uint32_t address, uint32_t span) {
  return address ^ (address >> 3 & (span - 16));
}

// The codes in bits 0 to 3 and 16 to 19. In a half's fields, a code is worth 2^-14 of its value.
HELPER __half2 e2m1_pair(uint32_t codes) {
  const uint32_t bits = (codes & 0x00070007u) << 9 | (codes & 0x00080008u) << 12;
  return __hmul2(reinterpret_cast<const __half2&>(bits), __float2half2_rn(16384));
}

// Eight codes times the scale in byte `index`, which is exact, in an order that operands share.
HELPER void scale_codes(uint32_t codes, uint32_t scales, int index, uint32_t* pairs) {
  const __half2 scale =
      __half2half2(__nv_cvt_fp8_to_halfraw(scales >> 8 * index & 0x7F, __NV_E4M3));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const __half2 pair = __hmul2(e2m1_pair(codes >> 4 * i), scale);
    pairs[i] = reinterpret_cast<const uint32_t&>(pair);
  }
}

// Adds a product over four of a lane's k. It holds rows g and g + 8 of A, and column g of B.
HELPER void multiply(float4& sums, const uint32_t* upper, const uint32_t* lower,
                     const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(b[0]), "r"(b[1]));
}
