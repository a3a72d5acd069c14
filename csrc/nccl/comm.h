// An NCCL communicator. Calls are put on the given stream and return before they have run.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/tensor.h"
#include "nccl/first_use.h"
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

  // Collective. `ranks` is this rank's new group, in order, or empty for none.
  std::unique_ptr<Comm> split(const std::vector<int>& ranks, Stream stream);

  // `counts` are the elements for each rank.
  // Bool reduces as or and and. NCCL cannot reduce 16-bit integers; any dtype can be moved.
  void all_reduce(const Tensor& src, const Tensor& dst, ReduceOp op, Stream stream);
  void reduce_scatter(const Tensor& src, const Tensor& dst, const Counts& counts, ReduceOp op,
                      Stream stream);
  void all_gather(const Tensor& src, const Tensor& dst, const Counts& counts, Stream stream);
  void broadcast(const Tensor& x, int root, Stream stream);
  void all_to_all(const Tensor& src, const Tensor& dst, const Counts& send_counts,
                  const Counts& recv_counts, Stream stream);
  void send(const Tensor& x, int peer, Stream stream);
  void recv(const Tensor& x, int peer, Stream stream);

  // Collectives of one of the first four routes, in one kernel. They must be independent: NCCL
  // reorders them. kReduce writes only on `root`.
  void coalesced(Route route, const std::vector<Operands>& calls, ReduceOp op, int root,
                 Stream stream);

  int device() const { return options_.device; }
  Watchdog& watchdog() { return *watchdog_; }

 private:
  Comm(const Library& library, const Device& device, int rank, int size, const Options& options,
       Watchdog::Create create);

  Call next(Kind kind) const;
  void require_rank(int rank, const char* argument) const;
  void require_pair(const Tensor& src, const Tensor& dst) const;
  void require_counts(const Counts& counts, const Tensor& whole) const;

  const int rank_, size_;
  const Options options_;
  const std::shared_ptr<Watchdog> watchdog_;
  FirstUse first_use_;
};

}  // namespace tpcomm::nccl
