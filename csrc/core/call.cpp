#include "core/call.h"

#include <algorithm>
#include <iterator>
#include <ostream>

#include "core/errors.h"

namespace tpcomm {
namespace {

constexpr const char* kNames[] = {
    "nothing",    "barrier", "all_reduce", "broadcast", "all_gather",        "reduce_scatter",
    "all_to_all", "send",    "recv",       "empty",     "linear_all_reduce", "all_reduce_rms_norm",
    "reduce",     "split",
};

void print_list(std::ostream& out, const std::int64_t* values, int length, int shown) {
  out << '[';
  for (int i = 0; i < std::min(length, shown); ++i) out << (i ? ", " : "") << values[i];
  out << (length > shown ? ", ...]" : "]");
}

}  // namespace

Counts Parts::counts() const {
  require(shape.size() <= kMaxDims && dim >= 0 && dim < int(shape.size()), "dim is out of range");
  std::uint64_t across = 1;  // unsigned, as in Tensor::numel
  for (int each = 0; each < int(shape.size()); ++each) {
    if (each != dim) across *= shape[each];
  }
  Counts counts = sizes;
  for (std::int64_t& count : counts) {
    require(!__builtin_mul_overflow(count, across, &count), "a part has too many elements");
  }
  return counts;
}

void require_counts(const Counts& counts, int ranks, const Tensor& whole) {
  require(counts.size() == std::size_t(ranks), "expected ", ranks, " counts, not ", counts.size());
  std::int64_t left = whole.numel();
  for (const std::int64_t count : counts) {
    require(0 <= count && count <= left, "the counts do not fit ", whole);
    left -= count;
  }
  require(left == 0, "the counts do not fill ", whole);
}

const char* name_of(Kind kind) { return kNames[static_cast<int>(kind)]; }

Kind parse_kind(std::string_view name) {
  for (std::size_t i = 0; i < std::size(kNames); ++i) {
    if (kNames[i] == name) return static_cast<Kind>(i);
  }
  refuse("unknown call '", name, "'");
}

Call& Call::on(DType dtype, const std::int64_t* shape, int ndim) {
  if (tensors_++ == 0) {
    dtype_ = dtype;
    ndim_ = std::min(ndim, kShown + 1);
    std::copy_n(shape, std::min(ndim, kShown), shape_);
  }
  mix(std::uint64_t{static_cast<std::uint8_t>(dtype)} << 32 | ndim);
  for (int dim = 0; dim < ndim; ++dim) mix(shape[dim]);
  return *this;
}

Call& Call::on(DType dtype, const Parts& parts) {
  on(dtype, parts.shape.data(), parts.shape.size());
  mix(dim_ = parts.dim);
  parts_ = std::min<std::size_t>(parts.sizes.size(), kShown + 1);
  std::copy_n(parts.sizes.begin(), std::min<int>(parts_, kShown), sizes_);
  for (std::int64_t size : parts.sizes) mix(size);
  return *this;
}

Call& Call::on_rows_of(const Tensor& tensor) {
  require(tensor.ndim > 0, tensor, " has no rows");
  std::int64_t shape[kMaxDims] = {-1};
  std::copy(tensor.shape + 1, tensor.shape + tensor.ndim, shape + 1);
  return on(tensor.dtype, shape, tensor.ndim);
}

Call& Call::with(ReduceOp op) {
  mix(op_ = static_cast<int>(op));
  return *this;
}

Call& Call::with_rank(int rank) {
  rank_ = rank;
  if (!is_message()) mix(rank);
  return *this;
}

Call& Call::with_tag(int tag) {
  if (tag) mix(tag_ = tag);
  return *this;
}

Call& Call::numbered(std::uint64_t sequence) {
  sequence_ = sequence;
  return *this;
}

std::ostream& operator<<(std::ostream& out, const Call& call) {
  if (call.sequence_) out << '#' << call.sequence_ << ' ';
  out << name_of(call.kind_);
  if (call.tensors_ == 0) return out;
  out << '(' << name_of(call.dtype_);
  print_list(out, call.shape_, call.ndim_, Call::kShown);
  if (call.tensors_ > 1) out << " and " << call.tensors_ - 1 << " more";
  if (call.op_ >= 0) out << ", " << name_of(static_cast<ReduceOp>(call.op_));
  if (call.rank_ >= 0) {
    const char* word = !call.is_message() ? "root" : call.kind_ == Kind::kSend ? "dst" : "src";
    out << ", " << word << '=' << call.rank_;
  }
  if (call.tag_) out << ", tag=" << call.tag_;
  if (call.dim_ >= 0) out << ", dim=" << +call.dim_;
  if (call.parts_) print_list(out << ", sizes=", call.sizes_, call.parts_, Call::kShown);
  return out << ')';
}

}  // namespace tpcomm
