// Signalling and waiting. What happens when they go wrong is in failure.cpp.
#include "cpu/shm/team.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <thread>

#include "core/errors.h"
#include "cpu/shm/yielding.h"

namespace tpcomm::shm {
namespace {

// Spinning covers a peer that is on its way (some microseconds). Yielding covers uneven work, and
// lets a peer on the same core run. Beyond that, the 50 us it takes to wake up no longer matter.
constexpr int kSpins = 400;
constexpr double kYieldSeconds = 2e-3;
constexpr double kUnyieldingSeconds = 1e-4;  // of spinning instead, while yields are slow

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

int checked_size(const TeamOptions& options) {
  const std::size_t size = options.names.size();
  require(size >= 1 && size <= kMaxRanks, "shared memory serves 1 to ", kMaxRanks,
          " ranks on a host, not ", size);
  require(options.rank >= 0 && static_cast<std::size_t>(options.rank) < size, "rank ", options.rank,
          " is not one of ", size);
  require(options.timeout > 0, "the timeout must be positive");
  return size;
}

}  // namespace

Team::Team(TeamOptions options, const std::optional<Ticket>& ticket)
    : options_(std::move(options)), size_(checked_size(options_)), layout_(size_) {
  if (ticket) {
    segment_ = std::make_shared<Mapping>(layout_.bytes(), *ticket);
  } else {
    segment_ = std::make_shared<Mapping>(layout_.bytes());
    for (int src = 0; src < size_; ++src) {
      new (&state(src)) RankState{};
      for (int dst = 0; dst < size_; ++dst) new (at(layout_.mailbox(src, dst))) Mailbox{};
    }
  }
  segment_->claim(rank());
  std::int64_t nobody = 0;
  require(state(rank()).pid.compare_exchange_strong(nobody, getpid()), "rank ", rank(),
          " has joined already");
}

void Team::step(const Place& place) {
  const int parity = ++step_ & 1;
  RankState& own = state(rank());
  std::uint64_t words[sizeof(Call) / 8];
  std::memcpy(words, &call(), sizeof words);
  for (std::size_t i = 0; i < std::size(words); ++i) {
    own.call[parity][i].store(words[i], std::memory_order_relaxed);
  }
  own.digest[parity] = call().digest();
  own.place[parity] = place;
  publish(own.step, step_);

  for (int peer = 0; peer < size_; ++peer) {
    if (spin(state(peer).step, step_)) continue;
    complete(
        {call(), 0, size_, [&](int rank) { return !reached(state(rank).step.load(), step_); }});
    break;
  }
  if (compared_) return;
  for (int peer = 0; peer < size_; ++peer) {
    if (state(peer).digest[parity] != call().digest()) report_mismatch();
  }
  compared_ = true;
}

void Team::release_step() {
  step();
  for (int peer = 0; peer < size_; ++peer) {
    if (state(peer).status.load() == Status::kFailed) report_failed(call(), peer);
  }
}

void Team::publish(std::atomic<std::uint64_t>& counter, std::uint64_t value) {
  counter.store(value);
  ring();
}

void Team::await(const Call& call, int peer, const std::atomic<std::uint64_t>& counter,
                 std::uint64_t goal) {
  if (spin(counter, goal)) return;
  complete({call, peer, peer + 1, [&](int) { return !reached(counter.load(), goal); }});
}

bool Team::spin(const std::atomic<std::uint64_t>& counter, std::uint64_t goal) const {
  for (int spins = options_.crowded ? 0 : kSpins;; --spins) {
    if (reached(counter.load(std::memory_order_acquire), goal)) return true;
    if (spins == 0) return false;
    relax();
  }
}

void Team::complete(const Wait& wait) {
  thread_local Yielding yielding;
  const Deadline deadline(options_.timeout);
  for (int peer = wait.first; peer < wait.last;) {
    if (!wait.pending(peer)) {
      ++peer;
      continue;
    }
    const double waited = deadline.elapsed();
    if (waited < kYieldSeconds && yielding.yield()) continue;
    if (waited < kUnyieldingSeconds && !options_.crowded) {
      relax();
    } else {
      require_open();
      require_alive(wait);
      if (deadline.passed()) require_arrived(wait);
      sleep_on(peer, wait);
      if (options_.interrupt && wait.pending(peer)) options_.interrupt();
    }
  }
}

bool Team::poll(int peer, const std::atomic<std::uint64_t>& counter, std::uint64_t goal,
                double seconds) {
  if (spin(counter, goal)) return true;
  const Deadline deadline(seconds);
  const Call none;
  const Wait wait{none, peer, peer + 1, [&](int) { return !reached(counter.load(), goal); }};
  while (wait.pending(peer) && state(rank()).status.load() == Status::kOpen) {
    const bool died = has_died(peer);  // first: a rank that closed and then exited has not died
    const Status status = state(peer).status.load();
    if (status == Status::kFailed || (status == Status::kOpen && died)) break;
    const std::chrono::duration<double> left(seconds - deadline.elapsed());
    if (left.count() <= 0) return !wait.pending(peer);
    const auto nap = left < kPollInterval ? std::chrono::ceil<std::chrono::nanoseconds>(left)
                                          : std::chrono::nanoseconds(kPollInterval);
    if (status == Status::kOpen) {
      sleep_on(peer, wait, nap);
    } else {
      std::this_thread::sleep_for(nap);
    }
    if (options_.interrupt && wait.pending(peer)) options_.interrupt();
  }
  return true;
}

void Team::sleep_on(int peer, const Wait& wait, std::chrono::nanoseconds longest) {
  RankState& awaited = state(peer);
  const std::uint32_t bell = awaited.bell.load();
  awaited.sleepers.fetch_add(1);
  if (wait.pending(peer) && awaited.status.load() == Status::kOpen) {
    const timespec limit{0, longest.count()};
    syscall(SYS_futex, &awaited.bell, FUTEX_WAIT, bell, &limit, nullptr, 0);
  }
  awaited.sleepers.fetch_sub(1);
}

void Team::ring() {
  RankState& own = state(rank());
  if (own.sleepers.load() == 0) return;
  own.bell.fetch_add(1);
  syscall(SYS_futex, &own.bell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace tpcomm::shm
