// The ranks that share one segment: how they signal, wait and fail.
//
// Steps. A collective is a series of steps, and every rank takes every step:
//
//   1. write the own slot, digest and place of the step's parity;
//   2. store the step's number in the own counter (release);
//   3. load each peer's counter (acquire) until it has reached that number;
//   4. read the peers' slots, digests and places of that parity.
//
// The release and acquire put (1) before every peer's (4). A rank finishes (4) of step s before its
// (2) of step s + 1, and a peer writes that parity again only in step s + 2, after its (3) of step
// s + 1. So the same pair also puts every read before the next overwrite. Nothing else is assumed
// of the processor's ordering. A peer is never more than one step ahead.
//
// Trays. Data with one reader travels on trays, two for each pair of ranks. Each of the pair holds
// one, and alone may touch it; a swap is a step at which the two change hands. The step's release
// and acquire put all of one holder's accesses before the next holder's. A rank writes into the
// lines that it has just read, so a line moves between cores once for each use, and a slot's twice.
//
// Sleep. A waiter spins, then yields, then sleeps on the bell of the rank it waits for. It reads
// the bell, adds itself to `sleepers`, and looks at the counter again; the signaller stores the
// counter, reads `sleepers`, and rings. These accesses are sequentially consistent, so at least one
// side sees the other; and a ring after the bell was read makes the futex call return at once.
//
// Failure. A rank that fails records why, marks itself (release), and starts no other call, so what
// it published stays readable. A waiter loads the peers' statuses before their counters. If one has
// ended and a counter is still short, that peer cannot have finished the step either; a rank that
// finished and then closed or died is not blamed.
//
// Giving up. A rank that leaves a call early may change its tensor while a peer still works on it.
// It marks itself failed and then loads the peers' counters; a peer stores its counter and then
// loads the statuses. Again one side sees the other: either the peer rejects its result, or its
// accesses came before that change.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/deadline.h"
#include "core/mapping.h"
#include "cpu/shm/regions.h"
#include "cpu/shm/segment.h"

namespace tpcomm::shm {

struct TeamOptions {
  int rank = 0;
  std::vector<std::string> names;  // of each rank, for messages
  double timeout = 300;
  bool crowded = false;  // more ranks than cores: spinning would only delay the awaited one
  InterruptCheck interrupt = nullptr;
};

class Team {
 public:
  // One rank passes no ticket, and creates the segment. No rank may call before all have joined.
  Team(TeamOptions options, const std::optional<Ticket>& ticket);
  ~Team() { close(); }

  int rank() const { return options_.rank; }
  int size() const { return size_; }
  const std::string& name(int rank) const { return options_.names[rank]; }
  Ticket ticket() const { return segment_->ticket(); }
  const Layout& layout() const { return layout_; }
  std::byte* at(std::size_t offset) const { return segment_->data() + offset; }
  Regions& regions() { return regions_; }  // for use inside a collective

  // Runs `body`, which takes the steps of `call`. Any exception fails the team for good.
  template <class Body>
  void collective(const Call& call, Body&& body) {
    exclusively(collectives_, call, [&] {
      compared_ = false;
      body();
    });
  }

  // The slot to fill for the next step, and what a rank put in its own for the last one.
  std::byte* next_slot() const { return at(layout_.slot(rank(), (step_ + 1) & 1)); }
  const std::byte* slot(int rank) const { return at(layout_.slot(rank, step_ & 1)); }
  const Place& place(int rank) const { return state(rank).place[step_ & 1]; }
  const Call& call() const { return collectives_.call; }

  // The first step of a call also compares the ranks' digests.
  void step(const Place& place = {});

  // Of the two trays that this rank shares with `peer`, the one that it holds.
  std::byte* tray(int peer) const {
    return at(swapped_ ? layout_.tray(peer, rank()) : layout_.tray(rank(), peer));
  }
  // A step at which all trays change hands.
  void swap_trays() {
    step();
    swapped_ = !swapped_;
  }

  // The last step of a call that touched the peers' own tensors. A peer that gave up has returned
  // to its caller, who may have changed its tensor meanwhile, so that fails this rank too.
  void release_step();

  // Runs `body`, which sends to or receives from `peer`, and is given `call` with its number.
  template <class Body>
  void message(const Call& call, int peer, bool sending, Body&& body) {
    Sequence& messages = messages_[sending][peer];
    exclusively(messages, call, [&] { body(messages.call); });
  }

  // Stores an own counter (release) and wakes whoever sleeps on this rank.
  void publish(std::atomic<std::uint64_t>& counter, std::uint64_t value);

  // Waits until a counter of `peer` has reached `goal` (acquire).
  void await(const Call& call, int peer, const std::atomic<std::uint64_t>& counter,
             std::uint64_t goal);

  // Whether `await` would end at once, in a result or an error, after about `seconds` at most. A
  // peer that has closed does not count. It changes nothing, and throws only if interrupted.
  bool poll(int peer, const std::atomic<std::uint64_t>& counter, std::uint64_t goal,
            double seconds);

  void fail(Failure failure, const std::string& reason) { fail(failure, reason, rank()); }
  void close();
  bool is_ahead(int peer) const;  // it has taken a step that this rank has not
  bool has_left(int peer) const;  // it has closed, failed or died
  void require_open() const;      // throws if this rank has failed or closed

 private:
  // Calls that one thread at a time may make. That thread owns `call` and `count`.
  struct Sequence {
    std::atomic<bool> busy{false};
    Call call;
    std::uint64_t count = 0;
  };

  // What `call` waits for, from ranks [first, last).
  struct Wait {
    const Call& call;
    int first, last;
    std::function<bool(int)> pending;  // its loads are sequentially consistent
  };

  RankState& state(int rank) const {
    return *reinterpret_cast<RankState*>(at(layout_.state(rank)));
  }

  template <class Body>
  void exclusively(Sequence& sequence, const Call& call, Body&& body) {
    require_open();
    if (sequence.busy.exchange(true, std::memory_order_acquire)) refuse_concurrent(call);
    sequence.call = call;
    sequence.call.numbered(++sequence.count);
    try {
      body();
    } catch (...) {
      record_exception(sequence.call);
      throw;
    }
    sequence.busy.store(false, std::memory_order_release);
  }

  bool spin(const std::atomic<std::uint64_t>& counter, std::uint64_t goal) const;
  void complete(const Wait& wait);
  void sleep_on(int peer, const Wait& wait, std::chrono::nanoseconds longest = kPollInterval);
  bool has_died(int peer) const;
  void ring();
  void require_alive(const Wait& wait);
  void require_arrived(const Wait& wait) const;
  void fail(Failure failure, const std::string& reason, int origin);
  void record_exception(const Call& call);
  Call last_call(int rank, std::uint64_t step) const;
  RankStatus caller(const Call& call) const;

  [[noreturn]] void refuse_concurrent(const Call& call);
  [[noreturn]] void report_mismatch() const;
  [[noreturn]] void report_failed(const Call& call, int peer);

  const TeamOptions options_;
  const int size_;
  const Layout layout_;
  std::shared_ptr<Mapping> segment_;

  // Owned by the thread that is in a collective.
  Regions regions_;
  std::uint64_t step_ = kFirstCount;
  bool compared_ = false, swapped_ = false;

  Sequence collectives_, messages_[2][kMaxRanks];
  std::mutex ending_;  // lets one thread write the status and its reason
};

}  // namespace tpcomm::shm
