// Owns an NCCL handle, and bounds everything done with it.
//
// Three kinds of thread take part. NCCL or the driver can block each for ever, so those started
// here are detached and share ownership of this object: a caller that has waited long enough
// leaves.
//   - Callers put work on streams. A call that may block on other ranks goes to a new thread.
//   - The poller asks the driver which calls have finished. It never touches the handle.
//   - The watchdog thread creates the handle, keeps the deadline, and alone aborts or destroys it.
//
// Invariants:
//   1. From the handle's creation until its abort flags are set, the watchdog thread calls nothing
//      that reaches the driver, and takes no lock that is held across such a call. A kernel's first
//      launch holds the context's lock until the GPU is idle, and only those flags end a stuck
//      kernel. While the driver gives no answer, a call counts as unfinished.
//   2. Each communicator has its own watchdog thread. Freeing a handle waits for the whole GPU, and
//      so for other stuck communicators, but cannot delay their aborts.
//   3. A call uses the handle only while it holds `inside_nccl_`, and only if `failed_` was unset
//      when it got that lock. An abort sets NCCL's flags without the lock, which makes a blocked
//      call return, and frees the handle only after it has had the lock once. If a call never
//      returns, the handle is leaked.
//   4. The handle is destroyed only once `closing_` keeps new callers out and the GPU has finished
//      all its work, replays included. A caller that is present at `release` makes that a failure.
//   5. `failed_` is set before the abort, and an abort completes the events of the calls that it
//      cuts short. So a wait reports success only if `failed_` is unset after its event completed.
//   6. A caller has a deadline before it asks the driver anything that can block, and `failed_` is
//      checked as it enters.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "nccl/device.h"

namespace tpcomm::nccl {

class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  using Create = std::function<Result(Handle*)>;
  using Launch = std::function<Result(Handle)>;
  using Condition = std::function<bool()>;

  Watchdog(const Library& library, const Device& device, double timeout, InterruptCheck interrupt);

  // Starts the watchdog thread, and returns at once.
  void start(Create create);
  void wait_until_started();

  // Counts a call, and waits until it is `ready`. Then runs `launch`, if there is one, which puts
  // work on `stream`, and gives that work a deadline. If `may_block`, it runs on a thread that can
  // be abandoned, so it must own what it captures.
  void launch(const Call& details, const Condition& ready, Stream stream, bool may_block,
              const Launch& launch);

  // Gives a deadline to all that is now on `stream`.
  void follow(Stream stream);
  // Waits until the calls in flight have finished, and all that is on `stream`.
  void synchronize(Stream stream);
  // Waits on the host, under a deadline for `details`, which is one of the calls made so far.
  void wait_on_host(const Call& details, const Condition& done);

  std::optional<Call> first_unfinished();  // asks the driver
  bool has_finished() const;               // every call and replay is known to be done
  bool has_callers() const;

  // The first failure stays, aborts the handle, and is thrown by every later call.
  void fail(std::exception_ptr failure, std::optional<Pending> cause = std::nullopt);
  void check() const;
  bool failed() const { return failed_; }

  std::uint64_t calls() const { return calls_; }
  std::optional<Pending> longest_wait() const;  // after a failure, as it was then

  // Starts to close, and says whether that cut short a call on another thread.
  bool release();
  // Waits for the GPU's work, under its deadline, then up to `grace` seconds for NCCL to free the
  // handle, and says whether it has. A graph delays that, and so does, in NCCL 2.32, each rank of
  // the host that has not closed.
  bool wait_until_released(double grace);
  // For an owner that goes away. Takes no lock, so it is safe in a forked child.
  void drop() { dropped_ = true; }

  const Library library;
  const Device device;
  const double timeout;

 private:
  class HostWait;

  // On the watchdog thread.
  void run(const Create& create);
  void watch();
  void check_for_errors();
  void destroy();
  void abort();

  void run_poller();
  void issue(const Pending& call, Stream stream, bool captured, const Launch& launch);
  bool poll_is_idle();
  void wait_for(const Condition& done);
  void enforce_deadline();
  void time_out(const Pending& call);
  Pending closing_call() const;
  std::optional<Pending> longest_wait_locked() const;
  void fail_locked(std::exception_ptr failure, std::optional<Pending> cause = std::nullopt);

  const InterruptCheck interrupt_;
  InFlight in_flight_;
  std::mutex inside_nccl_;
  Handle handle_ = nullptr;              // written once, before `started_`
  std::atomic<std::uint64_t> calls_{1};  // creating the handle is the first

  // Each of these is set once, and never cleared.
  std::atomic<bool> started_{false}, failed_{false}, closing_{false}, dropped_{false};
  std::atomic<bool> captured_{false};  // a graph may replay calls, which nothing here sees
  std::atomic<bool> drained_{false};   // no work is left to wait for: it has finished, or failed
  std::atomic<bool> released_{false};  // the handle is gone

  mutable std::mutex mutex_;  // guards the rest; never held across a call to NCCL or the driver
  std::condition_variable wake_;
  std::exception_ptr failure_;
  std::list<const Pending*> on_host_;  // one for each thread that waits, the oldest first
  std::optional<Pending> at_failure_;
  int callers_ = 0;
};

}  // namespace tpcomm::nccl
