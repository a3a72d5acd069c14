#include "core/call.h"

#include <algorithm>
#include <ostream>

namespace tpcomm {
namespace {

constexpr const char* kNames[] = {
    "nothing",
    "barrier",
    "all_reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "send",
    "recv",
    "empty",
    "linear_all_reduce",
    "all_reduce_rms_norm",
    "all_gather_linear",
    "linear_reduce_scatter",
};

// A bijection of `digest + value` that spreads every bit.
std::uint64_t mixed(std::uint64_t digest, std::uint64_t value) {
  std::uint64_t bits = digest + value + 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

void print_list(std::ostream& out, const std::int64_t* values, int length, int shown) {
  out << '[';
  for (int i = 0; i < std::min(length, shown); ++i) out << (i ? ", " : "") << values[i];
  out << (length > shown ? ", ...]" : "]");
}

}  // namespace

void Call::mix(std::uint64_t value) { digest_ = mixed(digest_, value); }

Call& Call::on(DType dtype, const std::int64_t* shape, int ndim) {
  dtype_ = dtype;
  ndim_ = ndim;
  std::copy_n(shape, std::min(ndim, kShown), shape_);
  operand_digest_ = mixed(static_cast<int>(dtype) << 8, ndim);
  for (int dim = 0; dim < ndim; ++dim) operand_digest_ = mixed(operand_digest_, shape[dim]);
  mix(operand_digest_);
  return *this;
}

Call& Call::with(ReduceOp op) {
  mix(op_ = static_cast<int>(op));
  return *this;
}

Call& Call::with_rank(int rank) {
  mix(rank_ = rank);
  return *this;
}

Call& Call::with_parts(int dim, const Counts& sizes) {
  mix(dim_ = dim);
  parts_ = sizes.size();
  std::copy_n(sizes.begin(), std::min<int>(parts_, kShown), sizes_);
  for (std::int64_t size : sizes) mix(size);
  return *this;
}

Call& Call::numbered(std::uint64_t sequence) {
  sequence_ = sequence;
  return *this;
}

std::ostream& operator<<(std::ostream& out, const Call& call) {
  if (call.sequence_) out << '#' << call.sequence_ << ' ';
  out << kNames[static_cast<int>(call.kind_)];
  if (call.kind_ == Kind::kNone || call.ndim_ < 0) return out;  // zeroed memory is kNone
  out << '(' << name_of(call.dtype_);
  print_list(out, call.shape_, call.ndim_, Call::kShown);
  if (call.op_ >= 0) out << ", " << name_of(static_cast<ReduceOp>(call.op_));
  if (call.rank_ >= 0) {
    const bool rooted = call.kind_ == Kind::kBroadcast;
    out << (rooted ? ", root=" : call.kind_ == Kind::kSend ? ", dst=" : ", src=") << +call.rank_;
  }
  if (call.dim_ >= 0) {
    out << ", dim=" << +call.dim_ << ", sizes=";
    print_list(out, call.sizes_, call.parts_, Call::kShown);
  }
  return out << ')';
}

}  // namespace tpcomm
