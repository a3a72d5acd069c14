#include "cpu/operands.h"

#include <algorithm>

#include "core/errors.h"
#include "cpu/kernels/quantized.h"
#include "cpu/matmul.h"

namespace tpcomm::cpu {
namespace {

using std::int64_t;

bool contiguous_as(const Tensor& tensor, DType dtype) {
  return tensor.device == kCpu && tensor.dtype == dtype && tensor.contiguous();
}

bool contiguous_as(const std::optional<Tensor>& tensor, DType dtype) {
  return !tensor || contiguous_as(*tensor, dtype);
}

template <class... Others>
bool contiguous_floats(const Tensor& first, const Others&... others) {
  return is_kernel_float(first.dtype) && contiguous_as(first, first.dtype) &&
         (contiguous_as(others, first.dtype) && ...);
}

const void* data_of(const std::optional<Tensor>& tensor) { return tensor ? tensor->data : nullptr; }

HeadNorm describe_head_norm(const Norm& norm, int64_t dim) {
  const auto& [scale, eps] = norm;
  require(has_shape(scale, {dim}), "a head's norm is ", scale, ", but a head has size ", dim);
  return {scale.data, eps};
}

// The stride between rows, if `x` has a contiguous row of `length` per sequence or one for all.
std::optional<int64_t> sequence_stride(const Tensor& x, int ndim, int64_t batch, int64_t length) {
  if (x.device != kCpu || x.ndim != ndim || x.size(-1) != length) return {};
  if ((length > 1 && x.stride(-1) != 1) || (x.size(0) != 1 && x.size(0) != batch)) return {};
  if (!std::all_of(x.shape + 1, x.shape + ndim - 1, [](auto size) { return size == 1; })) return {};
  return x.size(0) == 1 ? 0 : x.stride(0);
}

}  // namespace

void require_threads(int threads) {
  require(threads >= 1 && threads <= 4096, "threads must be from 1 to 4096, not ", threads);
}

std::optional<NormLinear> describe_norm_linear(const Tensor& x, const std::optional<Tensor>& scale,
                                               float eps, const Weight& weight,
                                               const std::optional<Tensor>& bias, bool gated,
                                               const Tensor& out) {
  if (!contiguous_floats(x, scale, bias, out) || !weight.serves(x.dtype)) return {};
  require(weight.values.ndim == 2, "the weight is ", weight.values, ", which is no matrix");
  const int64_t features[] = {weight.out_features(), weight.in_features()};
  Tensor matrix = weight.values;  // only its shape is read
  matrix.shape = features;
  const auto shape = linear_shape(x, scale, matrix, bias, gated, out);
  if (shape.k == 0 || (shape.rows > max_dense_rows(x.dtype) && !weight.quantized())) return {};
  return NormLinear{x.dtype, shape.rows,    x.data, data_of(scale), eps,
                    weight,  data_of(bias), gated,  out.data};
}

std::optional<CachedAttention> describe_attention(const Tensor& qkv, const Tensor& cache,
                                                  const Tensor& rotary, const Tensor& positions,
                                                  const QueryHeads& heads,
                                                  const std::optional<HeadNorms>& norms,
                                                  const Tensor& out) {
  if (!contiguous_floats(qkv, cache, out) || !contiguous_as(rotary, DType::kFloat32) ||
      !contiguous_as(positions, DType::kInt64) ||
      (norms && !contiguous_floats(qkv, norms->first.first, norms->second.first))) {
    return {};
  }
  const auto shape = attention_shape(qkv, cache, rotary, positions, heads, out);
  if (shape.dim > kMaxHeadDim) return {};
  return CachedAttention{qkv.dtype,
                         shape.batch,
                         heads.count,
                         shape.kv_heads,
                         heads.group,
                         heads.skipped,
                         shape.dim,
                         shape.capacity,
                         qkv.data,
                         static_cast<const int64_t*>(positions.data),
                         static_cast<const float*>(rotary.data),
                         cache.data,
                         out.data,
                         norms ? describe_head_norm(norms->first, shape.dim) : HeadNorm{},
                         norms ? describe_head_norm(norms->second, shape.dim) : HeadNorm{}};
}

void run_attention(CachedAttention op, int threads) {
  // A copy, so that nothing can change a position once it is checked.
  const std::vector<int64_t> positions(op.positions, op.positions + op.batch);
  for (int64_t position : positions) {
    require(position >= 0 && position < op.capacity, "position ", position,
            " is outside a cache that holds ", op.capacity);
  }
  op.positions = positions.data();
  dispatch([&](auto isa) { cached_attention<isa.value>(op, threads); });
}

std::optional<StridedHeads> strided_heads(const Tensor& x, DType dtype) {
  if (x.device != kCpu || x.dtype != dtype || !is_kernel_float(dtype) || x.ndim != 4) return {};
  if (*std::min_element(x.shape, x.shape + 4) < 1 || x.size(3) > kMaxHeadDim) return {};
  if (x.stride(3) != 1 || (x.size(2) > 1 && x.stride(2) != x.size(3))) return {};
  return StridedHeads{x.data, x.stride(0), x.stride(1)};
}

std::optional<TokenAttention> describe_token_attention(const Tensor& query, const Tensor& keys,
                                                       const Tensor& values,
                                                       const std::optional<Tensor>& visible,
                                                       float scale, const QueryHeads& heads) {
  const DType dtype = query.dtype;
  const auto q = strided_heads(query, dtype), k = strided_heads(keys, dtype),
             v = strided_heads(values, dtype);
  if (!q || !k || !v) return {};
  const int64_t batch = keys.size(0), kv_heads = keys.size(1), length = keys.size(2),
                dim = keys.size(3);
  if (!heads.fit(kv_heads) || !has_shape(query, {batch, heads.count, 1, dim}) ||
      !has_shape(values, {batch, kv_heads, length, dim})) {
    return {};
  }
  TokenAttention op{dtype, batch, heads.count, kv_heads, heads.group, heads.skipped, dim, scale,
                    *q,    *k,    *v,          nullptr,  nullptr,     nullptr,       0};
  if (!visible) return op;
  const auto stride = sequence_stride(*visible, 4, batch, length);
  if (visible->dtype != DType::kBool || !stride) return {};
  op.visible = static_cast<const std::uint8_t*>(visible->data);
  op.visible_stride = *stride;
  return op;
}

std::optional<Rotation> describe_rotation(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const auto heads = strided_heads(x, x.dtype);
  if (!heads || x.size(2) != 1 || x.size(3) % 2 != 0) return {};
  const int64_t batch = x.size(0), dim = x.size(3);
  const auto stride = sequence_stride(cos, 3, batch, dim);
  if (!stride || stride != sequence_stride(sin, 3, batch, dim)) return {};
  if (cos.dtype != x.dtype || sin.dtype != x.dtype) return {};
  return Rotation{x.dtype, batch, x.size(1), dim, *heads, cos.data, sin.data, *stride, nullptr};
}

std::optional<Embedding> describe_embedding(const Tensor& ids, const Weight& weight,
                                            int64_t first_id, int64_t vocabulary,
                                            const Tensor& out) {
  if (!contiguous_as(ids, DType::kInt64) || !contiguous_floats(out) || !weight.serves(out.dtype)) {
    return {};
  }
  require(weight.values.ndim == 2 && out.ndim >= 1 && out.size(-1) == weight.in_features() &&
              out.numel() == ids.numel() * weight.in_features(),
          "out is ", out, ", which does not fit the ids ", ids, " and the weight ", weight.values);
  require(first_id >= 0, "the first id must be 0 or more, not ", first_id);
  return Embedding{out.dtype,  ids.numel(), static_cast<const int64_t*>(ids.data), weight, first_id,
                   vocabulary, out.data};
}

void run_embedding(const Embedding& op) {
  const std::size_t row_bytes = op.weight.in_features() * size_of(op.dtype);
  auto* out = static_cast<std::byte*>(op.out);
  for (int64_t i = 0; i < op.count; ++i, out += row_bytes) {
    const int64_t id = op.ids[i];
    if (id < 0 || id >= op.vocabulary) {
      throw std::out_of_range(
          concat("token id ", id, " is outside a vocabulary of ", op.vocabulary));
    }
    const int64_t row = id - op.first_id;
    if (row < 0 || row >= op.weight.out_features()) {
      std::fill_n(out, row_bytes, std::byte{0});
    } else if (op.weight.quantized()) {
      dispatch([&](auto isa) { dequantize_row<isa.value>(op.weight, row, out, op.dtype); });
    } else {
      std::copy_n(op.weight.row(row), row_bytes, out);
    }
  }
}

}  // namespace tpcomm::cpu
