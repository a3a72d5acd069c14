// The description of a call: what the ranks must agree on, and what an error shows.
// tpcomm/transports/calls.py has the same description, in the same words, for Python.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <vector>

#include "core/tensor.h"

namespace tpcomm {

using Counts = std::vector<std::int64_t>;

enum class Kind : std::uint8_t {
  kNone,
  kBarrier,
  kAllReduce,
  kBroadcast,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kSend,
  kRecv,
  kEmpty,
  kLinearAllReduce,
  kAllReduceRmsNorm,
  kAllGatherLinear,
  kLinearReduceScatter,
};

// Plain data of a fixed size, so that it can lie in shared memory. The digest covers every detail;
// the other fields keep as much as a message shows.
class Call {
 public:
  explicit Call(Kind kind = Kind::kNone) : kind_(kind) { mix(static_cast<int>(kind)); }

  Call& on(DType dtype, const std::int64_t* shape, int ndim);
  Call& on(const Tensor& tensor) { return on(tensor.dtype, tensor.shape, tensor.ndim); }
  Call& with(ReduceOp op);
  Call& with_rank(int rank);  // the root, or the peer of a message
  Call& with_parts(int dim, const Counts& sizes);
  Call& numbered(std::uint64_t sequence);

  std::uint64_t digest() const { return digest_; }
  std::uint64_t operand_digest() const { return operand_digest_; }

  // Prints as "#12 all_reduce(float32[2, 3], sum)".
  friend std::ostream& operator<<(std::ostream& out, const Call& call);

 private:
  static constexpr int kShown = 8;

  void mix(std::uint64_t value);

  std::uint64_t digest_ = 0, operand_digest_ = 0, sequence_ = 0;
  Kind kind_;
  DType dtype_ = DType::kFloat32;
  std::int8_t ndim_ = -1, op_ = -1, rank_ = -1, dim_ = -1, parts_ = 0, unused_ = 0;
  std::int64_t shape_[kShown] = {}, sizes_[kShown] = {};
};

}  // namespace tpcomm
