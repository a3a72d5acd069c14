// Reads torch tensors through DLPack's C exchange table, a versioned ABI that needs no libtorch.
#include <algorithm>

#include "bindings/python.h"
#include "core/errors.h"

namespace tpcomm {
namespace {

// The layouts of DLPack 1.x's DLTensor and DLPackExchangeAPI.
struct DlTensor {
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct DlExchange {
  std::uint32_t major, minor;
  const DlExchange* previous;
  void* owning_conversions[3];
  int (*borrow)(void* object, DlTensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

constexpr std::int32_t kDlCpu = 1, kDlCuda = 2, kDlPinned = 3;

// Byte offsets that lead from a Python tensor to its storage's address and size.
struct StorageOffsets {
  std::size_t tensor, storage, data, nbytes;
};

struct Torch {
  PyTypeObject* tensor_type;
  const DlExchange* exchange;
  PyObject *requires_grad, *dtype;  // attribute names
  PyObject *is_neg, *increment_version, *empty_strided;
  std::optional<StorageOffsets> offsets;
};

Torch find_torch() {
  py::object type = py::module_::import("torch").attr("Tensor");
  const DlExchange* exchange =
      type.attr("__dlpack_c_exchange_api__").cast<py::capsule>().get_pointer<DlExchange>();
  while (exchange && exchange->major != 1) exchange = exchange->previous;
  if (!exchange) throw py::import_error("this torch no longer offers DLPack 1: upgrade tpcomm");
  py::object is_neg = type.attr("is_neg");
  py::object names = py::module_::import("tpcomm.torch_private");
  py::object increment = names.attr("mark_written");
  py::object empty = names.attr("empty_on_cpu");
  const auto found = names.attr("storage_offsets").cast<std::vector<std::size_t>>();
  std::optional<StorageOffsets> offsets;
  if (found.size() == 4) offsets = {found[0], found[1], found[2], found[3]};
  return {reinterpret_cast<PyTypeObject*>(type.release().ptr()),
          exchange,
          PyUnicode_InternFromString("requires_grad"),
          PyUnicode_InternFromString("dtype"),
          is_neg.release().ptr(),
          increment.release().ptr(),
          empty.release().ptr(),
          offsets};
}

const Torch& torch() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Torch> found;
  return found.call_once_and_store_result(find_torch).get_stored();
}

std::optional<DType> dtype_of(const DlTensor& tensor) {
  enum { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6, kE4M3 = 10, kE5M2 = 12 };
  constexpr struct {
    int code, bits;
    DType dtype;
  } kKnown[] = {
      {kFloat, 32, DType::kFloat32},  {kBFloat, 16, DType::kBFloat16},
      {kFloat, 16, DType::kFloat16},  {kFloat, 64, DType::kFloat64},
      {kInt, 64, DType::kInt64},      {kInt, 32, DType::kInt32},
      {kInt, 16, DType::kInt16},      {kInt, 8, DType::kInt8},
      {kUInt, 64, DType::kUInt64},    {kUInt, 32, DType::kUInt32},
      {kUInt, 16, DType::kUInt16},    {kUInt, 8, DType::kUInt8},
      {kBool, 8, DType::kBool},       {kE4M3, 8, DType::kFloat8E4M3},
      {kE5M2, 8, DType::kFloat8E5M2},
  };
  for (const auto& known : kKnown) {
    if (known.code == tensor.code && known.bits == tensor.bits && tensor.lanes == 1) {
      return known.dtype;
    }
  }
  return std::nullopt;
}

bool is_false(PyObject* answer) {
  if (!answer) throw py::error_already_set();
  Py_DECREF(answer);
  return answer == Py_False;
}

std::uintptr_t word_at(std::uintptr_t object, std::size_t offset) {
  return *reinterpret_cast<const std::uintptr_t*>(object + offset);
}

// The address and the size of a tensor's storage. Asking torch would slow a small call by a tenth.
std::pair<std::uintptr_t, std::size_t> storage_of(py::handle object) {
  if (const auto& at = torch().offsets) {
    const auto tensor = word_at(reinterpret_cast<std::uintptr_t>(object.ptr()), at->tensor);
    if (const auto storage = word_at(tensor, at->storage)) {
      return {word_at(storage, at->data), word_at(storage, at->nbytes)};
    }
  }
  const py::object storage = object.attr("untyped_storage")();
  return {storage.attr("data_ptr")().cast<std::uintptr_t>(),
          storage.attr("nbytes")().cast<std::size_t>()};
}

// DLPack gives an address even for a view whose storage was shrunk, or freed as FSDP frees its own.
bool has_memory(py::handle object, const DlTensor& view) {
  std::uint64_t last = 0;  // the furthest element
  for (int dim = 0; dim < view.ndim; ++dim) {
    if (view.shape[dim] == 0) return true;
    last += std::uint64_t(view.shape[dim] - 1) * view.strides[dim];
  }
  const auto [start, nbytes] = storage_of(object);
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(view.data) + view.byte_offset - start;
  const std::size_t room = start && offset <= nbytes ? nbytes - offset : 0;
  return last < room && (last + 1) * (view.bits / 8) <= room;
}

void require_memory(py::handle object, const DlTensor& view) {
  require(has_memory(object, view),
          "this tensor has no memory behind it: its storage was freed or shrunk");
}

}  // namespace

bool borrow_plain(py::handle object, Tensor& tensor, int device) {
  const Torch& api = torch();
  if (Py_TYPE(object.ptr()) != api.tensor_type) return false;
  DlTensor view;
  if (!is_false(PyObject_CallOneArg(api.is_neg, object.ptr()))) return false;
  if (api.exchange->borrow(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  const auto dtype = dtype_of(view);
  const bool there = device == kCpu ? view.device_type == kDlCpu
                                    : view.device_type == kDlCuda && view.device_id == device;
  if (!there || !view.data || view.ndim > kMaxDims || !dtype) return false;
  void* data = static_cast<std::byte*>(view.data) + view.byte_offset;
  tensor = {data, *dtype, device, view.ndim, view.shape, view.strides};
  return is_reducible(*dtype) && tensor.contiguous() && has_memory(object, view);
}

void mark_written(py::handle object) {
  const auto tensors = py::reinterpret_steal<py::object>(PyTuple_Pack(1, object.ptr()));
  const auto marked =
      tensors ? PyObject_CallOneArg(torch().increment_version, tensors.ptr()) : nullptr;
  if (!py::reinterpret_steal<py::object>(marked)) throw py::error_already_set();
}

py::object new_cpu_tensor(py::handle like, const std::vector<std::int64_t>& shape) {
  py::tuple sizes(shape.size()), strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0; stride *= std::max<std::int64_t>(shape[dim], 1)) {
    sizes[dim] = shape[dim];
    strides[dim] = stride;
  }
  return py::handle(torch().empty_strided)(sizes, strides, like.attr(py::handle(torch().dtype)));
}

bool borrow_tensor(py::handle object, Tensor& tensor) {
  const Torch& api = torch();
  if (!PyObject_TypeCheck(object.ptr(), api.tensor_type)) return false;
  // An item of a sequence may be a temporary, as a tensor's rows are, and it owns the shape.
  py::detail::loader_life_support::add_patient(object);
  DlTensor view;
  if (api.exchange->borrow(object.ptr(), &view) != 0) {
    py::raise_from(PyExc_ValueError,
                   "tpcomm takes tensors with memory of their own, not sparse, nested, "
                   "batched or meta ones");
    throw py::error_already_set();
  }
  const bool cuda = view.device_type == kDlCuda;
  require(cuda || view.device_type == kDlCpu || view.device_type == kDlPinned,
          "tpcomm takes CPU and CUDA tensors only");
  require(view.ndim <= kMaxDims, "a tensor may have ", kMaxDims, " dimensions, not ", view.ndim);
  const auto dtype = dtype_of(view);
  require(dtype.has_value(), "tpcomm does not support this tensor's dtype");
  tensor = {view.data, *dtype, cuda ? view.device_id : kCpu, view.ndim, view.shape, view.strides};
  tensor.data = tensor.bytes() + view.byte_offset;
  require_memory(object, view);
  return true;
}

bool still_describes(const Tensor& tensor, py::handle object) {
  DlTensor view;
  if (torch().exchange->borrow(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  return static_cast<std::byte*>(view.data) + view.byte_offset == tensor.data &&
         dtype_of(view) == tensor.dtype &&
         std::equal(view.shape, view.shape + view.ndim, tensor.shape, tensor.shape + tensor.ndim) &&
         std::equal(view.strides, view.strides + view.ndim, tensor.strides);
}

void bind_tensor(py::module_ module) {
  module.def("require_memory", [](py::handle object) {
    require(PyObject_TypeCheck(object.ptr(), torch().tensor_type), "expected a tensor");
    DlTensor view;
    if (torch().exchange->borrow(object.ptr(), &view) == 0) return require_memory(object, view);
    PyErr_Clear();  // a sparse or a meta tensor, say, has no storage to check
  });
  module.def("is_contiguous_on", [](py::handle object, std::optional<int> gpu) {
    Tensor tensor;
    return borrow_plain(object, tensor, gpu.value_or(kCpu)) &&
           is_false(PyObject_GetAttr(object.ptr(), torch().requires_grad));
  });
}

void* current_stream(int device) {
  void* stream = nullptr;
  if (torch().exchange->current_stream(kDlCuda, device, &stream) != 0) {
    throw py::error_already_set();
  }
  return stream;
}

}  // namespace tpcomm
