#include "core/tensor.h"

#include <algorithm>
#include <ostream>

#include "core/errors.h"

namespace tpcomm {

std::int64_t Tensor::numel() const {
  std::uint64_t count = 1;  // unsigned: huge sizes beside a zero one may wrap on the way
  for (int dim = 0; dim < ndim; ++dim) count *= shape[dim];
  return count;
}

bool Tensor::contiguous() const {
  std::uint64_t expected = 1;
  for (int dim = ndim - 1; dim >= 0; --dim) {
    if (shape[dim] != 1 && static_cast<std::uint64_t>(strides[dim]) != expected) {
      return numel() == 0;
    }
    expected *= shape[dim];
  }
  return true;
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  out << name_of(tensor.dtype) << '[';
  for (int dim = 0; dim < tensor.ndim; ++dim) out << (dim ? ", " : "") << tensor.shape[dim];
  return out << ']';
}

void require_contiguous(const Tensor& tensor, const char* argument, int device) {
  if (tensor.device != device) {
    refuse(argument, " must be on ", device == kCpu ? "the CPU" : concat("cuda:", device));
  }
  require(tensor.contiguous(), argument, " must be contiguous");
}

void require_like(const Tensor& tensor, const char* argument, DType dtype, std::int64_t numel,
                  int device) {
  require_contiguous(tensor, argument, device);
  require(tensor.dtype == dtype && tensor.numel() == numel, argument, " must have ", numel, " ",
          name_of(dtype), " elements, but is ", tensor);
}

bool overlap(const Tensor& a, const Tensor& b) {
  const auto first = reinterpret_cast<std::uintptr_t>(a.data);
  const auto second = reinterpret_cast<std::uintptr_t>(b.data);
  return std::max(first, second) < std::min(first + a.nbytes(), second + b.nbytes());
}

void require_apart(const Tensor& a, const Tensor& b) {
  require(!overlap(a, b), "the input and the output must not overlap");
}

}  // namespace tpcomm
