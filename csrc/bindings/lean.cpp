// The CPU's decode kernels for a model that calls them one by one, from Python. There the host's
// time matters, so each makes its own result. For operands that it has no code for, each gives
// None or false, having done nothing, and the caller runs its usual code. They record no gradient.
#include <cstring>

#include "bindings/python.h"
#include "cpu/matmul.h"
#include "cpu/operands.h"
#include "cpu/reduce.h"

namespace tpcomm {
namespace lean {

using std::int64_t;

// A new tensor with the dtype of `like`, and its view.
struct Output {
  Output(py::handle like, const std::vector<int64_t>& shape) : object(new_cpu_tensor(like, shape)) {
    borrow_tensor(object, view);
  }

  py::object object;
  Tensor view;
};

py::object linear(py::handle input, const Weight& weight, const std::optional<Tensor>& bias,
                  int threads) {
  cpu::require_threads(threads);
  Tensor x;
  if (!borrow_plain(input, x) || x.ndim == 0 || weight.values.ndim != 2) return py::none();
  if (!weight.serves(x.dtype) || x.size(-1) != weight.in_features()) return py::none();
  if (x.numel() == 0 || x.numel() > cpu::kMaxFewRows * x.size(-1)) return py::none();
  std::vector<int64_t> shape(x.shape, x.shape + x.ndim);
  shape.back() = weight.out_features();
  const Output out(input, shape);
  const auto op = cpu::describe_norm_linear(x, {}, 0, weight, bias, false, out.view);
  if (!op) return py::none();
  {
    py::gil_scoped_release unlocked;
    cpu::dispatch([&](auto isa) { cpu::norm_linear<isa.value>(*op, threads); });
  }
  return out.object;
}

py::object rms_norm(py::handle input, const Tensor& weight, float eps) {
  constexpr int64_t kMaxElements = 1 << 17;  // one thread does it all
  Tensor x;
  if (!borrow_plain(input, x) || x.ndim == 0 || !is_kernel_float(x.dtype)) return py::none();
  const int64_t width = x.size(-1), count = x.numel();
  const bool fits = weight.device == kCpu && weight.dtype == x.dtype && weight.contiguous();
  if (!fits || !has_shape(weight, {width}) || count > kMaxElements) return py::none();
  const Output out(input, {x.shape, x.shape + x.ndim});
  cpu::dispatch([&](auto isa) {
    for (int64_t first = 0; first < count; first += width) {
      const std::size_t at = first * size_of(x.dtype);
      cpu::normalize_row<isa.value>(x.bytes() + at, weight.data, eps, out.view.bytes() + at, width,
                                    x.dtype);
    }
  });
  return out.object;
}

py::object rotate(py::handle input, const Tensor& cos, const Tensor& sin) {
  Tensor x;
  if (!borrow_tensor(input, x)) return py::none();
  auto op = cpu::describe_rotation(x, cos, sin);
  if (!op) return py::none();
  const Output out(input, {op->batch, op->heads, 1, op->dim});
  op->out = out.view.data;
  cpu::dispatch([&](auto isa) { cpu::rotate_heads<isa.value>(*op); });
  return out.object;
}

py::object attention(py::handle input, const Tensor& keys, const Tensor& values,
                     const std::optional<Tensor>& visible, float scale, int64_t group,
                     int64_t skipped, int threads) {
  cpu::require_threads(threads);
  Tensor query;
  if (!borrow_tensor(input, query) || query.ndim != 4) return py::none();
  const QueryHeads heads{query.size(1), group, skipped};
  auto op = cpu::describe_token_attention(query, keys, values, visible, scale, heads);
  if (!op) return py::none();
  const Output out(input, {op->batch, 1, op->heads, op->dim});
  const std::vector<int64_t> last(op->batch, keys.size(2) - 1);
  op->last = last.data();
  op->out = out.view.data;
  {
    py::gil_scoped_release unlocked;
    cpu::dispatch([&](auto isa) { cpu::token_attention<isa.value>(*op, threads); });
  }
  return out.object;
}

bool append(const Tensor& cache, const Tensor& x, int64_t position) {
  const auto heads = cpu::strided_heads(x, cache.dtype);
  if (!heads || cache.device != kCpu || cache.ndim != 4 || !cache.contiguous()) return false;
  const int64_t batch = cache.size(0), count = cache.size(1), capacity = cache.size(2);
  if (!has_shape(x, {batch, count, 1, cache.size(3)})) return false;
  require(position >= 0 && position < capacity, "position ", position, " is outside ", cache);
  const int64_t item = size_of(x.dtype), bytes = x.size(3) * item;
  for (int64_t row = 0; row < batch * count; ++row) {
    const int64_t at = row / count * heads->sequence_stride + row % count * heads->head_stride;
    std::memmove(cache.bytes() + (row * capacity + position) * bytes, x.bytes() + at * item, bytes);
  }
  return true;
}

}  // namespace lean

void bind_lean(py::module_ module) {
  module.def("linear", &lean::linear);
  module.def("rms_norm", &lean::rms_norm);
  module.def("rotate", &lean::rotate);
  module.def("append", &lean::append);
  module.def("attention", &lean::attention);
}

}  // namespace tpcomm
