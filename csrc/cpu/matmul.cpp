#include "cpu/matmul.h"

#include <algorithm>
#include <cstring>

#include "cpu/kernels/matmul.h"
#include "cpu/kernels/quantized.h"
#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace tpcomm::cpu {
namespace {

using std::int64_t;

// Interleaves the `count` plain rows that end a quantised weight into a panel, padded with zeros.
void fill_panel(const std::byte* rows, int64_t count, int64_t groups, int64_t bytes,
                std::byte* panel) {
  const int64_t integer_bytes = bytes - sizeof(Float16);
  std::memset(panel, 0, groups * bytes * kPanelRows);
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t group = 0; group < groups; ++group, rows += bytes) {
      std::byte* target = panel + group * bytes * kPanelRows;
      for (int64_t at = 0; at < integer_bytes; at += 4) {
        std::memcpy(target + at * kPanelRows + row * 4, rows + at, 4);
      }
      std::memcpy(target + integer_bytes * kPanelRows + row * 2, rows + integer_bytes, 2);
    }
  }
}

void quantized_matmul(const void* x, const Weight& weight, int64_t first_row, int64_t n, float* out,
                      DType dtype, int64_t rows, int threads) {
  thread_local Scratch activations, last_panel, last_columns;
  const int64_t k = weight.in_features(), groups = k / kGroupLength;
  const int64_t panels = n / kPanelRows, rest = n % kPanelRows;
  QuantizedMatmul problem{
      weight.format,         rows, groups, activations.get<ActivationGroup>(rows * groups),
      weight.row(first_row), out,  n};
  dispatch([&](auto isa) {
    constexpr Isa kIsa = isa.value;
    parallel_for(rows, rows * k, threads, [&](auto first, auto last) {
      quantize_rows<kIsa>(problem, x, dtype, first, last);
    });
    parallel_for(panels, rows * n * k, threads,
                 [&](auto first, auto last) { multiply_panels<kIsa>(problem, first, last); });
    if (rest == 0) return;
    const int64_t bytes = group_bytes(weight.format);
    auto* panel = last_panel.get<std::byte>(groups * bytes * kPanelRows);
    fill_panel(weight.row(first_row + n - rest), rest, groups, bytes, panel);
    problem.panels = panel;
    problem.out = last_columns.get<float>(rows * kPanelRows);
    problem.out_stride = kPanelRows;
    multiply_panels<kIsa>(problem, 0, 1);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(problem.out + row * kPanelRows, rest, out + (row + 1) * n - rest);
    }
  });
}

}  // namespace

void matmul_f32(const void* x, const Weight& weight, std::int64_t first_row, std::int64_t n,
                float* out, DType dtype, std::int64_t rows, int threads) {
  const std::int64_t k = weight.in_features();
  if (rows == 0 || n == 0 || k == 0) {
    std::fill_n(out, rows * n, 0.0f);
    return;
  }
  if (weight.quantized()) {
    return quantized_matmul(x, weight, first_row, n, out, dtype, rows, threads);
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
