// A linear layer's matrix, as it is stored. `Weight` in tpcomm/kernels/operands.py is its twin.
#pragma once

#include <string_view>

#include "core/errors.h"
#include "core/tensor.h"

namespace tpcomm {

// How the rows encode their numbers. tpcomm/kernels/quantized.py describes the last two.
enum class WeightFormat { kDense, kInt8, kInt4 };

inline constexpr std::int64_t kGroupLength = 32;  // the input features that share a scale
inline constexpr std::int64_t kPanelRows = 16;    // the rows that are interleaved

// Of one row: a group's integers and its fp16 scale. Like the members of `Weight` that are always
// inlined, code built for one instruction set can call it; see cpu/isa.h.
[[gnu::always_inline]] constexpr std::int64_t group_bytes(WeightFormat format) {
  return (format == WeightFormat::kInt4 ? kGroupLength / 2 : kGroupLength) + 2;
}

inline WeightFormat parse_weight_format(std::string_view name) {
  if (name == "int8") return WeightFormat::kInt8;
  if (name == "int4") return WeightFormat::kInt4;
  require(name == "dense", "there is no native code for the weight format ", name);
  return WeightFormat::kDense;
}

struct Weight {
  Tensor values;  // as many rows as there are output features
  WeightFormat format = WeightFormat::kDense;

  [[gnu::always_inline]] bool quantized() const { return format != WeightFormat::kDense; }

  // Whether the CPU can multiply activations of `dtype` by it.
  bool serves(DType dtype) const {
    if (values.device != kCpu || !values.contiguous()) return false;
    if (!quantized()) return values.dtype == dtype;
    return values.dtype == DType::kUInt8 && values.ndim == 2 &&
           values.size(1) % group_bytes(format) == 0;
  }

  // These need `values` to be a contiguous matrix.
  [[gnu::always_inline]] std::int64_t out_features() const { return values.shape[0]; }
  [[gnu::always_inline]] std::int64_t in_features() const {
    return quantized() ? values.shape[1] / group_bytes(format) * kGroupLength : values.shape[1];
  }
  // In a quantised weight, only a row that begins a panel has an address.
  const std::byte* row(std::int64_t index) const {
    return values.bytes() + index * values.size(1) * size_of(values.dtype);
  }
};

}  // namespace tpcomm
