// The decode kernels. Each returns false, having done nothing, for tensors that are valid but that
// it has no code for (strided, or of mixed dtypes); the caller then uses torch.
#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

#include "bindings/python.h"
#include "core/decode_shapes.h"
#include "core/errors.h"
#include "cpu/decode.h"
#include "cpu/matmul.h"
#include "cpu/shm/decode.h"

namespace tpcomm {
namespace {

using shm::OptionalTensor;
using std::int64_t;

bool dense_as(const Tensor& tensor, DType dtype) {
  return tensor.device == kCpu && tensor.dtype == dtype && tensor.contiguous();
}

template <class... Others>
bool dense_floats(const Tensor& first, const Others&... others) {
  return is_kernel_float(first.dtype) && dense_as(first, first.dtype) &&
         (dense_as(others, first.dtype) && ...);
}

void require_threads(int threads) {
  require(threads >= 1 && threads <= 4096, "threads must be from 1 to 4096, not ", threads);
}

const void* data_of(const OptionalTensor& tensor) { return tensor ? tensor->data : nullptr; }

bool dense_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
  return dense_floats(x, weight) && (!bias || dense_as(*bias, x.dtype));
}

std::optional<cpu::NormLinear> checked_norm_linear(const Tensor& x, const OptionalTensor& scale,
                                                   float eps, const Tensor& weight,
                                                   const OptionalTensor& bias, bool gated,
                                                   const Tensor& out) {
  if (!dense_linear(x, weight, bias) || !dense_as(out, x.dtype) ||
      (scale && !dense_as(*scale, x.dtype)))
    return {};
  require(weight.ndim == 2 && x.ndim >= 1 && x.size(-1) == weight.size(1), "x is ", x,
          ", which does not fit the weight ", weight);
  const int64_t n = weight.size(0), k = weight.size(1);
  if (scale) require(has_shape(*scale, {k}), "the norm's weight is ", *scale, ", but x is ", x);
  if (bias) require(has_shape(*bias, {n}), "the bias is ", *bias, ", but the weight is ", weight);
  require(!gated || n % 2 == 0, "a gate and up weight needs an even number of rows, not ", n);
  if (k == 0 || x.numel() / k > cpu::kMaxFewRows) return {};
  const int64_t rows = x.numel() / k;
  require(out.numel() == rows * (gated ? n / 2 : n), "out is ", out, ", which is the wrong size");
  return cpu::NormLinear{x.dtype,     rows,          n,     k,       x.data, data_of(scale), eps,
                         weight.data, data_of(bias), gated, out.data};
}

// A copy, so that nothing can change a position once it is checked.
std::optional<std::vector<int64_t>> copy_of(const Tensor& positions) {
  if (!dense_as(positions, DType::kInt64) || positions.ndim != 1) return {};
  const auto* given = static_cast<const int64_t*>(positions.data);
  return std::vector<int64_t>(given, given + positions.numel());
}

// The result points into `positions`.
std::optional<cpu::CachedAttention> checked_attention(const Tensor& qkv, const Tensor& cache,
                                                      const Tensor& rotary,
                                                      const std::vector<int64_t>& positions,
                                                      int64_t heads, int64_t group, int64_t skipped,
                                                      const Tensor& out) {
  if (!dense_floats(qkv, cache, out) || !dense_as(rotary, DType::kFloat32)) return {};
  require(cache.ndim == 5 && cache.size(1) == 2 && cache.numel() > 0 && cache.size(4) % 2 == 0,
          "the cache is ", cache, ", not [batch, 2, KV heads, capacity, even head size]");
  const int64_t batch = cache.size(0), kv_heads = cache.size(2), capacity = cache.size(3),
                dim = cache.size(4);
  constexpr int64_t kMaxHeads = 1 << 16;
  require(heads >= 1 && heads <= kMaxHeads && group <= kMaxHeads && skipped >= 0 &&
              skipped < group && (skipped + heads - 1) / group + 1 == kv_heads,
          heads, " query heads in groups of ", group, ", less the first ", skipped,
          ", do not fit the cache ", cache);
  require(has_shape(qkv, {batch, (heads + 2 * kv_heads) * dim}), "qkv is ", qkv,
          ", which does not fit ", heads, " query heads and the cache ", cache);
  require(has_shape(rotary, {capacity, 2, dim / 2}) && int64_t(positions.size()) == batch,
          "rotary (", rotary, ") or the number of positions (", positions.size(),
          ") does not fit the cache ", cache);
  require(has_shape(out, {batch, heads * dim}), "out is ", out, ", which is the wrong size");
  if (dim > cpu::kMaxHeadDim) return {};
  for (int64_t position : positions) {
    require(position >= 0 && position < capacity, "position ", position,
            " is outside a cache that holds ", capacity);
  }
  return cpu::CachedAttention{qkv.dtype,
                              batch,
                              heads,
                              kv_heads,
                              group,
                              skipped,
                              dim,
                              capacity,
                              qkv.data,
                              positions.data(),
                              static_cast<const float*>(rotary.data),
                              cache.data,
                              out.data};
}

bool norm_linear(const Tensor& x, const OptionalTensor& scale, float eps, const Tensor& weight,
                 const OptionalTensor& bias, bool gated, const Tensor& out, int threads) {
  require_threads(threads);
  const auto op = checked_norm_linear(x, scale, eps, weight, bias, gated, out);
  if (!op) return false;
  py::gil_scoped_release unlocked;
  cpu::dispatch([&](auto isa) { cpu::norm_linear<isa.value>(*op, threads); });
  return true;
}

bool cached_attention(const Tensor& qkv, const Tensor& cache, const Tensor& rotary,
                      const Tensor& positions, int64_t heads, int64_t group, int64_t skipped,
                      const Tensor& out, int threads) {
  require_threads(threads);
  const auto copied = copy_of(positions);
  if (!copied) return false;
  const auto op = checked_attention(qkv, cache, rotary, *copied, heads, group, skipped, out);
  if (!op) return false;
  py::gil_scoped_release unlocked;
  cpu::dispatch([&](auto isa) { cpu::cached_attention<isa.value>(*op, threads); });
  return true;
}

using NormAndLinear = std::tuple<Tensor, float, Tensor, OptionalTensor>;
using Linear = std::tuple<Tensor, OptionalTensor>;
using Layer = std::tuple<NormAndLinear, Linear, NormAndLinear, Linear>;

bool decode_token(shm::Team& team, const Tensor& embedding, const std::vector<int64_t>& rows,
                  const std::vector<Layer>& layers, const std::vector<Tensor>& caches,
                  const Tensor& rotary, const Tensor& positions, int64_t heads, int64_t group,
                  int64_t skipped, const Tensor& hidden, const Tensor& qkv, const Tensor& attended,
                  const Tensor& gated, int threads) {
  require_threads(threads);
  const auto copied = copy_of(positions);
  if (!copied || !dense_floats(hidden, embedding)) return false;
  require(embedding.ndim == 2 && !rows.empty() &&
              has_shape(hidden, {int64_t(rows.size()), embedding.size(1)}),
          "hidden is ", hidden, ", which does not fit ", rows.size(), " rows of ", embedding);
  require(caches.size() == layers.size(), layers.size(), " layers need as many caches, not ",
          caches.size());
  const auto from_hidden = [&](const NormAndLinear& operands, bool is_gated, const Tensor& out) {
    const auto& [scale, eps, weight, bias] = operands;
    return checked_norm_linear(hidden, scale, eps, weight, bias, is_gated, out);
  };
  const auto to_hidden = [&](const Tensor& x, const Linear& linear) {
    const auto& [weight, bias] = linear;
    return dense_linear(x, weight, bias) ? std::optional(shm::Projection{x, weight, bias})
                                         : std::nullopt;
  };

  std::vector<shm::DecodeLayer> steps;
  steps.reserve(layers.size());
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const auto to_qkv = from_hidden(std::get<0>(layers[i]), false, qkv);
    const auto attention =
        checked_attention(qkv, caches[i], rotary, *copied, heads, group, skipped, attended);
    const auto output = to_hidden(attended, std::get<1>(layers[i]));
    const auto to_gated = from_hidden(std::get<2>(layers[i]), true, gated);
    const auto down = to_hidden(gated, std::get<3>(layers[i]));
    if (!to_qkv || !attention || !output || !to_gated || !down) return false;
    steps.push_back({*to_qkv, *attention, *output, *to_gated, *down});
  }
  py::gil_scoped_release unlocked;
  shm::decode_token(team, embedding, rows, steps, hidden, threads);
  return true;
}

}  // namespace

void bind_kernels(py::module_ module) {
  module.attr("MAX_ROWS") = cpu::kMaxFewRows;
  module.def("norm_linear", &norm_linear);
  module.def("cached_attention", &cached_attention);
  module.def("decode_token", &decode_token);
}

}  // namespace tpcomm
