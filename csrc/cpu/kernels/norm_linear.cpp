#include "cpu/decode.h"
#include "cpu/kernels/exp.h"
#include "cpu/kernels/streaming.h"
#include "cpu/matmul.h"
#include "cpu/reduce.h"
#include "cpu/scratch.h"

namespace tpcomm::cpu {
namespace {

using std::int64_t;

// The most rows of x at a time, so that they stay in L2 while the weight passes.
constexpr int64_t kBlockRows = 96;

thread_local Scratch normed_rows, products;

template <class T>
void finish_row(const float* product, const T* bias, bool gated, int64_t width, T* out) {
  const auto biased = [&](int64_t at, int count) {
    const Vec value = load(product + at, count);
    return bias ? value + load(bias + at, count) : value;
  };
  for_each_vector(width, [&](int64_t at, int count) {
    Vec value = biased(at, count);
    if (gated) value = value / (1 + exp_lanes(-value)) * biased(width + at, count);
    store(out + at, value, count);
  });
}

}  // namespace

template <>
void norm_linear<kIsa>(const NormLinear& op, int threads) {
  const int64_t n = op.weight.out_features(), k = op.weight.in_features();
  const int64_t width = op.gated ? n / 2 : n;
  with_float_type(op.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t first = 0, left = (op.rows + kBlockRows - 1) / kBlockRows; left > 0; --left) {
      const int64_t rows = (op.rows - first) / left;
      const T* x = static_cast<const T*>(op.x) + first * k;
      T* normed = normed_rows.get<T>(rows * k);
      float* product = products.get<float>(rows * n);
      for (int64_t row = 0; op.scale && row < rows; ++row) {
        normalize_row<kIsa>(x + row * k, op.scale, op.eps, normed + row * k, k, op.dtype);
      }
      matmul_f32(op.scale ? normed : x, op.weight, 0, n, product, op.dtype, rows, threads);
      for (int64_t row = 0; row < rows; ++row) {
        finish_row(product + row * n, static_cast<const T*>(op.bias), op.gated, width,
                   static_cast<T*>(op.out) + (first + row) * width);
      }
      first += rows;
    }
  });
}

}  // namespace tpcomm::cpu
