// The description of a call: what the ranks must agree on, and what an error shows. Every transport
// uses it; in Python it is tpcomm.transports.calls.Call.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <vector>

#include "core/tensor.h"

namespace tpcomm {

using Counts = std::vector<std::int64_t>;

// A tensor of `shape` cut along `dim` into `sizes`, one for each rank.
struct Parts {
  Counts shape;
  int dim;
  Counts sizes;

  Counts counts() const;  // of each part's elements; throws std::invalid_argument
};

// Throws std::invalid_argument unless there is a count for each rank, and they add up to `whole`.
void require_counts(const Counts& counts, int ranks, const Tensor& whole);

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
  kReduce,
  kSplit,
};

const char* name_of(Kind kind);
Kind parse_kind(std::string_view name);  // throws std::invalid_argument

// A bijection of `digest + value` that spreads every bit.
inline std::uint64_t mixed(std::uint64_t digest, std::uint64_t value) {
  std::uint64_t bits = digest + value + 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Plain data of a fixed size, so that it can lie in shared memory. The digest covers every detail
// but the number, and is equal for a send and the receive that fits it. The other fields keep as
// much as an error shows.
class Call {
 public:
  explicit Call(Kind kind = Kind::kNone) : kind_(kind) {
    mix(static_cast<int>(is_message() ? Kind::kSend : kind));
  }

  // Given again, for tensors that share a launch, `on` counts them and shows the first.
  Call& on(DType dtype, const std::int64_t* shape, int ndim);
  Call& on(const Tensor& tensor) { return on(tensor.dtype, tensor.shape, tensor.ndim); }
  Call& on(DType dtype, const Parts& parts);
  Call& on_rows_of(const Tensor& tensor);  // of which the ranks may have different numbers
  Call& with(ReduceOp op);
  Call& with_rank(int rank);  // the root, or the peer of a message
  Call& with_tag(int tag);
  Call& numbered(std::uint64_t sequence);

  Kind kind() const { return kind_; }
  bool is_message() const { return kind_ == Kind::kSend || kind_ == Kind::kRecv; }
  std::uint64_t number() const { return sequence_; }
  std::uint64_t digest() const { return digest_; }

  // Prints as "#12 all_reduce(float32[2, 3], sum)".
  friend std::ostream& operator<<(std::ostream& out, const Call& call);

 private:
  static constexpr int kShown = 8;

  void mix(std::uint64_t value) { digest_ = mixed(digest_, value); }

  std::uint64_t digest_ = 0, sequence_ = 0;
  Kind kind_;
  DType dtype_ = DType::kFloat32;
  std::int8_t ndim_ = 0, op_ = -1, dim_ = -1, parts_ = 0;
  std::uint16_t tensors_ = 0;
  std::int32_t rank_ = -1, tag_ = 0;
  std::int64_t shape_[kShown] = {}, sizes_[kShown] = {};
};

}  // namespace tpcomm
