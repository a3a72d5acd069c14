// The decode kernels, on every instruction set, at sizes that leave tails.
#include <cmath>

#include "cpu/decode.h"
#include "cpu/kernels/quantized.h"
#include "harness.h"
#include "values.h"

namespace tpcomm::test {
namespace {

using std::int64_t;

// ThreadSanitizer cannot see how libgomp orders its threads.
#if defined(__SANITIZE_THREAD__)
constexpr int kThreads = 1;
#else
constexpr int kThreads = 2;
#endif

void norm_linear(DType dtype, int64_t rows, int64_t n, int64_t k, bool gated) {
  const Array x = Array::random(dtype, {rows, k}), scale = Array::random(dtype, {k}),
              weight = Array::random(dtype, {n, k}), bias = Array::random(dtype, {n}),
              out(dtype, {rows, gated ? n / 2 : n});
  const cpu::NormLinear op{dtype,
                           rows,
                           x.tensor().data,
                           scale.tensor().data,
                           1e-5,
                           {weight.tensor()},
                           bias.tensor().data,
                           gated,
                           out.tensor().data};
  cpu::dispatch([&](auto isa) { cpu::norm_linear<isa.value>(op, kThreads); });

  const Reals y =
      plus(linear(rms_norm(x.reals(), scale.reals(), 1e-5), weight.reals(), k), bias.reals());
  Reals products;
  for (int64_t i = 0; i < rows * n; ++i) {
    if (i % n < n / 2) products.push_back(y[i] / (1 + std::exp(-y[i])) * y[i + n / 2]);
  }
  check(out.is_near(gated ? products : y, 8), concat("norm_linear into ", out.tensor()));
}

// Random integers under scales of 2^-8. The reference takes each row from `dequantize_row`.
void quantized_linear(WeightFormat format, int64_t rows, int64_t n, int64_t k) {
  const int64_t bytes = group_bytes(format), groups = k / kGroupLength, whole = n - n % kPanelRows;
  const Array x = Array::random(DType::kFloat32, {rows, k}), out(DType::kFloat32, {rows, n});
  const Array stored = Array::random(DType::kUInt8, {n, groups * bytes});
  const Array row(DType::kFloat32, {k});
  const Weight weight{stored.tensor(), format};
  std::byte* group = stored.tensor().bytes();
  for (int64_t first = 0, width; first < n; first += width) {
    width = first < whole ? kPanelRows : 1;
    for (int64_t i = 0; i < groups; ++i, group += bytes * width) {
      std::fill_n(reinterpret_cast<std::uint16_t*>(group + (bytes - 2) * width), width, 0x1c00);
    }
  }
  Reals matrix;
  const cpu::NormLinear op{DType::kFloat32, rows,    x.tensor().data, nullptr,          0,
                           weight,          nullptr, false,           out.tensor().data};
  cpu::dispatch([&](auto isa) {
    cpu::norm_linear<isa.value>(op, kThreads);
    for (int64_t i = 0; i < n; ++i) {
      cpu::dequantize_row<isa.value>(weight, i, row.tensor().data, DType::kFloat32);
      for (double value : row.reals()) matrix.push_back(value);
    }
  });
  constexpr double kRoundingsInInt8 = 1 << 19;
  check(out.is_near(linear(x.reals(), matrix, k), kRoundingsInInt8), concat("int ", out.tensor()));
}

Reals rotated(const double* x, const double* angles, int64_t dim) {
  Reals out(dim);
  for (int64_t i = 0, half = dim / 2; i < half; ++i) {
    out[i] = x[i] * angles[i] - x[half + i] * angles[half + i];
    out[half + i] = x[half + i] * angles[i] + x[i] * angles[half + i];
  }
  return out;
}

void attend(const Reals& query, const double* keys, const double* values, int64_t length,
            double* out) {
  const int64_t dim = query.size();
  Reals weights = linear(query, Reals(keys, keys + length * dim), dim);
  double total = 0;
  for (double& weight : weights) total += weight = std::exp(weight / std::sqrt(dim));
  for (int64_t i = 0; i < length * dim; ++i) out[i % dim] += weights[i / dim] / total * values[i];
}

// Three query heads on two KV heads, for one sequence at the cache's start and one at its end.
void cached_attention(DType dtype, int64_t dim, int64_t capacity) {
  constexpr int64_t kHeads = 3, kKvHeads = 2, kGroup = 2, kSkipped = 1;
  const int64_t positions[] = {0, capacity - 1}, width = (kHeads + 2 * kKvHeads) * dim;
  Array cache = Array::random(dtype, {2, 2, kKvHeads, capacity, dim});
  const Array qkv = Array::random(dtype, {2, width}), out(dtype, {2, kHeads * dim});
  Array rotary(DType::kFloat32, {capacity, dim});
  Reals angles(capacity * dim);
  for (int64_t i = 0; i < capacity * dim; ++i) {
    angles[i] = i % dim < dim / 2 ? std::cos(i) : std::sin(i - dim / 2);
  }
  rotary.assign(angles);

  Reals cached = cache.reals(), exact(out.length());
  const Reals inputs = qkv.reals();
  for (int64_t sequence : {0, 1}) {
    const int64_t position = positions[sequence];
    auto input = [&](int64_t head) { return &inputs[sequence * width + head * dim]; };
    auto rows = [&](int64_t head) {
      return &cached[(sequence * 2 * kKvHeads + head) * capacity * dim];
    };
    for (int64_t head = 0; head < kKvHeads; ++head) {
      const Reals key = rotated(input(kHeads + head), &angles[position * dim], dim);
      std::copy_n(key.begin(), dim, rows(head) + position * dim);
      std::copy_n(input(kHeads + kKvHeads + head), dim, rows(kKvHeads + head) + position * dim);
    }
    for (int64_t head = 0; head < kHeads; ++head) {
      const int64_t kv_head = (head + kSkipped) / kGroup;
      attend(rotated(input(head), &angles[position * dim], dim), rows(kv_head),
             rows(kKvHeads + kv_head), position + 1, &exact[(sequence * kHeads + head) * dim]);
    }
  }

  const cpu::CachedAttention op{dtype,
                                2,
                                kHeads,
                                kKvHeads,
                                kGroup,
                                kSkipped,
                                dim,
                                capacity,
                                qkv.tensor().data,
                                positions,
                                static_cast<const float*>(rotary.tensor().data),
                                cache.tensor().data,
                                out.tensor().data};
  cpu::dispatch([&](auto isa) { cpu::cached_attention<isa.value>(op, kThreads); });
  check(cache.is_near(cached, 1.01), concat("the cache ", cache.tensor()));
  check(out.is_near(exact, 4), concat("attention over ", cache.tensor()));
}

}  // namespace

void kernels() {
  for (const char* isa : cpu::isa_names()) {
    cpu::select_isa(isa);
    for (WeightFormat format : {WeightFormat::kInt8, WeightFormat::kInt4}) {
      quantized_linear(format, 1, 83, 96);
      quantized_linear(format, 101, 21, 32);
    }
    for (DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      norm_linear(dtype, 1, 3, 1, false);  // a lone result may cancel, and sets no scale
      norm_linear(dtype, 5, 26, 33, true);
      norm_linear(dtype, 16, 13, 1031, false);
      cached_attention(dtype, 2, 1);
      cached_attention(dtype, 38, 17);
      cached_attention(dtype, 64, 300);
      cached_attention(dtype, cpu::kMaxHeadDim, 3);
    }
  }
}

}  // namespace tpcomm::test
