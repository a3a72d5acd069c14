// Seeded inputs, and what the core should make of them, in scalar code that shares nothing with it.
#pragma once

#include <cstdint>
#include <vector>

#include "core/tensor.h"

namespace tpcomm::test {

using Shape = std::vector<std::int64_t>;
using Reals = std::vector<double>;

// A tensor in a heap block of exactly its size, so that AddressSanitizer sees any overrun.
class Array {
 public:
  Array(DType dtype, Shape shape);
  static Array random(DType dtype, Shape shape);  // each call gives other values

  Tensor tensor(void* elsewhere = nullptr) const;
  DType dtype() const { return dtype_; }
  std::int64_t length() const { return bytes_.size() / size_of(dtype_); }

  Array part(std::int64_t first, std::int64_t length) const;
  void append(const Array& other);  // makes it one-dimensional
  Reals reals() const;
  void assign(const Reals& values);

  bool equals(const Tensor& tensor) const;  // bit for bit

  // Within `roundings` roundings, to this dtype, of the largest exact value.
  bool is_near(const Reals& exact, double roundings) const;

 private:
  DType dtype_;
  Shape shape_, strides_;
  std::vector<std::byte> bytes_;
};

// In rank order, with 16-bit floats in fp32 and one rounding.
Array reduced(const std::vector<Array>& inputs, ReduceOp op);

// `a` plus `b`, which repeats if it is shorter.
Reals plus(Reals a, const Reals& b);
Reals linear(const Reals& x, const Reals& weight, std::size_t k);
Reals rms_norm(Reals x, const Reals& weight, double eps);

}  // namespace tpcomm::test
