#include "nccl/comm.h"

#include <algorithm>
#include <cstring>

#include "core/errors.h"

namespace tpcomm::nccl {
namespace {

Type reducible_type(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return Type::kUInt8;
    case DType::kInt8:
      return Type::kInt8;
    case DType::kUInt32:
      return Type::kUInt32;
    case DType::kInt32:
      return Type::kInt32;
    case DType::kUInt64:
      return Type::kUInt64;
    case DType::kInt64:
      return Type::kInt64;
    case DType::kFloat16:
      return Type::kFloat16;
    case DType::kBFloat16:
      return Type::kBFloat16;
    case DType::kFloat32:
      return Type::kFloat32;
    case DType::kFloat64:
      return Type::kFloat64;
    default:
      refuse("NCCL cannot reduce ", name_of(dtype), " tensors");
  }
}

// On one rank, NCCL up to 2.29.3 leaves the last elements of a scaled sum unwritten, and a
// floating-point average is such a sum.
Op nccl_op(ReduceOp op, DType dtype, int ranks) {
  require_reducible(dtype, op);
  if (op == ReduceOp::kMin) return Op::kMin;
  if (op == ReduceOp::kMax) return Op::kMax;
  if (op == ReduceOp::kAvg) return ranks == 1 ? Op::kSum : Op::kAvg;
  if (op == ReduceOp::kProd) return Op::kProd;
  return dtype == DType::kBool ? Op::kMax : Op::kSum;  // a sum of bytes would leave 0 and 1
}

bool all_equal(const Counts& counts) {
  return std::equal(counts.begin() + 1, counts.end(), counts.begin());
}

// Calls `each(rank, offset, bytes)` for the parts that are not empty, until one fails.
template <class Each>
Result for_parts(const Counts& counts, std::size_t item, const Each& each) {
  std::size_t offset = 0;
  for (std::size_t rank = 0; rank < counts.size(); ++rank) {
    const std::size_t bytes = counts[rank] * item;
    const Result result = bytes ? each(static_cast<int>(rank), offset, bytes) : Result::kSuccess;
    if (result != Result::kSuccess) return result;
    offset += bytes;
  }
  return Result::kSuccess;
}

// Groups belong to the thread, so one left open would swallow its later calls.
template <class Body>
Result grouped(const Library& nccl, const Body& body) {
  const Result opened = nccl.ncclGroupStart();
  if (opened != Result::kSuccess) return opened;
  const Result result = body();
  const Result closed = nccl.ncclGroupEnd();
  return result != Result::kSuccess ? result : closed;
}

// One collective of a coalesced call. It owns all but the tensors' memory.
struct Step {
  const void* src;
  void* dst;
  std::size_t count;  // as NCCL counts: of one rank's part, where there are parts
  Type type = Type::kUInt8;
  Op op = Op::kSum;
  std::optional<std::uint64_t> scale = std::nullopt;  // its first bytes hold a value of `type`
};

Result enqueue(const Library& nccl, Comm::Route route, Step step, int root, Handle handle,
               Stream stream) {
  auto& [src, dst, count, type, op, scale] = step;
  if (route == Comm::Route::kAllGather) {
    return nccl.ncclAllGather(src, dst, count, type, handle, stream);
  }
  if (scale) {
    const Result made = nccl.ncclRedOpCreatePreMulSum(&op, &*scale, type, Residence::kHost, handle);
    if (made != Result::kSuccess) return made;
  }
  Result result;
  if (route == Comm::Route::kAllReduce) {
    result = nccl.ncclAllReduce(src, dst, count, type, op, handle, stream);
  } else if (route == Comm::Route::kReduceScatter) {
    result = nccl.ncclReduceScatter(src, dst, count, type, op, handle, stream);
  } else {
    result = nccl.ncclReduce(src, dst, count, type, op, root, handle, stream);
  }
  if (scale) nccl.ncclRedOpDestroy(op, handle);  // the call has copied it
  return result;
}

const char* name_of_coalesced(Comm::Route route) {
  switch (route) {
    case Comm::Route::kAllReduce:
      return "all_reduce";
    case Comm::Route::kReduceScatter:
      return "reduce_scatter";
    case Comm::Route::kReduce:
      return "reduce";
    case Comm::Route::kAllGather:
      return "all_gather";
    default:
      refuse("only reductions and all-gathers can be coalesced");
  }
}

Watchdog::Create joining(const Library& library, const UniqueId& id, int rank, int size,
                         std::optional<int> max_ctas) {
  require(0 <= rank && rank < size, "rank ", rank, " is not one of ", size, " ranks");
  return [=](Handle* handle) {
    Config config;
    if (max_ctas) config.max_ctas = *max_ctas;
    return library.ncclCommInitRankConfig(handle, size, id, rank, &config);
  };
}

}  // namespace

Comm::Comm(const Library& library, const Driver& driver, const UniqueId& id, int rank, int size,
           const Options& options)
    : Comm(library, Device(driver, options.device, options.synchronous), rank, size, options,
           joining(library, id, rank, size, options.max_ctas)) {}

Comm::Comm(const Library& library, const Device& device, int rank, int size, const Options& options,
           Watchdog::Create create)
    : rank_(rank),
      size_(size),
      options_(options),
      watchdog_(std::make_shared<Watchdog>(library, device, options.timeout, options.interrupt)) {
  require(options.timeout > 0, "the timeout must be positive, not ", options.timeout);
  watchdog_->start(std::move(create));
}

std::unique_ptr<Comm> Comm::split(const std::vector<int>& ranks, Stream stream) {
  for (const int rank : ranks) require_rank(rank, "a member");
  const int key = std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin();
  const int size = ranks.size();
  require(key < size || size == 0, "rank ", rank_, " is not in its own group");
  const int color = size ? ranks[0] : kNoColor;

  watchdog_->synchronize(stream);  // NCCL splits only an idle communicator
  const auto child = std::make_shared<Handle>();
  watchdog_->launch("split", {}, stream, true, [=, &nccl = watchdog_->library](Handle handle) {
    return nccl.ncclCommSplit(handle, color, key, child.get(), nullptr);
  });
  if (size == 0) return nullptr;
  const auto adopt = [child](Handle* handle) {
    *handle = *child;
    return *handle ? Result::kSuccess : Result::kInternalError;
  };
  return std::unique_ptr<Comm>(
      new Comm(watchdog_->library, watchdog_->device, key, size, options_, adopt));
}

void Comm::all_reduce(const Tensor& src, const Tensor& dst, ReduceOp op, Stream stream) {
  require_pair(src, dst);
  const std::size_t count = src.numel(), bytes = src.nbytes();
  require(dst.numel() == src.numel(), "cannot reduce ", src, " into ", dst);
  const Type type = reducible_type(src.dtype);
  const Op reduction = nccl_op(op, src.dtype, size_);
  watchdog_->launch("all_reduce", next(Kind::kAllReduce).on(src).with(op), stream,
                    first_use_.note(Signature(Route::kAllReduce, type, reduction), bytes),
                    [=, from = src.data, to = dst.data, &nccl = watchdog_->library](Handle handle) {
                      return nccl.ncclAllReduce(from, to, count, type, reduction, handle, stream);
                    });
}

void Comm::reduce_scatter(const Tensor& src, const Tensor& dst, const Counts& counts, ReduceOp op,
                          Stream stream) {
  require_pair(src, dst);
  require_counts(counts, src);
  require(dst.numel() == counts[rank_], "dst is ", dst, ", not ", counts[rank_], " elements");
  const Type type = reducible_type(src.dtype);
  const Op reduction = nccl_op(op, src.dtype, size_);
  const std::size_t item = size_of(src.dtype), total = src.nbytes();
  const bool even = all_equal(counts);
  watchdog_->launch(
      "reduce_scatter", next(Kind::kReduceScatter).on(src).with(op), stream,
      first_use_.note(Signature(even ? Route::kReduceScatter : Route::kReduce, type, reduction),
                      total),
      [=, from = src.bytes(), to = dst.data, &nccl = watchdog_->library](Handle handle) {
        if (even) {
          return nccl.ncclReduceScatter(from, to, counts[0], type, reduction, handle, stream);
        }
        return grouped(nccl, [&] {
          return for_parts(counts, item, [&](int root, std::size_t offset, std::size_t) {
            return nccl.ncclReduce(from + offset, to, counts[root], type, reduction, root, handle,
                                   stream);
          });
        });
      });
}

void Comm::all_gather(const Tensor& src, const Tensor& dst, const Counts& counts, Stream stream) {
  require_pair(src, dst);
  require_counts(counts, dst);
  require(src.numel() == counts[rank_], "src is ", src, ", not ", counts[rank_], " elements");
  const std::size_t item = size_of(src.dtype), total = dst.nbytes();
  const bool even = all_equal(counts);
  watchdog_->launch(
      "all_gather", next(Kind::kAllGather).on(dst), stream,
      first_use_.note(Signature(even ? Route::kAllGather : Route::kBroadcast), total),
      [=, me = rank_, from = src.data, to = dst.bytes(),
       &nccl = watchdog_->library](Handle handle) {
        if (even) {
          return nccl.ncclAllGather(from, to, counts[0] * item, Type::kUInt8, handle, stream);
        }
        return grouped(nccl, [&] {
          return for_parts(counts, item, [&](int root, std::size_t offset, std::size_t bytes) {
            return nccl.ncclBroadcast(root == me ? from : to + offset, to + offset, bytes,
                                      Type::kUInt8, root, handle, stream);
          });
        });
      });
}

void Comm::broadcast(const Tensor& x, int root, Stream stream) {
  require_dense(x, "x", device());
  require_rank(root, "root");
  const std::size_t bytes = x.nbytes();
  watchdog_->launch("broadcast", next(Kind::kBroadcast).on(x).with_rank(root), stream,
                    first_use_.note(Signature(Route::kBroadcast), bytes),
                    [=, data = x.data, &nccl = watchdog_->library](Handle handle) {
                      return nccl.ncclBroadcast(data, data, bytes, Type::kUInt8, root, handle,
                                                stream);
                    });
}

void Comm::all_to_all(const Tensor& src, const Tensor& dst, const Counts& send_counts,
                      const Counts& recv_counts, Stream stream) {
  require_pair(src, dst);
  require_counts(send_counts, src);
  require_counts(recv_counts, dst);
  require(send_counts[rank_] == recv_counts[rank_], "rank ", rank_, " sends itself ",
          send_counts[rank_], " elements, but expects ", recv_counts[rank_]);
  bool connects = false;
  for (int peer = 0; peer < size_; ++peer) {
    if (send_counts[peer]) connects |= first_use_.note(Signature(Route::kSend, peer));
    if (recv_counts[peer]) connects |= first_use_.note(Signature(Route::kRecv, peer));
  }
  const std::size_t item = size_of(src.dtype);
  watchdog_->launch(
      "all_to_all", next(Kind::kAllToAll).on(src), stream, connects,
      [=, from = src.bytes(), to = dst.bytes(), &nccl = watchdog_->library](Handle handle) {
        const auto send = [&](int peer, std::size_t offset, std::size_t bytes) {
          return nccl.ncclSend(from + offset, bytes, Type::kUInt8, peer, handle, stream);
        };
        const auto recv = [&](int peer, std::size_t offset, std::size_t bytes) {
          return nccl.ncclRecv(to + offset, bytes, Type::kUInt8, peer, handle, stream);
        };
        return grouped(nccl, [&] {
          const Result sent = for_parts(send_counts, item, send);
          return sent != Result::kSuccess ? sent : for_parts(recv_counts, item, recv);
        });
      });
}

void Comm::send(const Tensor& x, int peer, Stream stream) {
  require_dense(x, "x", device());
  require_rank(peer, "peer");
  require(peer != rank_, "rank ", rank_, " cannot send to itself");
  const std::size_t bytes = x.nbytes();
  watchdog_->launch("send", Call(Kind::kSend).on(x), stream,
                    bytes && first_use_.note(Signature(Route::kSend, peer)),
                    [=, data = x.data, &nccl = watchdog_->library](Handle handle) {
                      if (bytes == 0) return Result::kSuccess;
                      return nccl.ncclSend(data, bytes, Type::kUInt8, peer, handle, stream);
                    });
}

void Comm::recv(const Tensor& x, int peer, Stream stream) {
  require_dense(x, "x", device());
  require_rank(peer, "peer");
  require(peer != rank_, "rank ", rank_, " cannot receive from itself");
  const std::size_t bytes = x.nbytes();
  watchdog_->launch("recv", Call(Kind::kRecv).on(x), stream,
                    bytes && first_use_.note(Signature(Route::kRecv, peer)),
                    [=, data = x.data, &nccl = watchdog_->library](Handle handle) {
                      if (bytes == 0) return Result::kSuccess;
                      return nccl.ncclRecv(data, bytes, Type::kUInt8, peer, handle, stream);
                    });
}

void Comm::coalesced(Route route, const std::vector<Operands>& calls, ReduceOp op, int root,
                     Stream stream) {
  const char* name = name_of_coalesced(route);
  require_rank(root, "root");
  std::vector<Step> steps;
  Signature signature(route, calls.size());
  std::size_t total = 0;
  for (const auto& [src, dst, scale] : calls) {
    require_pair(src, dst);
    const int src_parts = route == Route::kReduceScatter ? size_ : 1;
    const int dst_parts = route == Route::kAllGather ? size_ : 1;
    require(src.numel() * dst_parts == dst.numel() * src_parts, name, " cannot turn ", src,
            " into ", dst);
    Step step{src.data, dst.data, src.nbytes()};
    if (route != Route::kAllGather) {
      step.count = dst.numel();
      step.type = reducible_type(src.dtype);
      step.op = nccl_op(op, src.dtype, size_);
    }
    if (scale) {
      require(route != Route::kAllGather && op == ReduceOp::kSum && size_ > 1,
              "only a sum over several ranks can be scaled");  // see nccl_op
      require_like(*scale, "scale", src.dtype, 1);
      std::memcpy(&step.scale.emplace(), scale->data, scale->nbytes());
    }
    signature.add(step.type, step.op, scale.has_value(), magnitude(dst.nbytes()));
    total += std::max(src.nbytes(), dst.nbytes());
    steps.push_back(step);
  }
  watchdog_->launch(name, {}, stream, first_use_.note(signature, total),
                    [=, &nccl = watchdog_->library](Handle handle) {
                      return grouped(nccl, [&] {
                        for (const Step& step : steps) {
                          const Result result = enqueue(nccl, route, step, root, handle, stream);
                          if (result != Result::kSuccess) return result;
                        }
                        return Result::kSuccess;
                      });
                    });
}

// Errors count collectives from 1, and so leave out init, which is the watchdog's first call.
Call Comm::next(Kind kind) const { return Call(kind).numbered(watchdog_->calls()); }

void Comm::require_rank(int rank, const char* argument) const {
  require(0 <= rank && rank < size_, argument, " is ", rank, ", but there are ", size_, " ranks");
}

void Comm::require_pair(const Tensor& src, const Tensor& dst) const {
  require_dense(src, "src", device());
  require_dense(dst, "dst", device());
  require(src.dtype == dst.dtype, "src is ", src, ", but dst is ", dst);
}

void Comm::require_counts(const Counts& counts, const Tensor& whole) const {
  require(counts.size() == static_cast<std::size_t>(size_), "expected ", size_, " counts, not ",
          counts.size());
  std::int64_t left = whole.numel();
  for (const std::int64_t count : counts) {
    require(0 <= count && count <= left, "the counts do not fit ", whole);
    left -= count;
  }
  require(left == 0, "the counts do not fill ", whole);
}

}  // namespace tpcomm::nccl
