// How a broadcast's root fills its slot.
#pragma once

#include "cpu/shm/steps.h"

namespace tpcomm::shm {

// After a broadcast, the slot's lines lie in its readers' caches. A cached store must take them
// back, which costs three times a streaming store if the reader's core is far, and less than one if
// it is near. Threads move, so both kinds are timed now and then. Readers need not know which ran.
class Stager {
 public:
  void stage(std::byte* slot, const std::byte* source, std::size_t bytes) {
    if (bytes < kDirectBytes) return copy_bytes(slot, source, bytes);
    const bool streams = (pace_[1] < pace_[0]) != (++chunks_ % kTrialEvery == 0);
    const Clock::time_point start = Clock::now();
    copy_bytes(slot, source, bytes, streams ? cpu::Stores::kStreaming : cpu::Stores::kCached);
    cpu::finish_streaming();
    const double pace = std::chrono::duration<double>(Clock::now() - start).count() / bytes;
    // A slow chunk, which may have been interrupted, raises the estimate only by a quarter.
    pace_[streams] = std::min(pace, 1.25 * pace_[streams]);
  }

 private:
  static constexpr unsigned kTrialEvery = 32;

  double pace_[2] = {1, 1};  // seconds a byte: with cached stores, and with streaming ones
  unsigned chunks_ = 0;
};

}  // namespace tpcomm::shm
