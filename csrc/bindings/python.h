// What every binding shares. Functions take torch tensors as `const Tensor&`, never as addresses,
// so that each size can be checked against the memory that is really there.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/call.h"
#include "core/tensor.h"
#include "core/weight.h"

namespace tpcomm {

namespace py = pybind11;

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
    using Fields = std::tuple<tpcomm::Counts, int, tpcomm::Counts>;
    make_caster<Fields> fields;
    if (!fields.load(source, convert)) return false;
    std::tie(value.shape, value.dim, value.sizes) = cast_op<Fields>(std::move(fields));
    return true;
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
