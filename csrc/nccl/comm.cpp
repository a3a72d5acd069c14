#include "nccl/comm.h"

#include <algorithm>
#include <cstring>

#include "core/blame.h"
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

Kind kind_of_coalesced(Comm::Route route) {
  switch (route) {
    case Comm::Route::kAllReduce:
      return Kind::kAllReduce;
    case Comm::Route::kReduceScatter:
      return Kind::kReduceScatter;
    case Comm::Route::kReduce:
      return Kind::kReduce;
    case Comm::Route::kAllGather:
      return Kind::kAllGather;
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

void Comm::use_journal(std::shared_ptr<Journal> journal, Journal::Key queue,
                       std::string rank_name) {
  journal_ = std::move(journal);
  queue_ = queue;
  rank_name_ = std::move(rank_name);
}

// The journal's answer, or true once it has found a difference, which fails the watchdog.
template <class Question>
bool Comm::ask_journal(const Question& question) {
  try {
    return !journal_ || question();
  } catch (const MismatchError&) {
    watchdog_->fail(std::current_exception());
    return true;
  }
}

// Two threads at once could launch their calls in another order than they recorded them.
void Comm::submit(const Call& call, Stream stream, bool may_block, const Watchdog::Launch& launch,
                  std::optional<Journal::Traffic> traffic) {
  watchdog_->check();
  if (submitting_.exchange(true)) {
    const CommError error(two_threads(rank_name_, concat(call)).message);
    watchdog_->fail(std::make_exception_ptr(error));
    return watchdog_->check();
  }
  const auto leave = [](Comm* self) { self->submitting_.store(false, std::memory_order_release); };
  const std::unique_ptr<Comm, decltype(leave)> inside(this, leave);
  const auto ready = [this] { return ask_journal([&] { return journal_->may_launch(queue_); }); };
  watchdog_->launch(journal_ ? journal_->record(queue_, call, std::move(traffic)) : call, ready,
                    stream, may_block, launch);
}

void Comm::settle(bool finished_only) {
  if (!journal_) return;
  std::uint64_t last = journal_->count(queue_);  // first: a call may begin meanwhile
  std::optional<Call> first;
  const auto settled = [&] {
    return ask_journal([&] {
      first = journal_->first_unsettled(queue_);
      return !first || first->number() > last;
    });
  };
  if (settled()) return watchdog_->check();
  if (finished_only) {
    if (submitting_) --last;
    if (const auto pending = watchdog_->first_unfinished()) {
      last = std::min(last, pending->number() - 1);
    }
  }
  watchdog_->wait_on_host(Call(*first), settled);
}

void Comm::acknowledge() {
  if (!journal_) return;
  const std::uint64_t count = journal_->count(queue_);  // first: a call may begin meanwhile
  if (!submitting_ && watchdog_->has_finished()) journal_->acknowledge(queue_, count);
}

std::unique_ptr<Comm> Comm::split(const std::vector<int>& ranks, Stream stream) {
  for (const int rank : ranks) require_rank(rank, "a member");
  const int key = std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin();
  const int size = ranks.size();
  require(key < size || size == 0, "rank ", rank_, " is not in its own group");
  const int color = size ? ranks[0] : kNoColor;

  watchdog_->synchronize(stream);  // NCCL splits only an idle communicator
  const auto child = std::make_shared<Handle>();
  submit(Call(Kind::kSplit), stream, true, [=, &nccl = watchdog_->library](Handle handle) {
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

void Comm::all_reduce(const Tensor& src, const Tensor& dst, ReduceOp op, Stream stream,
                      const Described& call) {
  require_pair(src, dst);
  const std::size_t count = src.numel(), bytes = src.nbytes();
  require(dst.numel() == src.numel(), "cannot reduce ", src, " into ", dst);
  const Type type = reducible_type(src.dtype);
  const Op reduction = nccl_op(op, src.dtype, size_);
  submit(call ? *call : Call(Kind::kAllReduce).on(src).with(op), stream,
         first_use_.note(Usage(Route::kAllReduce, type, reduction), bytes),
         [=, from = src.data, to = dst.data, &nccl = watchdog_->library](Handle handle) {
           return nccl.ncclAllReduce(from, to, count, type, reduction, handle, stream);
         });
}

void Comm::reduce_scatter(const Tensor& src, const Tensor& dst, const Parts& parts, ReduceOp op,
                          Stream stream, const Described& call) {
  require_pair(src, dst);
  const Counts counts = parts.counts();
  require_counts(counts, size_, src);
  require(dst.numel() == counts[rank_], "dst is ", dst, ", not ", counts[rank_], " elements");
  const Type type = reducible_type(src.dtype);
  const Op reduction = nccl_op(op, src.dtype, size_);
  const std::size_t item = size_of(src.dtype), total = src.nbytes();
  const bool even = all_equal(counts);
  submit(
      call ? *call : Call(Kind::kReduceScatter).on(src.dtype, parts).with(op), stream,
      first_use_.note(Usage(even ? Route::kReduceScatter : Route::kReduce, type, reduction), total),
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

void Comm::all_gather(const Tensor& src, const Tensor& dst, const Parts& parts, Stream stream) {
  require_pair(src, dst);
  const Counts counts = parts.counts();
  require_counts(counts, size_, dst);
  require(src.numel() == counts[rank_], "src is ", src, ", not ", counts[rank_], " elements");
  const std::size_t item = size_of(src.dtype), total = dst.nbytes();
  const bool even = all_equal(counts);
  submit(Call(Kind::kAllGather).on(src.dtype, parts), stream,
         first_use_.note(Usage(even ? Route::kAllGather : Route::kBroadcast), total),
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
  require_contiguous(x, "x", device());
  require_rank(root, "root");
  const std::size_t bytes = x.nbytes();
  submit(Call(Kind::kBroadcast).on(x).with_rank(root), stream,
         first_use_.note(Usage(Route::kBroadcast), bytes),
         [=, data = x.data, &nccl = watchdog_->library](Handle handle) {
           return nccl.ncclBroadcast(data, data, bytes, Type::kUInt8, root, handle, stream);
         });
}

void Comm::all_to_all(const Tensor& src, const Tensor& dst, const Counts& send_counts,
                      const Counts& recv_counts, Stream stream, const Described& call) {
  require_pair(src, dst);
  require_counts(send_counts, size_, src);
  require_counts(recv_counts, size_, dst);
  require(send_counts[rank_] == recv_counts[rank_], "rank ", rank_, " sends itself ",
          send_counts[rank_], " elements, but expects ", recv_counts[rank_]);
  bool connects = false;
  for (int peer = 0; peer < size_; ++peer) {
    if (send_counts[peer]) connects |= first_use_.note(Usage(Route::kSend, peer));
    if (recv_counts[peer]) connects |= first_use_.note(Usage(Route::kRecv, peer));
  }
  const std::size_t item = size_of(src.dtype);
  submit(
      call ? *call : Call(Kind::kAllToAll).on_rows_of(src), stream, connects,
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
      },
      Journal::Traffic{send_counts, recv_counts});
}

Call Comm::message(Kind kind, const Tensor& x, int peer, int tag) const {
  require_contiguous(x, "x", device());
  require_rank(peer, "peer");
  require(peer != rank_, "rank ", rank_, " cannot be both ends of a message");
  const int shown = queue_ == Journal::kCollectives ? peer : queue_.second;
  return Call(kind).on(x).with_rank(shown).with_tag(tag);
}

void Comm::send(const Tensor& x, int peer, Stream stream, int tag) {
  const Call call = message(Kind::kSend, x, peer, tag);
  const std::size_t bytes = x.nbytes();
  submit(call, stream, bytes && first_use_.note(Usage(Route::kSend, peer)),
         [=, data = x.data, &nccl = watchdog_->library](Handle handle) {
           if (bytes == 0) return Result::kSuccess;
           return nccl.ncclSend(data, bytes, Type::kUInt8, peer, handle, stream);
         });
}

void Comm::recv(const Tensor& x, int peer, Stream stream, int tag) {
  const Call call = message(Kind::kRecv, x, peer, tag);
  const std::size_t bytes = x.nbytes();
  submit(call, stream, bytes && first_use_.note(Usage(Route::kRecv, peer)),
         [=, data = x.data, &nccl = watchdog_->library](Handle handle) {
           if (bytes == 0) return Result::kSuccess;
           return nccl.ncclRecv(data, bytes, Type::kUInt8, peer, handle, stream);
         });
}

void Comm::coalesced(Route route, const std::vector<Operands>& calls, ReduceOp op, int root,
                     Stream stream) {
  Call call(kind_of_coalesced(route));
  require_rank(root, "root");
  std::vector<Step> steps;
  Usage usage(route, calls.size());
  std::size_t total = 0;
  for (const auto& [src, dst, scale] : calls) {
    require_pair(src, dst);
    const int src_parts = route == Route::kReduceScatter ? size_ : 1;
    const int dst_parts = route == Route::kAllGather ? size_ : 1;
    require(src.numel() * dst_parts == dst.numel() * src_parts, name_of(call.kind()),
            " cannot turn ", src, " into ", dst);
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
    usage.add(step.type, step.op, scale.has_value(), magnitude(dst.nbytes()));
    total += std::max(src.nbytes(), dst.nbytes());
    steps.push_back(step);
    const std::int64_t length = std::max(src.numel(), dst.numel());  // torch lets shapes differ
    call.on(src.dtype, &length, 1);
  }
  if (route != Route::kAllGather) call.with(op);
  if (route == Route::kReduce) call.with_rank(root);
  submit(call, stream, first_use_.note(usage, total),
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

void Comm::require_rank(int rank, const char* argument) const {
  require(0 <= rank && rank < size_, argument, " is ", rank, ", but there are ", size_, " ranks");
}

void Comm::require_pair(const Tensor& src, const Tensor& dst) const {
  require_contiguous(src, "src", device());
  require_contiguous(dst, "dst", device());
  require(src.dtype == dst.dtype, "src is ", src, ", but dst is ", dst);
}

}  // namespace tpcomm::nccl
