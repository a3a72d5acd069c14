// A linear layer's matrix, as it is stored. `Weight` in tpcomm/kernels/operands.py is its twin.
#pragma once

#include <string_view>

#include "core/errors.h"
#include "core/tensor.h"

namespace tpcomm {

// How a row encodes its numbers.
enum class WeightFormat { kDense };

inline WeightFormat parse_weight_format(std::string_view name) {
  require(name == "dense", "there is no native code for the weight format ", name);
  return WeightFormat::kDense;
}

struct Weight {
  Tensor values;  // a row for each output feature
  WeightFormat format = WeightFormat::kDense;

  // Whether the CPU can multiply activations of `dtype` by it.
  bool serves(DType dtype) const {
    return values.device == kCpu && values.contiguous() && values.dtype == dtype;
  }

  // These need `values` to be a contiguous matrix. The first two are always inlined, so that code
  // built for one instruction set can call them; see cpu/isa.h.
  [[gnu::always_inline]] std::int64_t out_features() const { return values.shape[0]; }
  [[gnu::always_inline]] std::int64_t in_features() const { return values.shape[1]; }
  const std::byte* row(std::int64_t index) const {
    return values.bytes() + index * values.size(1) * size_of(values.dtype);
  }
};

}  // namespace tpcomm
