// Quantising and dequantising. Threads take runs of blocks, and rows.
#include <algorithm>
#include <array>
#include <vector>

#include "common/format/addresses.h"
#include "common/math.h"
#include "cpu/codes.h"
#include "cpu/operations.h"
#include "cpu/values.h"

namespace nvfp4::cpu {

constexpr auto kPairs = [] {
  constexpr auto kValues = codes_times<float>(1);
  std::array<std::array<float, 2>, 256> table{};
  for (int byte = 0; byte < 256; ++byte)
    table[byte] = {kValues.values[byte % 16], kValues.values[byte / 16]};
  return table;
}();

void quantize(const InstructionSet& set, const DenseMatrix& x, int64_t rows, int64_t k,
              const RowValues& global_scales, bool search, uint8_t* codes, uint8_t* scales) {
  constexpr int kRun = 256;
  const int64_t row_blocks = k / kBlockSize, blocks = rows * row_blocks;
  for_each_in_parallel(ceil_div(blocks, kRun), kRun * kBlockSize, [&](int64_t run) {
    const int64_t first = run * kRun;
    const int count = std::min<int64_t>(kRun, blocks - first),
              padded = ceil_div(count, set.lanes) * set.lanes;
    float values[kRun * kBlockSize], factors[kRun];
    with_type(x.type, [&](auto zero) {
      std::copy_n(static_cast<const decltype(zero)*>(x.data) + first * kBlockSize,
                  count * kBlockSize, values);
    });
    std::fill(values + count * kBlockSize, values + padded * kBlockSize, 0.0f);
    for (int i = 0; i < padded; ++i)
      factors[i] = value_of(global_scales, 0, (first + std::min(i, count - 1)) / row_blocks, 1);
    uint8_t own_codes[8 * kRun], own_scales[kRun];
    set.quantize(values, factors, padded, search, own_codes, own_scales);
    std::copy_n(own_codes, 8 * count, codes + 8 * first);
    std::copy_n(own_scales, count, scales + first);
  });
}

void dequantize(const LinearParams& p, void* out, FloatType type) {
  with_type(type, [&](auto zero) {
    using Output = decltype(zero);
    for_each_in_parallel(p.batches * p.n, p.k, [&](int64_t index) {
      const int64_t batch = index / p.n, row = index % p.n;
      const uint8_t *codes = code_row(p.weight, batch, row),
                    *scales = scale_row(p.weight, batch, row);
      const float factor = value_of(p.row_scales, batch, row, 1);
      Output* to = static_cast<Output*>(out) + index * p.k;
      for (int block = 0; block < p.k / kBlockSize; ++block, codes += 8, to += kBlockSize) {
        const float scale = scale_of(scales[scale_column(p.weight, block)]);
        float values[kBlockSize];
        for (int i = 0; i < 8; ++i) std::copy_n(kPairs[codes[i]].data(), 2, values + 2 * i);
        for (int i = 0; i < kBlockSize; ++i) to[i] = Output(values[i] * scale * factor);
      }
    });
  });
}

void dequantize(const Fp8Matrix& weight, int64_t first_row, int64_t first_column, int64_t rows,
                int64_t columns, float* out) {
  float code_values[256];
  for (int code = 0; code < 256; ++code) code_values[code] = scale_of(code);
  for_each_in_parallel(rows, columns, [&](int64_t row) {
    std::vector<float> scales(weight.k / kFp8Columns);
    weight.spread_scales(first_row + row, scales.data());
    const uint8_t* codes = weight.codes + (first_row + row) * weight.k + first_column;
    float* to = out + row * columns;
    for (int64_t column = 0; column < columns; column += kFp8Columns) {
      const float scale = scales[(first_column + column) / kFp8Columns];
      for (int i = 0; i < kFp8Columns; ++i) to[column + i] = code_values[codes[column + i]] * scale;
    }
  });
}

}  // namespace nvfp4::cpu
