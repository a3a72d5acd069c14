#include "cpu/matmul.h"

#include <algorithm>

#include "cpu/kernels/matmul.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace tpcomm::cpu {

void matmul_f32(const void* x, const Weight& weight, std::int64_t first_row, std::int64_t n,
                float* out, DType dtype, std::int64_t rows, int threads) {
  const std::int64_t k = weight.in_features();
  if (rows == 0 || n == 0 || k == 0) {
    std::fill_n(out, rows * n, 0.0f);
    return;
  }
  thread_local Scratch scratch;
  float* packed = scratch.get<float>(rows * (k + kPackPadding));
  const Matmul problem{dtype, rows, n, k, weight.row(first_row), packed, out};
  dispatch([&](auto isa) {
    constexpr Isa kIsa = isa.value;
    pack_rows<kIsa>(problem, x);
    parallel_for(n, rows * n * k, threads,
                 [&](auto first, auto last) { multiply_columns<kIsa>(problem, first, last); });
  });
}

}  // namespace tpcomm::cpu
