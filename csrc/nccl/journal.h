// Compares the ranks' calls, which NCCL does not, and without making a caller wait for a peer.
//
// A rank numbers its calls in queues: one for the collectives, and one for each peer and direction
// of messages. It publishes an entry for each call, which a peer compares with its own call of that
// number. A call is settled once the entries of all its other ranks have matched.
//
// Near ranks. A queue's entries go on a tape, which is a ring in memory that its rank alone writes
// and that the ranks of its machine map. A rank
//
//   1. writes entry n into place n mod kTapeLength;
//   2. stores n in the tape's count (release);
//   3. loads each near peer's count (acquire), and compares the entries that both ranks have made.
//
// The release and acquire put (1) before a peer's reading. A rank records call n only once it has
// settled call n - kLead - 1. So when it overwrites entry n - kTapeLength, each peer has published
// call n - kLead - 1, and had then settled, and so read, up to n - 2 kLead - 2. The peer's release
// and this rank's acquire put that reading before the overwriting.
//
// The later of two ranks usually sees the other's entry in (3), before it has launched its call.
// Two that come together may both miss it. They find it at their next call or `exchange`.
//
// Far ranks. The same entries go over a stream socket to each, in `exchange`, which never blocks.
// It queues an entry for all far ranks before it compares theirs, so none is settled unsent.
//
// Receipts. A rank also publishes up to which call it is both settled and finished on its GPU. It
// then needs nothing more of a peer for those calls, and that peer may exit.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "core/call.h"
#include "core/mapping.h"

namespace tpcomm::nccl {

// Any thread may call it. Its lock is never held across a wait.
class Journal {
 public:
  // How many unsettled calls of one queue a rank may launch. CUDA's own queue holds fewer.
  static constexpr std::uint64_t kLead = 4095;

  enum class Direction : std::uint32_t { kAll, kSend, kRecv };
  using Key = std::pair<Direction, int>;  // of a queue, with the peer of its messages
  static constexpr Key kCollectives{Direction::kAll, 0};

  // The elements that an all-to-all sends to each rank, and expects of each.
  struct Traffic {
    Counts sent, expected;
  };

  struct Difference {
    Key queue;
    std::string call;  // this rank's
    int peer;          // one that made another; -1 if the counts of an all-to-all do not fit
  };

  // `near` are the ranks of this machine, in order, with `rank`. Before the first call, `map` each
  // of the others, and `connect` each far rank by a socket that is then the journal's.
  Journal(int rank, int size, std::vector<int> near);
  Journal(const Journal&) = delete;
  ~Journal();
  Ticket ticket() const;
  void map(int peer, const Ticket& ticket);
  void connect(int peer, int socket);

  // From now on no call but a send is launched before it is settled.
  void compare_at_once() { at_once_ = true; }

  // Numbers and publishes `call`. No other thread may record in that queue until `may_launch` has
  // returned true.
  Call record(Key queue, Call call, std::optional<Traffic> traffic = std::nullopt);

  // These three compare what has come, and throw MismatchError once there is a `difference`.
  bool may_launch(Key queue);
  std::optional<Call> first_unsettled(Key queue);
  void exchange();

  std::optional<Difference> difference() const;
  std::uint64_t count(Key queue);

  // This rank's GPU has finished the first `count` calls of that queue.
  void acknowledge(Key queue, std::uint64_t count);
  // The ranks that have given no receipt for a collective or a send of this one.
  std::set<int> unacknowledged() const;

  // Gives every peer a receipt for all calls, and frees the memory and the sockets.
  void close();

 private:
  static constexpr std::uint64_t kTapeLength = 2 * kLead + 2;

  struct Entry {
    std::uint64_t digest;
    std::uint64_t balance;  // adds up to 0 over the ranks of an all-to-all whose counts fit
  };

  struct Tape {
    alignas(128) std::atomic<std::uint64_t> count, receipt;
    alignas(128) Entry entries[kTapeLength];
  };

  struct Frame {
    Direction direction;       // of the sender's queue
    std::uint32_t is_receipt;  // then the entry's digest is the receipt's count
    Entry entry;
  };

  struct Unsettled {
    Call call;
    std::optional<Traffic> traffic;
    std::uint64_t own_balance;
    std::uint64_t balance;  // the sum of this rank's and of the peers' that have matched
    std::size_t missing;    // how many peers have not matched yet
  };

  // What one peer has of a queue.
  struct Near {
    int peer;
    const Tape* tape;
    std::uint64_t compared = 0;
  };
  struct Far {
    std::deque<Entry> arrived;  // and not yet compared
    std::uint64_t compared = 0, receipt = 0;
    std::uint64_t sent = 0, sent_receipt = 0;  // of this rank's
  };

  struct Queue {
    Key key;
    Tape* tape = nullptr;  // if a near peer reads it
    std::vector<Near> near;
    std::map<int, Far> far;
    std::deque<Unsettled> unsettled;
    std::uint64_t settled = 0, receipt = 0;

    std::uint64_t count() const { return settled + unsettled.size(); }
  };

  struct Socket {
    int descriptor;
    std::string outbox = {}, inbox = {};
    bool has_ended = false;
  };

  // These need the lock.
  Queue& queue_of(Key key);
  Tape* tape_of(int owner, Key key) const;
  void compare_near(Queue& queue);
  void compare(Queue& queue, std::uint64_t number, int peer, const Entry& theirs);
  void settle(Queue& queue);
  void note_difference(const Queue& queue, const Unsettled& own, int peer);
  void require_no_difference() const;
  void exchange_locked();
  void send_news();
  void receive(int peer, Socket& socket);

  const int rank_, size_;
  const std::vector<int> near_;
  std::atomic<bool> at_once_{false};

  mutable std::mutex mutex_;  // guards the rest
  std::map<int, std::unique_ptr<Mapping>> mappings_;
  std::map<int, Socket> sockets_;
  std::map<Key, Queue> queues_;
  std::optional<Difference> difference_;
};

}  // namespace tpcomm::nccl
