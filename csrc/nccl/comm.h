// An NCCL communicator. Calls are put on the given stream and return before they have run.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/tensor.h"
#include "nccl/first_use.h"
#include "nccl/journal.h"
#include "nccl/watchdog.h"

namespace tpcomm::nccl {

class Comm {
 public:
  struct Options {
    int device;  // a CUDA device's index, or kCpu
    bool synchronous;
    double timeout;
    InterruptCheck interrupt;
    std::optional<int> max_ctas = std::nullopt;  // how many SMs a kernel may hold
  };

  enum class Route { kAllReduce, kReduceScatter, kReduce, kAllGather, kBroadcast, kSend, kRecv };

  // One collective of several that share a launch. Parts are equal on all ranks.
  struct Operands {
    Tensor src, dst;
    std::optional<Tensor> scale;  // of a sum's terms: one element of src's dtype, on the CPU
  };

  // Returns at once: see Watchdog::wait_until_started.
  Comm(const Library& library, const Driver& driver, const UniqueId& id, int rank, int size,
       const Options& options);
  Comm(const Comm&) = delete;
  ~Comm() { watchdog_->drop(); }

  // From now on its calls are recorded in that queue of `journal`, and its messages show the
  // queue's peer. No other thread may be calling it.
  void use_journal(std::shared_ptr<Journal> journal, Journal::Key queue, std::string rank_name);

  // Collective. `ranks` is this rank's new group, in order, or empty for none.
  std::unique_ptr<Comm> split(const std::vector<int>& ranks, Stream stream);

  // The ranks compare `call` where one is given, and else a description of these arguments.
  // Bools reduce by logical OR or AND. NCCL cannot reduce 16-bit integers; it can move any dtype.
  using Described = std::optional<Call>;
  void all_reduce(const Tensor& src, const Tensor& dst, ReduceOp op, Stream stream,
                  const Described& call = {});
  void reduce_scatter(const Tensor& src, const Tensor& dst, const Parts& parts, ReduceOp op,
                      Stream stream, const Described& call = {});
  void all_gather(const Tensor& src, const Tensor& dst, const Parts& parts, Stream stream);
  void broadcast(const Tensor& x, int root, Stream stream);
  void all_to_all(const Tensor& src, const Tensor& dst, const Counts& send_counts,
                  const Counts& recv_counts, Stream stream, const Described& call = {});
  void send(const Tensor& x, int peer, Stream stream, int tag = 0);
  void recv(const Tensor& x, int peer, Stream stream, int tag = 0);

  // Puts in the journal a call that another transport is about to carry.
  void record(const Call& call) { submit(call, nullptr, false, nullptr); }

  // Waits until the other ranks have made this rank's calls, or those that its GPU has finished.
  void settle(bool finished_only = false);

  // Gives the other ranks a receipt, if every call has finished. It never waits.
  void acknowledge();

  // Collectives of one of the first four routes, in one kernel. They must be independent: NCCL
  // reorders them. kReduce writes only on `root`.
  void coalesced(Route route, const std::vector<Operands>& calls, ReduceOp op, int root,
                 Stream stream);

  int device() const { return options_.device; }
  Watchdog& watchdog() { return *watchdog_; }

 private:
  Comm(const Library& library, const Device& device, int rank, int size, const Options& options,
       Watchdog::Create create);

  void submit(const Call& call, Stream stream, bool may_block, const Watchdog::Launch& launch,
              std::optional<Journal::Traffic> traffic = std::nullopt);
  template <class Question>
  bool ask_journal(const Question& question);
  Call message(Kind kind, const Tensor& x, int peer, int tag) const;
  void require_rank(int rank, const char* argument) const;
  void require_pair(const Tensor& src, const Tensor& dst) const;

  const int rank_, size_;
  const Options options_;
  const std::shared_ptr<Watchdog> watchdog_;
  FirstUse first_use_;
  std::atomic<bool> submitting_{false};  // a call is between its record and the end of its launch

  std::shared_ptr<Journal> journal_;  // none: calls are not compared
  Journal::Key queue_ = Journal::kCollectives;
  std::string rank_name_ = "this rank";
};

}  // namespace tpcomm::nccl
