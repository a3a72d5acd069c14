// All-reduces that do the work before and after them in the same pass. Operands are fp32, bf16 or
// fp16, and all of one type.
#pragma once

#include <optional>

#include "core/weight.h"
#include "cpu/shm/team.h"

namespace tpcomm::shm {

using OptionalTensor = std::optional<Tensor>;

// out = all_reduce(x @ weight^T) + bias + residual, for up to cpu::kMaxFewRows rows. The partial
// sums are written to the slot in fp32, and rounded once, at the end.
void linear_all_reduce(Team& team, const Tensor& x, const Weight& weight,
                       const OptionalTensor& bias, const OptionalTensor& residual,
                       const Tensor& out, int threads);

// out = all_reduce(partial) + bias + residual, for partial sums that the caller computed.
void all_reduce_add(Team& team, const Tensor& partial, const OptionalTensor& bias,
                    const OptionalTensor& residual, const Tensor& out);

// summed = all_reduce(x) + residual; normed = rms_norm(summed) * weight
void all_reduce_rms_norm(Team& team, const Tensor& x, const Tensor& residual, const Tensor& weight,
                         float eps, const Tensor& normed, const Tensor& summed);

}  // namespace tpcomm::shm
