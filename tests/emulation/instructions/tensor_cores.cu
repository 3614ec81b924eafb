// SM100's tcgen05 and cluster launch control. A CTA's tensor memory is a slot of global memory.
#include "common.cuh"

constexpr int kLanes = 128;
constexpr int kColumns = 512;
constexpr int kSlots = 144;  // the most SMs that Hopper has

__device__ uint32_t tensor_memory[kSlots][kColumns][kLanes];
// By CTA and not by SM: one that is preempted may resume on another.
__device__ unsigned long long slot_owners[kSlots];

// `peer` is 1 for the other CTA of a pair, which is its neighbour along x.
HELPER uint64_t cta_key(int peer) {
  uint64_t grid;
  asm("mov.u64 %0, %%gridid;" : "=l"(grid));
  const uint32_t index = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + (blockIdx.x ^ peer);
  return uint64_t{1} << 63 | grid << 32 | index;
}

// Waits until that CTA has allocated.
HELPER int slot_of(int peer) {
  const uint64_t key = cta_key(peer);
  int slot = uint32_t(key) % kSlots;
  while (static_cast<volatile unsigned long long*>(slot_owners)[slot] != key)
    slot = (slot + 1) % kSlots;
  return slot;
}

// An address is a lane in its upper half, and a column in its lower.
HELPER uint32_t* cell_at(int slot, uint32_t address, int lanes, int columns) {
  REQUIRE((address >> 16) + lanes <= kLanes && (address & 0xFFFF) + columns <= kColumns);
  return &tensor_memory[slot][address & 0xFFFF][address >> 16];
}

// A CTA gets all the columns, full of NaNs.
INSTRUCTION __noinline__ void tcgen05_alloc(uint32_t result, uint32_t columns) {
  REQUIRE(columns >= 32 && columns <= kColumns && (columns & (columns - 1)) == 0);
  constexpr unsigned long long kFilling = 1;
  int slot = uint32_t(cta_key(0)) % kSlots;
  while (lane_id() == 0 && atomicCAS(slot_owners + slot, 0, kFilling) != 0)
    slot = (slot + 1) % kSlots;
  slot = __shfl_sync(kWholeWarp, slot, 0);
  for (int i = lane_id(); i < kColumns * kLanes / 4; i += 32)
    __stcg(reinterpret_cast<uint4*>(tensor_memory[slot]) + i, {~0u, ~0u, ~0u, ~0u});
  fence();
  __syncwarp();
  if (lane_id() == 0) {
    atomicExch(slot_owners + slot, cta_key(0));
    asm volatile("st.shared.b32 [%0], 0;" ::"r"(result) : "memory");
  }
  __syncwarp();
}

INSTRUCTION __noinline__ void tcgen05_dealloc() {
  fence();
  if (lane_id() == 0) atomicExch(slot_owners + slot_of(0), 0);
  __syncwarp();
}

// Where a row's 16-byte piece is, by a K-major matrix descriptor.
HELPER uint32_t matrix_piece(uint64_t descriptor, int peer, int row, int piece) {
  const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3FFF) << 4; };
  const uint32_t mode = descriptor >> 61, span = mode ? 256 >> mode / 2 : 16;
  const uint32_t address =
      field(0) + row / 8 * field(32) + row % 8 * span + piece * (mode ? 16 : field(16));
  return in_cta(own_rank() ^ peer, swizzled(address, span));
}

// 32 rows of 16 bytes go to each quarter of the lanes. A whole warp calls this.
INSTRUCTION __noinline__ void tcgen05_cp_32x128b_warpx4(uint32_t ctas, uint32_t address,
                                                        uint64_t descriptor) {
  __syncwarp();
  for (int peer = 0; peer < ctas; ++peer) {
    uint32_t* cells = cell_at(slot_of(peer), address, kLanes, 4) + lane_id();
    const uint4 piece = load_shared(matrix_piece(descriptor, peer, lane_id(), 0));
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 16; ++i) __stcg(cells + i % 4 * kLanes + i / 4 * 32, words[i % 4]);
  }
  __syncwarp();
}

// Lane 4g + t takes block t of a row's 64 k.
HELPER void decode_block(uint64_t descriptor, int peer, int row, uint32_t scales,
                         uint32_t (&pairs)[8]) {
  const int block = lane_id() % 4;
  const uint4 piece = load_shared(matrix_piece(descriptor, peer, row, block / 2));
  scale_codes(block % 2 ? piece.z : piece.x, scales, block, pairs);
  scale_codes(block % 2 ? piece.w : piece.y, scales, block, pairs + 4);
}

// A whole warp calls this, and takes 32 rows at a time. In a pair, each CTA has its own rows of A
// and of the sums, half of B, and all of B's scales.
INSTRUCTION __noinline__ void tcgen05_mma_nvfp4(uint32_t ctas, uint32_t d, uint64_t a, uint64_t b,
                                                uint32_t shape, uint32_t a_scales,
                                                uint32_t b_scales, uint32_t accumulate) {
  const int n = (shape >> 17 & 63) * 8, m = (shape >> 24 & 31) * 16;
  constexpr uint32_t kAllButSizes = 0xE081FFFFu, kDenseKMajorNvfp4 = 0x480;
  REQUIRE(m == kLanes * ctas && (shape & kAllButSizes) == kDenseKMajorNvfp4);
  REQUIRE(own_rank() % ctas == 0);
  const int g = lane_id() / 4, own_n = n / ctas;
  __syncwarp();
  for (int peer = 0; peer < ctas; ++peer) {
    const int slot = slot_of(peer);
    for (int first = 0; first < kLanes; first += 32) {
      const uint32_t* row_scales = cell_at(slot, a_scales, kLanes, 4) + first / 32 * kLanes + first;
      const uint32_t* column_scales = cell_at(slot, b_scales, kLanes, (n + 31) / 32) + first;
      float* results = reinterpret_cast<float*>(cell_at(slot, d, kLanes, n)) + first;
      uint32_t rows[4][8];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        decode_block(a, peer, first + 8 * i + g, __ldcg(row_scales + 8 * i + g), rows[i]);
      for (int band = 0; band < n; band += 32) {
        const uint32_t band_scales = __ldcg(column_scales + band / 32 * kLanes + lane_id());
        for (int j = band; j < min(n, band + 32); j += 8) {
          const bool in_second = j + g >= own_n;
          uint32_t column[8];
          decode_block(b, in_second, j + g - in_second * own_n,
                       __shfl_sync(kWholeWarp, band_scales, j % 32 + g), column);
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            float4 sums{};
#pragma unroll
            for (int k = 0; k < 8; k += 2) multiply(sums, rows[i] + k, rows[i + 1] + k, column + k);
            const float values[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
            for (int e = 0; e < 4; ++e) {
              float* out = results + (j + lane_id() % 4 * 2 + e % 2) * kLanes + 8 * (i + e / 2) + g;
              // A lane always has the same cells, so the order is fixed. Nothing waits for these.
              accumulate ? void(atomicAdd(out, values[e])) : __stcg(out, values[e]);
            }
          }
        }
      }
    }
  }
  fence();
  __syncwarp();
}

INSTRUCTION __noinline__ void tcgen05_commit(uint32_t barrier, uint32_t ranks) {
  fence();
  for (int rank = 0; rank < kMaxClusterSize; ++rank) {
    if (!(ranks ? ranks >> rank & 1 : rank == rank_of(barrier))) continue;
    asm volatile(
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(in_cta(rank, barrier))
        : "memory");
  }
}

// The first cell that tcgen05.ld gives this lane. A warp reaches only its quarter of the lanes.
INSTRUCTION __noinline__ const uint32_t* tcgen05_first_cell(uint32_t address, uint32_t lanes,
                                                            uint32_t columns) {
  REQUIRE((address >> 16) / 32 == threadIdx.x / 32 % 4 && (address >> 16) % lanes == 0);
  const uint32_t* cells = cell_at(slot_of(0), address, lanes, columns);
  return cells + (lanes == 32 ? lane_id() : lane_id() % 4 * 2 * kLanes + lane_id() / 4);
}

// No cluster is ever cancelled, which is one of the answers that the hardware may give.
INSTRUCTION __noinline__ void try_cancel(uint32_t response, uint32_t barrier) {
  for (int rank = 0; rank < __clusterSizeInBlocks(); ++rank) {
    store_shared(in_cta(rank, response), {});
    complete_bytes(in_cta(rank, barrier), 16);
  }
}
