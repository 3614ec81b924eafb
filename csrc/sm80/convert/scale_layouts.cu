// A thread moves one quad of scales. A CTA covers 32 rows by 8 quads, so that its accesses fill
// whole sectors on the linear side.
#include <climits>

#include "common/format/addressing.cuh"
#include "common/host/launch.cuh"
#include "common/math.h"
#include "common/ptx/sm80.cuh"
#include "sm80/convert/convert.h"

namespace nvfp4 {
namespace {

constexpr int kCtaRows = 32;
constexpr int kCtaQuads = 8;

struct Grid {
  int64_t quads, padded_rows;

  __host__ __device__ explicit Grid(const LinearScales& linear)
      : quads(ceil_div(linear.columns, 4)), padded_rows(ceil_div(linear.rows, 128) * 128) {}
  __host__ __device__ int64_t across() const { return ceil_div(quads, kCtaQuads); }
  __host__ __device__ int64_t down() const { return padded_rows / kCtaRows; }
};

template <bool kToBlocked>
__global__ void scale_layout_kernel(const LinearScales linear, const uint8_t* blocked) {
  const Grid grid(linear);
  const unsigned across = grid.across(), down = grid.down();
  const int64_t quad = blockIdx.x % across * kCtaQuads + threadIdx.x % kCtaQuads;
  const int64_t row = int64_t(blockIdx.x / across % down) * kCtaRows + threadIdx.x / kCtaQuads;
  const int64_t batch = blockIdx.x / across / down;
  const Fp4Matrix view{nullptr,
                       0,
                       0,
                       blocked,
                       ScaleLayout::kBlocked,
                       512 * grid.quads,
                       4 * grid.quads * grid.padded_rows};
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (quad >= grid.quads) return;

  const uint8_t* word = scale_row(view, batch, row) + quad * scale_quad_stride(view);
  uint8_t* bytes = linear.data + batch * linear.batch_stride + row * linear.row_stride +
                   4 * quad * linear.column_stride;
  uint32_t scales = kToBlocked ? 0 : load_bytes<4>(word);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row >= linear.rows || 4 * quad + i >= linear.columns) continue;
    if (kToBlocked) {
      scales |= load_bytes<1>(bytes + i * linear.column_stride) << 8 * i;
    } else {
      bytes[i * linear.column_stride] = scales >> 8 * i;
    }
  }
  if (kToBlocked) *reinterpret_cast<uint32_t*>(const_cast<uint8_t*>(word)) = scales;
}

template <bool kToBlocked>
void launch(const LinearScales& linear, const uint8_t* blocked, cudaStream_t stream) {
  const Grid grid(linear);
  const int64_t ctas = grid.across() * grid.down() * linear.batches;
  require(ctas <= INT_MAX && aligned_to(4, blocked),
          "blocked scales must be aligned to 4 bytes, and under 2 TiB");
  if (ctas == 0) return;
  launch_dependent<scale_layout_kernel<kToBlocked>>({unsigned(ctas), kCtaRows * kCtaQuads}, stream,
                                                    linear, blocked);
}

}  // namespace

void to_blocked(const LinearScales& linear, uint8_t* blocked, cudaStream_t stream) {
  launch<true>(linear, blocked, stream);
}

void from_blocked(const uint8_t* blocked, const LinearScales& linear, cudaStream_t stream) {
  launch<false>(linear, blocked, stream);
}

}  // namespace nvfp4
