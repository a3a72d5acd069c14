// One rank's side of the peer kernels: it checks tensors, picks a kernel and a grid, and launches.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "core/tensor.h"
#include "cuda/common/runtime.h"
#include "cuda/peer/graphs.h"
#include "cuda/peer/kernels.h"
#include "cuda/peer/windows.h"

namespace tpcomm::cuda {

// For `size` ranks, of which `ranks_on_device` share this GPU within one process.
Geometry default_geometry(int device, int size, int ranks_on_device);

// What the first kernel that failed has seen.
struct Report {
  struct Rank {
    bool absent, differs;
    std::string call;  // as errors show it, as far as this rank knows; empty if absent
  };
  std::vector<Rank> ranks;  // this one too
  bool aborted;             // by the host, before the deadline
  double timeout;
};

// Launches return at once. After a failure they give NaN, so the caller asks for `report` first.
// One that returns false has launched nothing, for a reason that holds on every rank that made the
// same call.
class Peers {
 public:
  // `calls_made` lets tests reach a wrap-around.
  Peers(int device, int rank, int size, double timeout, const Geometry& geometry,
        std::uint64_t calls_made = 0);
  ~Peers();

  int device() const { return device_; }

  // For later launches.
  void set_timeout(double timeout);

  std::string export_handle();
  void connect(const std::vector<std::string>& handles);
  static void connect_in_process(const std::vector<Peers*>& ranks);

  bool all_reduce(const Tensor& src, const Tensor& dst, ReduceOp op, Queue queue);

  // A quantised weight, and then x too, must start on a pack.
  bool linear_all_reduce(const Tensor& x, const Weight& weight, const std::optional<Tensor>& bias,
                         const std::optional<Tensor>& residual, const Tensor& out, Queue queue);

  bool all_reduce_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, float eps,
                           const Tensor& normed, const Tensor& new_residual, Queue queue);

  // These two never wait for the device, and may be called at any time from any thread.
  std::optional<Report> report() const;
  void abort();  // fails the kernels that wait, now or later, and refuses new launches

  // Waits for the device, and refuses new launches. A graph that still holds one replays to NaN.
  void close();

  // After `close`: lets go of the peers' memory. False, having done nothing, while a graph holds a
  // launch.
  bool disconnect();

  // Only once `disconnect` has returned true on every rank.
  void free();

 private:
  // What `launch` must know of a call.
  struct Work {
    Call call;
    std::int64_t pieces;  // a block takes one at a time
    bool one_trip;
    WeightFormat format = WeightFormat::kDense;  // which decides the tiles
  };

  template <class Operands>
  void launch(Kernel<Operands> kernel, const Work& work, const Operands& operands, Queue queue);

  bool fits_one_trip(std::int64_t packs) const;

  const int device_, rank_, size_;
  std::atomic<double> timeout_;
  const Geometry geometry_;
  bool launches_early_;
  Status* status_;  // never freed: that would wait for the device, and any thread may be reading it
  DeviceComm comm_{};  // without what each launch adds

  // By digest. The ranks capture the same calls, so these name what another rank has replayed.
  mutable std::mutex captured_mutex_;
  std::map<std::uint64_t, Call> captured_;

  std::mutex mutex_;  // guards the rest
  std::optional<Windows> windows_;
  StreamOrder order_;
  GraphReferences graphs_;
  bool closed_ = false;
};

}  // namespace tpcomm::cuda
