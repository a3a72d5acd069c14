// How a team ends: noticing a peer that is gone, stalled or out of step, and saying so.
#include <unistd.h>

#include <cstring>

#include "core/errors.h"
#include "cpu/shm/team.h"

namespace tpcomm::shm {
namespace {

using State = RankStatus::State;

// As much of `text` as fits in `bytes`, without cutting a UTF-8 character.
std::size_t fitting_length(const std::string& text, std::size_t bytes) {
  if (text.size() <= bytes) return text.size();
  while (bytes > 0 && (text[bytes] & 0xc0) == 0x80) --bytes;
  return bytes;
}

}  // namespace

// A closed rank can still fail: another of its threads was in a call, and now gives up on it.
void Team::fail(Failure failure, const std::string& reason, int origin) {
  const std::lock_guard lock(ending_);
  RankState& own = state(rank());
  if (own.status.load() != Status::kFailed) {
    own.failure = failure;
    own.origin = origin;
    reason.copy(own.reason, fitting_length(reason, sizeof own.reason - 1));  // the rest is zeros
    own.status.store(Status::kFailed);
    ring();
  }
  for (int peer = 0; peer < size_; ++peer) state(peer).step.load();  // see "Giving up" in team.h
}

void Team::close() {
  RankState& own = state(rank());
  if (own.pid.load() != getpid()) return;  // a forked child does not speak for its parent
  const std::lock_guard lock(ending_);
  if (own.status.load() == Status::kOpen) own.status.store(Status::kClosed);
  ring();
}

void Team::record_exception(const Call& call) {
  if (state(rank()).status.load() == Status::kClosed) {
    return fail(Failure::kPeerLost, concat(name(rank()), " closed its communicator during ", call));
  }
  try {
    throw;
  } catch (const CommError& error) {
    fail(error.failure(), error.what());
  } catch (const std::exception&) {
    fail(Failure::kPeerLost, concat(name(rank()), " was interrupted in ", call));
  }
}

void Team::require_open() const {
  const RankState& own = state(rank());
  const Status status = own.status.load(std::memory_order_acquire);
  if (status == Status::kClosed) throw CommError("the communicator is closed");
  if (status == Status::kFailed) failed_earlier({own.failure, own.reason}).raise();
}

bool Team::has_died(int peer) const {
  return state(peer).pid.load() != getpid() && !segment_->claimed_by_another_process(peer);
}

bool Team::is_ahead(int peer) const {
  require(peer >= 0 && peer < size_, peer, " is not a rank");
  const std::uint64_t theirs = state(peer).step.load();
  return !reached(state(rank()).step.load(), theirs);
}

bool Team::has_left(int peer) const {
  require(peer >= 0 && peer < size_, peer, " is not a rank");
  return state(peer).status.load() != Status::kOpen || has_died(peer);
}

RankStatus Team::caller(const Call& call) const { return {rank(), name(rank()), concat(call)}; }

void Team::require_alive(const Wait& wait) {
  std::vector<RankStatus> gone;
  int failed = -1;
  for (int peer = wait.first; peer < wait.last; ++peer) {
    if (peer == rank()) continue;
    const bool died = has_died(peer);
    const Status status = state(peer).status.load();
    if (status == Status::kFailed) {
      failed = peer;
    } else if (status == Status::kClosed || died) {
      const State ending = status == Status::kClosed ? State::kClosed : State::kDead;
      gone.push_back({peer, name(peer), "", ending, true});
      gone.back().pid = state(peer).pid.load();
    }
  }
  int peer = wait.first;
  while (peer < wait.last && !wait.pending(peer)) ++peer;
  if (peer == wait.last) return;
  if (!gone.empty()) blame(caller(wait.call), gone, options_.timeout)->raise();
  if (failed >= 0) report_failed(wait.call, failed);
}

void Team::require_arrived(const Wait& wait) const {
  std::vector<RankStatus> absent;
  for (int peer = wait.first; peer < wait.last; ++peer) {
    if (!wait.pending(peer)) continue;
    absent.push_back({peer, name(peer), "", State::kOpen, true});
    absent.back().last_collective = concat(last_call(peer, state(peer).step.load()));
  }
  if (absent.empty()) return;
  RankStatus own = caller(wait.call);
  own.failure = Verdict{Failure::kTimeout, ""};
  blame(own, absent, options_.timeout)->raise();
}

Call Team::last_call(int rank, std::uint64_t step) const {
  std::uint64_t words[sizeof(Call) / 8];
  for (std::size_t i = 0; i < std::size(words); ++i) {
    words[i] = state(rank).call[step & 1][i].load(std::memory_order_relaxed);
  }
  Call call;
  std::memcpy(static_cast<void*>(&call), words, sizeof call);
  return call;
}

void Team::refuse_concurrent(const Call& call) {
  require_open();  // a call that failed leaves its sequence busy
  const Verdict verdict = two_threads(name(rank()), concat(call));
  fail(verdict.failure, verdict.message);
  verdict.raise();
}

void Team::report_mismatch() const {
  std::vector<RankStatus> ranks;
  for (int peer = 0; peer < size_; ++peer) {
    ranks.push_back({peer, name(peer), concat(last_call(peer, step_))});
  }
  mismatch(ranks).raise();
}

// Passes on the first reason as it is, so that no chain of ranks can bury it.
void Team::report_failed(const Call& call, int peer) {
  const RankState& theirs = state(peer);
  RankStatus origin{theirs.origin, name(theirs.origin), "", State::kFailed};
  origin.failure = Verdict{theirs.failure, theirs.reason};
  const Verdict verdict = *blame(caller(call), {origin}, options_.timeout);
  fail(verdict.failure, theirs.reason, theirs.origin);
  verdict.raise();
}

}  // namespace tpcomm::shm
