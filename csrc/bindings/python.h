// What every binding shares. Functions take torch tensors as `const Tensor&`, never as addresses,
// so that each size can be checked against the memory that is really there.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/call.h"
#include "core/mapping.h"
#include "core/tensor.h"
#include "core/weight.h"

namespace tpcomm {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// False if `object` is no tensor. Throws for one whose memory native code cannot use.
// A negated view is read as its raw memory: Python resolves those first.
bool borrow_tensor(py::handle object, Tensor& tensor);

// False unless `object` is a contiguous, real tensor on `device` that needs no conversion.
bool borrow_plain(py::handle object, Tensor& tensor, int device = kCpu);

// Whether `object`, which was once borrowed as `tensor`, still has that memory, layout and dtype.
bool still_describes(const Tensor& tensor, py::handle object);

// Tells autograd, which cannot see a write through a pointer, that a tensor changes. Needs the GIL.
void mark_written(py::handle object);

// A contiguous, uninitialised tensor with the dtype of `like`. Needs the GIL.
py::object new_cpu_tensor(py::handle like, const std::vector<std::int64_t>& shape);

// torch's current stream on a CUDA device, as a cudaStream_t. Needs the GIL.
void* current_stream(int device);

// The InterruptCheck for waits that have released the GIL.
void check_python_signals();

// Fills a struct's `fields` from a sequence of as many items. False if they do not fit.
template <class... Fields>
bool load_fields(py::handle source, bool convert, Fields&... fields) {
  py::detail::make_caster<std::tuple<Fields...>> items;
  if (!items.load(source, convert)) return false;
  std::tie(fields...) = py::detail::cast_op<std::tuple<Fields...>>(std::move(items));
  return true;
}

void bind_tensor(py::module_ module);
void bind_calls(py::module_ module);
void bind_isa(py::module_ module);
void bind_shm(py::module_ module);
void bind_shortcuts(py::module_ module);
void bind_kernels(py::module_ module);
void bind_lean(py::module_ module);
void bind_replay(py::module_ module);
void bind_nccl(py::module_ module);
void bind_cuda(py::module_ module);

}  // namespace tpcomm

template <>
struct pybind11::detail::type_caster<tpcomm::Tensor> {
  PYBIND11_TYPE_CASTER(tpcomm::Tensor, const_name("torch.Tensor"));
  bool load(handle source, bool) { return tpcomm::borrow_tensor(source, value); }
};

// From a `tpcomm.sharding.Parts`.
template <>
struct pybind11::detail::type_caster<tpcomm::Parts> {
  PYBIND11_TYPE_CASTER(tpcomm::Parts, const_name("Parts"));
  bool load(handle source, bool convert) {
    return tpcomm::load_fields(source, convert, value.shape, value.dim, value.sizes);
  }
};

// To and from three integers, which ranks exchange as JSON.
template <>
struct pybind11::detail::type_caster<tpcomm::Ticket> {
  PYBIND11_TYPE_CASTER(tpcomm::Ticket, const_name("tuple[int, int, int]"));
  bool load(handle source, bool convert) {
    return tpcomm::load_fields(source, convert, value.pid, value.descriptor, value.inode);
  }
  static handle cast(const tpcomm::Ticket& ticket, return_value_policy, handle) {
    return pybind11::make_tuple(ticket.pid, ticket.descriptor, ticket.inode).release();
  }
};

// From a `tpcomm.kernels.Weight`, or from the tensor of a dense one.
template <>
struct pybind11::detail::type_caster<tpcomm::Weight> {
  PYBIND11_TYPE_CASTER(tpcomm::Weight, const_name("Weight | torch.Tensor"));
  bool load(handle source, bool) {
    if (!isinstance<tuple>(source)) return tpcomm::borrow_tensor(source, value.values);
    const auto fields = reinterpret_borrow<tuple>(source);
    if (fields.size() != 2 || !isinstance<str>(fields[1])) return false;
    value.format = tpcomm::parse_weight_format(std::string(str(fields[1])));
    return tpcomm::borrow_tensor(fields[0], value.values);
  }
};
