// The parts of matmul_f32 for int8 and int4 weights that are built for each instruction set.
#pragma once

#include <cstdint>

#include "core/weight.h"
#include "cpu/isa.h"

namespace tpcomm::cpu {

// kGroupLength activations, as `values` times `scale`.
struct ActivationGroup {
  std::int8_t values[kGroupLength];
  float scale;          // NaN if an activation is not finite
  std::int32_t excess;  // minus the values' sum times the offset that the weight's integers carry
};

struct QuantizedMatmul {
  WeightFormat format;
  std::int64_t rows, groups;
  ActivationGroup* x;  // [rows, groups]
  const std::byte* panels;
  float* out;
  std::int64_t out_stride;
};

// Fills rows [first, last) of `problem.x` from those of `x`, which is [rows, groups * 32].
template <Isa>
void quantize_rows(const QuantizedMatmul& problem, const void* x, DType dtype, std::int64_t first,
                   std::int64_t last);

// Computes the kPanelRows columns of `out` for each of the panels [first, last).
template <Isa>
void multiply_panels(const QuantizedMatmul& problem, std::int64_t first, std::int64_t last);

// Writes the numbers that one row of a quantised weight stands for.
template <Isa>
void dequantize_row(const Weight& weight, std::int64_t row, void* out, DType dtype);

}  // namespace tpcomm::cpu
