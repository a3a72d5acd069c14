// The patterns of steps that collectives and fused operations are built from. Each runs inside
// Team::collective, and which one runs depends only on facts that the call's digest covers or that
// the ranks have exchanged.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/copy.h"
#include "cpu/shm/team.h"

namespace tpcomm::shm {

// Emptying a tray and refilling it alternate at this grain, so that reads from another core overlap
// those from memory. On Zen 3, a whole tray at a time is a sixth slower.
inline constexpr std::size_t kStrideBytes = 2 * kKiB;

// Below this, staging costs less than the two extra steps of working on the peers' tensors.
inline constexpr std::size_t kDirectBytes = 16 * kKiB;

inline void copy_bytes(std::byte* target, const std::byte* source, std::size_t bytes,
                       cpu::Stores stores = cpu::Stores::kCached) {
  if (bytes == 0 || target == source) return;
  if (stores == cpu::Stores::kCached && cpu::prefers_long_copies()) {
    std::memcpy(target, source, bytes);
  } else {
    cpu::dispatch([&](auto isa) { cpu::copy<isa.value>(target, source, bytes, stores); });
  }
}

// Copies into a result. One too large to stay in the caches is written past them.
class Delivery {
 public:
  explicit Delivery(const Tensor& dst)
      : dst_(dst.bytes()),
        stores_(dst.nbytes() < 8 * kMiB || cpu::prefers_long_copies() ? cpu::Stores::kCached
                                                                      : cpu::Stores::kStreaming) {}
  ~Delivery() {
    if (stores_ == cpu::Stores::kStreaming) cpu::finish_streaming();
  }

  void put(std::size_t offset, const std::byte* source, std::size_t bytes) const {
    copy_bytes(dst_ + offset, source, bytes, stores_);
  }

 private:
  std::byte* dst_;
  cpu::Stores stores_;
};

inline void reduce(const cpu::Sources& sources, const cpu::Targets& targets, std::size_t bytes,
                   DType dtype, ReduceOp op) {
  const std::size_t length = elements_in(bytes, dtype);
  cpu::dispatch([&](auto isa) { cpu::reduce<isa.value>(sources, targets, length, dtype, op); });
}

inline cpu::Targets only(std::byte* target) {
  cpu::Targets targets;
  targets.add(target);
  return targets;
}

// What each peer put on its tray, from `offset` on, with `own` in this rank's position.
inline cpu::Sources on_trays(const Team& team, std::size_t offset, const std::byte* own) {
  cpu::Sources sources;
  for (int rank = 0; rank < team.size(); ++rank) {
    sources.add(rank == team.rank() ? own : team.tray(rank) + offset);
  }
  return sources;
}

// Every rank's operand, if they all lie in one region and all ranks agree on `in_place`; otherwise
// none. `total_bytes` is a size that the ranks share. After touching the peers' operands, call
// release_step.
inline cpu::Targets locate(Team& team, const Tensor& operand, std::size_t total_bytes,
                           bool in_place = false) {
  cpu::Targets operands;
  if (total_bytes < kDirectBytes) return operands;
  const auto region = team.regions().find(operand.bytes(), operand.nbytes());
  Place own;
  if (region) own = {2 * region->id + in_place, std::uint64_t(operand.bytes() - region->part(0))};
  team.step(own);
  for (int rank = 0; rank < team.size(); ++rank) {
    if (!region || team.place(rank).region != own.region) return operands;
  }
  for (int rank = 0; rank < team.size(); ++rank) {
    operands.add(region->part(0) + team.place(rank).offset);
  }
  return operands;
}

inline cpu::Sources readable(const cpu::Targets& buffers, std::size_t offset = 0) {
  cpu::Sources sources;
  for (int i = 0; i < buffers.count; ++i) sources.add(buffers.at[i] + offset);
  return sources;
}

// Calls body(offset, length) for each chunk of `bytes`, and once if there are none: every call
// takes a step, which compares its digest.
template <class Body>
void for_each_chunk(std::size_t bytes, std::size_t chunk, Body&& body) {
  std::size_t offset = 0;
  do {
    body(offset, std::min(chunk, bytes - offset));
    offset += chunk;
  } while (offset < bytes);
}

// Whether every rank should read all of every peer's data, in half the steps of the two-shot
// algorithm. At two ranks both move the same number of bytes between cores.
inline bool prefers_one_shot(const Team& team, std::size_t bytes) {
  return team.size() <= 2 || bytes * team.size() <= 64 * kKiB;
}

struct Bytes {
  const std::byte* data;
  std::size_t length;

  // The stretch of up to `limit` bytes from `offset`; empty past the end.
  Bytes cut(std::size_t offset, std::size_t limit) const {
    offset = std::min(offset, length);
    return {data + offset, std::min(limit, length - offset)};
  }
};

// Carries outgoing(rank) to each rank; `longest` is the most that any rank sends to any other.
// consume(sources, offset, limit) sees what each rank sent here, up to `limit` bytes from `offset`.
// It may overwrite outgoing data up to the end of that stretch.
template <class Outgoing, class Consume>
void exchange(Team& team, std::size_t longest, Outgoing&& outgoing, Consume&& consume) {
  const std::size_t tray = team.layout().tray_bytes();
  auto refill = [&](std::size_t position, std::size_t offset, std::size_t limit) {
    for (int peer = 0; peer < team.size(); ++peer) {
      if (peer == team.rank()) continue;
      const Bytes next = outgoing(peer).cut(offset, limit);
      copy_bytes(team.tray(peer) + position, next.data, next.length);
    }
  };
  refill(0, 0, tray);
  for_each_chunk(longest, tray, [&](std::size_t offset, std::size_t length) {
    team.swap_trays();
    const bool more = offset + tray < longest;
    const std::size_t stride = more && !cpu::prefers_long_copies() ? kStrideBytes : tray;
    for_each_chunk(length, stride, [&](std::size_t at, std::size_t limit) {
      const Bytes own = outgoing(team.rank()).cut(offset + at, limit);
      consume(on_trays(team, at, own.data), offset + at, limit);
      if (more) refill(at, offset + tray + at, limit);
    });
  });
}

// Shows `src`, of one length on all ranks, to every rank.
template <class Consume>
void one_shot(Team& team, const Tensor& src, Consume&& consume) {
  const Bytes whole{src.bytes(), src.nbytes()};
  exchange(team, whole.length, [&](int) { return whole; }, consume);
}

// The steps of an all-reduce. `dst` may be `src`.
void all_reduce_steps(Team& team, const Tensor& src, const Tensor& dst, ReduceOp op);

}  // namespace tpcomm::shm
