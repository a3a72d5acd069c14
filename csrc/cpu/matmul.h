// The matmul of decoding: a few rows against a weight that is read from memory once.
#pragma once

#include <cstdint>

#include "core/weight.h"

namespace tpcomm::cpu {

inline constexpr std::int64_t kMaxFewRows = 16;

// The most rows for which a dense weight is faster here than in torch, which first packs it.
// torch's 16-bit matmuls may use matrix instructions, and then catch up sooner.
inline constexpr std::int64_t max_dense_rows(DType dtype) {
  return dtype == DType::kFloat32 ? 64 : kMaxFewRows;
}

// out [rows, n] = x [rows, k] times the transpose of the `n` rows of `weight` from `first_row` on,
// summed in fp32. Needs is_kernel_float(dtype) and weight.serves(dtype); any size may be 0. The
// bits of an element depend on neither `threads` nor the other rows.
//
// A quantised weight rounds the rows of x to int8 by group; its `first_row` must begin a panel, and
// its `n` rows end one, or the weight.
void matmul_f32(const void* x, const Weight& weight, std::int64_t first_row, std::int64_t n,
                float* out, DType dtype, std::int64_t rows, int threads);

}  // namespace tpcomm::cpu
