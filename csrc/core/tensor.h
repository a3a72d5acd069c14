// A borrowed view of a tensor: all that native code knows about torch.
#pragma once

#include <cstdint>
#include <iosfwd>

#include "core/dtype.h"

namespace tpcomm {

inline constexpr int kMaxDims = 64;
inline constexpr int kCpu = -1;

// Valid while the call that received it runs. Strides count elements.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int device = kCpu;  // or a CUDA device's index
  int ndim = 0;
  const std::int64_t* shape = nullptr;
  const std::int64_t* strides = nullptr;

  // Negative dimensions count from the end.
  std::int64_t size(int dim) const { return shape[dim < 0 ? dim + ndim : dim]; }
  std::int64_t stride(int dim) const { return strides[dim < 0 ? dim + ndim : dim]; }
  std::int64_t numel() const;
  std::size_t nbytes() const { return numel() * size_of(dtype); }
  bool contiguous() const;
  std::byte* bytes() const { return static_cast<std::byte*>(data); }
};

// Prints as "float32[2, 3]".
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

// Throws std::invalid_argument, naming the argument, unless it is contiguous and on `device`.
void require_contiguous(const Tensor& tensor, const char* argument, int device = kCpu);

// Likewise, and it must hold `numel` elements of `dtype`.
void require_like(const Tensor& tensor, const char* argument, DType dtype, std::int64_t numel,
                  int device = kCpu);

// Whether two contiguous tensors share memory, and a check that throws std::invalid_argument if so.
bool overlap(const Tensor& a, const Tensor& b);
void require_apart(const Tensor& a, const Tensor& b);

}  // namespace tpcomm
