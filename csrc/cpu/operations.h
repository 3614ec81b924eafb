// The operations on the CPU. They run on torch's threads, and each result is the work of one.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "cpu/fp8_matrix.h"
#include "cpu/instruction_set.h"
#include "params.h"

namespace nvfp4::cpu {

// Fewer than 2^16 values or products are not worth waking a thread for.
inline int64_t grain_for(int64_t work_of_each) { return (1 << 16) / work_of_each + 1; }

// Calls body(index).
template <class Body>
void for_each_in_parallel(int64_t count, int64_t work_of_each, Body body) {
  torch::stable::parallel_for(0, count, grain_for(work_of_each), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

// Experts have `offsets`.
void multiply(const InstructionSet& set, const LinearParams& p, const int32_t* offsets);

// `weight` takes the place of the params' own.
void multiply(const InstructionSet& set, const LinearParams& p, const Fp8Matrix& weight);

// For one NVFP4 token in each batch.
void multiply_vector(const InstructionSet& set, const PackedParams& p);

// All are compact, and the global scales have one for each row.
void quantize(const InstructionSet& set, const DenseMatrix& x, int64_t rows, int64_t k,
              const RowValues& global_scales, bool search, uint8_t* codes, uint8_t* scales);

// Of a weight's params, it reads the row scales. `out` is compact, batch after batch.
void dequantize(const LinearParams& p, void* out, FloatType type);

// Into a compact matrix. Its columns start and end at multiples of kFp8Columns.
void dequantize(const Fp8Matrix& weight, int64_t first_row, int64_t first_column, int64_t rows,
                int64_t columns, float* out);

}  // namespace nvfp4::cpu
