// Evaluates CUTLASS launch arguments on the host, so that they can be tested without a GPU.
//
// It sees nothing but the arguments: it visits the tiles of the scheduler's grid, and reaches
// every code, scale and output through the arguments' own pointers, strides and CuTe layouts.
#pragma once

#include <vector>

#include "sm100/stock/arguments.cuh"

namespace nvfp4::sm100 {

// A row as the MMA sees it. It runs to the end of the scale layout, a multiple of 64: TMA fills
// codes past K with zeros, but the scales there come from memory.
template <class Code, class Stride, class Scale, class ScaleLayout>
std::vector<float> read_row(const Code* codes, Stride stride, const Scale* scales,
                            ScaleLayout scale_layout, int row, int k_extent, int batch) {
  std::vector<float> values(cute::size<1>(scale_layout));
  for (int k = 0; k < int(values.size()); ++k) {
    uint8_t code = 0;
    if (k < k_extent) {
      const int64_t element =
          row * cute::get<0>(stride) + k * cute::get<1>(stride) + batch * cute::get<2>(stride);
      code = reinterpret_cast<const uint8_t*>(codes)[element / 2] >> (element % 2 * 4) & 15;
    }
    values[k] = float(Code::bitcast(code)) * float(scales[scale_layout(row, k, batch)]);
  }
  return values;
}

// `in` and `out` have the fields of a batched kernel's mainloop and epilogue arguments.
template <class Types, class Inputs, class Outputs>
void walk_tile(int m, int n, int k, const Inputs& in, const Outputs& out, float alpha, float beta,
               int first_row, int first_column, int batch) {
  const auto offset = [&](auto stride, int row, int column) {
    return row * cute::get<0>(stride) + column * cute::get<1>(stride) +
           batch * cute::get<2>(stride);
  };

  std::vector<std::vector<float>> columns;
  for (int column = first_column; column < std::min(n, first_column + 128); ++column) {
    columns.push_back(read_row(in.ptr_B, in.dB, in.ptr_SFB, in.layout_SFB, column, k, batch));
  }
  for (int row = first_row; row < std::min(m, first_row + 128); ++row) {
    const auto values = read_row(in.ptr_A, in.dA, in.ptr_SFA, in.layout_SFA, row, k, batch);
    int column = first_column;
    for (const auto& other : columns) {
      double sum = 0;
      for (size_t i = 0; i < values.size(); ++i) sum += double(values[i]) * other[i];
      float result = alpha * float(sum);
      if (beta != 0) {
        result += beta * float(out.ptr_C[offset(out.dC, row, column)]);
      }
      out.ptr_D[offset(out.dD, row, column++)] = typename Types::Output(result);
    }
  }
}

template <class Types>
void walk_arguments(const typename Types::Arguments& arguments) {
  using CtaTile = typename Types::Kernel::CtaShape_MNK;
  static_assert(cute::size<0>(CtaTile{}) == 128 && cute::size<1>(CtaTile{}) == 128);
  constexpr unsigned kCluster = cute::size(typename Types::Cluster{});

  const auto [m, n, k, batches] = arguments.problem_shape;
  const auto& factors = arguments.epilogue.thread;
  const float alpha = factors.alpha_ptr ? *factors.alpha_ptr : factors.alpha;
  const auto schedule = schedule_of<Types>(arguments);
  const dim3 grid = Types::Kernel::get_grid_shape(schedule);
  const bool transposed =
      schedule.scheduler.raster_order_ == decltype(schedule.scheduler.raster_order_)::AlongN;
  for (unsigned z = 0; z < grid.z; ++z) {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x; ++x) {
        // A transposed grid swaps the clusters' coordinates, not the CTAs' within a cluster.
        const unsigned tile_m = transposed ? y * kCluster + x % kCluster : x;
        const unsigned tile_n = transposed ? x / kCluster : y;
        walk_tile<Types>(m, n, k, arguments.mainloop, arguments.epilogue, alpha, factors.beta,
                         tile_m * 128, tile_n * 128, z);
      }
    }
  }
}

// The grouped scheduler is persistent: it visits every tile of each shape in its device array.
template <class Types>
void walk_grouped_arguments(const typename Types::Arguments& arguments) {
  const auto& in = arguments.mainloop;
  const auto& out = arguments.epilogue;
  for (int i = 0; i < arguments.problem_shape.num_groups; ++i) {
    const auto [m, n, k] = arguments.problem_shape.problem_shapes[i];
    const struct {
      std::decay_t<decltype(*in.ptr_A)> ptr_A, ptr_B;
      std::decay_t<decltype(*in.dA)> dA, dB;
      std::decay_t<decltype(*in.ptr_SFA)> ptr_SFA, ptr_SFB;
      std::decay_t<decltype(*in.layout_SFA)> layout_SFA, layout_SFB;
    } inputs{in.ptr_A[i],   in.ptr_B[i],   in.dA[i],         in.dB[i],
             in.ptr_SFA[i], in.ptr_SFB[i], in.layout_SFA[i], in.layout_SFB[i]};
    const struct {
      typename Types::Output *ptr_C, *ptr_D;
      std::decay_t<decltype(*out.dD)> dC, dD;
    } outputs{nullptr, out.ptr_D[i], {}, out.dD[i]};
    const float alpha = *out.thread.alpha_ptr_array[i * cute::get<2>(out.thread.dAlpha)];
    for (int row = 0; row < m; row += 128) {
      for (int column = 0; column < n; column += 128) {
        walk_tile<Types>(m, n, k, inputs, outputs, alpha, out.thread.beta, row, column, 0);
      }
    }
  }
}

}  // namespace nvfp4::sm100
