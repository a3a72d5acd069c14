// What bounds every wait: a deadline, and a way to notice Ctrl-C.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

namespace tpcomm {

using Clock = std::chrono::steady_clock;

// Throws if the caller was interrupted. Waits call it at least once every kPollInterval.
using InterruptCheck = void (*)();
inline constexpr std::chrono::milliseconds kPollInterval{50};

// The time that counts against deadlines: it leaves out a stop of this process, by SIGSTOP, a
// debugger or a batch system. Whoever waits reads it at least every kPollInterval or so, so a much
// longer gap between two readings was a stop, or a time when nobody waited, and counts as
// kLongestGap. Lock-free, and so safe across a fork.
class RunningClock {
 public:
  static Clock::time_point now() {
    for (;;) {
      // In this order, a thread that is stopped in between gets an old time or fails the exchange.
      Clock::duration skipped = skipped_.load();
      const Clock::duration time = Clock::now().time_since_epoch() - skipped;
      Clock::duration latest = latest_.load();
      const Clock::duration counted = std::clamp(time, latest, latest + kLongestGap);
      if (counted < time && !skipped_.compare_exchange_strong(skipped, skipped + time - counted)) {
        continue;
      }
      while (latest < counted && !latest_.compare_exchange_weak(latest, counted)) {
      }
      return Clock::time_point(counted);
    }
  }

 private:
  static constexpr Clock::duration kLongestGap = 5 * kPollInterval;

  static inline std::atomic<Clock::duration> skipped_{}, latest_{};
};

class Deadline {
 public:
  explicit Deadline(double seconds) : start_(RunningClock::now()), seconds_(seconds) {}

  double elapsed() const {
    return std::chrono::duration<double>(RunningClock::now() - start_).count();
  }
  bool passed() const { return elapsed() >= seconds_; }

 private:
  Clock::time_point start_;
  double seconds_;
};

}  // namespace tpcomm
