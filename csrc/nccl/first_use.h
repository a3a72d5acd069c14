// Foresees the calls that block the host. NCCL connects an algorithm or a peer at its first use,
// and waits there until the other ranks do too. It does not say which algorithm a call will take.
//
// A call that blocks unforeseen still ends at its deadline, by the abort, but not at Ctrl-C.
#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "core/call.h"

namespace tpcomm::nccl {

// What chooses the algorithm or the peer, apart from the size: a route, then types and ops.
class Usage {
 public:
  template <class... Fields>
  explicit Usage(Fields... fields) {
    add(fields...);
  }

  template <class... Fields>
  void add(Fields... fields) {
    ((hash_ = mixed(hash_, static_cast<std::uint64_t>(fields))), ...);
  }

  std::uint64_t hash() const { return hash_; }

 private:
  std::uint64_t hash_ = 0;
};

// How many bits `bytes` has.
inline int magnitude(std::size_t bytes) { return bytes ? 64 - __builtin_clzll(bytes) : 0; }

class FirstUse {
 public:
  // Notes a call, and says whether it may connect. The limits between algorithms can lie anywhere,
  // so a size is known only if it is between two earlier ones of its own power of two.
  bool note(Usage usage, std::size_t bytes = 0) {
    usage.add(magnitude(bytes));
    const std::lock_guard lock(mutex_);
    const auto [found, is_new] = seen_.try_emplace(usage.hash(), Sizes{bytes, bytes});
    Sizes& sizes = found->second;
    if (sizes.least <= bytes && bytes <= sizes.most) return is_new;
    sizes = {std::min(sizes.least, bytes), std::max(sizes.most, bytes)};
    return true;
  }

 private:
  struct Sizes {
    std::size_t least, most;
  };

  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Sizes> seen_;
};

}  // namespace tpcomm::nccl
