// The two halves of matmul_f32 that are built for each instruction set.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "cpu/isa.h"

namespace tpcomm::cpu {

inline constexpr std::int64_t kPackPadding = 32;  // the most that packing adds to a row of x

struct Matmul {
  DType dtype;
  std::int64_t rows, n, k;
  const void* weight;
  float* packed;  // room for rows * (k + kPackPadding)
  float* out;
};

// Fills `packed` with x, in the form and order in which multiply_columns reads it.
template <Isa>
void pack_rows(const Matmul& problem, const void* x);

// Computes columns [first, last) of `out`.
template <Isa>
void multiply_columns(const Matmul& problem, std::int64_t first, std::int64_t last);

}  // namespace tpcomm::cpu
