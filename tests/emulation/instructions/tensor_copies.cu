// TMA through stand-in maps, with 4-bit elements and pairs of CTAs. One thread does the copy.
#include "../tensor_map.h"
#include "common.cuh"

// Calls visit(offset in the box, global address, bytes inside the tensor) for every 16 bytes, and
// returns the box's size.
template <class Visit>
HELPER int for_each_piece(const TensorMap& map, const int (&start)[5], Visit visit) {
  const int row_bytes = map.box[0] * map.element_bits / 8;
  const int64_t first = int64_t(start[0]) * map.element_bits / 8;
  const int64_t end = int64_t(map.extents[0]) * map.element_bits / 8;
  REQUIRE(first >= 0 && first % 16 == 0 && uintptr_t(map.base) % 16 == 0);
  const int inside_bytes = max(0l, min(end - first, int64_t(row_bytes)));
  uint64_t span = end;
#pragma unroll
  for (int i = 1; i < 5; ++i) span += (map.extents[i] - 1ull) * map.strides[i - 1];
  REQUIRE(span >= TensorMap::kLargeBytes || !(map.marks & TensorMap::kLargeMark));

  const int planes = map.box[2] * map.box[3] * map.box[4];
  int offset = 0;
  for (int plane = 0; plane < planes; ++plane) {
    uint8_t* at = map.base + first + int64_t(start[1]) * map.strides[0];
    bool inside = true;
    int rest = plane;
#pragma unroll
    for (int i = 2; i < 5; ++i) {
      const uint32_t index = start[i] + rest % map.box[i];
      rest /= map.box[i];
      inside &= index < map.extents[i];
      at += index * map.strides[i - 1];
    }
    for (uint32_t row = 0; row < map.box[1]; ++row, at += map.strides[0], offset += row_bytes) {
      const int bytes = inside && start[1] + row < map.extents[1] ? inside_bytes : 0;
#pragma unroll 8
      for (int x = 0; x < row_bytes; x += 16) visit(offset + x, at + x, max(0, min(bytes - x, 16)));
    }
  }
  return offset;
}

// `ranks` is the multicast's mask, or 0. In a pair, the bytes count at either CTA's barrier.
INSTRUCTION __noinline__ void tma_load(uint32_t ctas, uint32_t to, const TensorMap* source,
                                       uint32_t barrier, uint32_t ranks, int c0, int c1, int c2,
                                       int c3, int c4) {
  ranks = ranks ? ranks : 1 << rank_of(to);
  REQUIRE(to % 128 == 0 && ranks >> own_rank() & 1);
  fence();
  const TensorMap map = *source;
  const uint32_t own = in_cta(own_rank(), to);
  const int bytes =
      for_each_piece(map, {c0, c1, c2, c3, c4}, [&](int offset, const uint8_t* from, int valid) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                         swizzled(own + offset, map.swizzle_bytes)),
                     "l"(from), "r"(valid));
      });
  asm volatile("cp.async.wait_all;" ::: "memory");
  for (int rank = 0; rank < kMaxClusterSize; ++rank) {
    if (!(ranks >> rank & 1) || rank == own_rank()) continue;
    for (int offset = 0; offset < bytes; offset += 16) {
      const uint32_t piece = swizzled(own + offset, map.swizzle_bytes);
      store_shared(in_cta(rank, piece), load_shared(piece));
    }
  }
  for (int rank = 0; rank < kMaxClusterSize; ++rank) {
    const int counting_rank = ctas == 2 ? (rank & ~1) | (rank_of(barrier) & 1) : rank;
    if (ranks >> rank & 1) complete_bytes(in_cta(counting_rank, barrier), bytes);
  }
}

INSTRUCTION __noinline__ void tma_store(const TensorMap* target, uint32_t from, int c0, int c1,
                                        int c2, int c3, int c4) {
  fence();
  const TensorMap map = *target;
  for_each_piece(map, {c0, c1, c2, c3, c4}, [&](int offset, uint8_t* to, int valid) {
    if (valid == 0) return;
    const uint4 piece = load_shared(swizzled(from + offset, map.swizzle_bytes));
    if (valid == 16) {
      *reinterpret_cast<uint4*>(to) = piece;
    } else {
      memcpy(to, &piece, valid);
    }
  });
}

HELPER TensorMap& shared_map(uint32_t address) {
  return *static_cast<TensorMap*>(__cvta_shared_to_generic(address));
}

INSTRUCTION void replace_global_address(uint32_t map, uint8_t* base) {
  shared_map(map).base = base;
}

// Dimensions past the map's rank stay as they are: one element each.
INSTRUCTION void replace_global_dim(uint32_t map, uint32_t index, uint32_t extent) {
  if (index < shared_map(map).rank) shared_map(map).extents[index] = extent;
}

INSTRUCTION void replace_global_stride(uint32_t map, uint32_t index, uint64_t stride) {
  REQUIRE(stride % 16 == 0);
  shared_map(map).strides[index] = stride;
}

INSTRUCTION __noinline__ void publish_map(TensorMap* to, uint32_t map) {
  __syncwarp();
  if (lane_id() == 0) *to = shared_map(map);
  fence();
  __syncwarp();
}
