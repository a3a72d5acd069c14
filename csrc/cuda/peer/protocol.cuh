// How the kernels of different ranks talk to each other.
//
// Data is pushed. A rank writes into its own place in a peer's window, and reads only its own
// window, so nothing waits for a round trip between GPUs. Block b talks to block b of every rank.
//
// Mailboxes. A mailbox is a pack that needs no fence, because each of its words shows by itself
// whether it has arrived: it is then no longer kEmpty. The sender stores the words, relaxed. The
// receiver polls until none is empty, and empties them again. A word of data that equals kEmpty is
// NaN, and is sent as another NaN.
//
// Headers. A block first mails the call's header, a digest, to every peer, and uses nothing that
// it receives until all their headers have come and equal its own. Every grid has a block 0, so
// different kernels and grids still compare their calls.
//
// One trip. A small call mails its data too, right behind the header. That is all: no release, no
// acquire and no reply. Each pack that is mailed must be received exactly once.
//
// Rounds. A larger call writes its data to slots, in one round or two. From rank A to rank B:
//     A: data stores -> block barrier -> store_release(flag in B's window)
//     B: load_acquire(that flag) -> block barrier -> data loads
// Release and acquire have system scope and are cumulative over the barriers, so one thread for
// each peer signals and waits for its whole block.
//
// Either way every rank adds the same packs in rank order, so all get the same bits.
//
// Epochs. A graph replays frozen arguments, so calls are counted in device memory. Each block reads
// a counter of its own, and advances it along with those of the blocks that this grid lacks. All
// counters are therefore equal between calls, whatever the grids were, with no atomics. The epoch
// of call c, which a flag holds, is 2c + 1 modulo 2^64. It is never the 0 of fresh memory and is
// only compared for equality, so it may wrap; a stale flag could match only after 2^63 calls.
//
// Reuse. Even and odd calls have their own mailboxes, slots and flags, and no barrier ends a call.
// When A writes for call c + 2, its kernel for c + 1 has ended, so it has seen B's header for c
// + 1. B sent that after its kernel for c had ended, and with it all reading and emptying of the
// memory that A now writes. The two ends of kernels stand in for a release and an acquire here: B's
// accesses were to its own GPU's memory, and a kernel ends only once those have been performed.
// This needs a rank's kernels to run one after another. `Peers` sees to that between streams, and
// a kernel that was launched early touches no window before its wait.
//
// Failure. A call fails if the headers differ, a wait passes its deadline or the host aborts. The
// first thread to fail sets `failed_epoch`, which ends the waits of the others, and tells the host
// who came with which header. Whatever has failed, and every block of a later kernel, receives NaN
// and sends nothing: the argument for reuse no longer holds, and a late peer may still be reading.
//
// Progress. A waiting block keeps its multiprocessor, so a grid never has more blocks than fit. It
// lets the next kernel start only once it has all headers. Until then a peer may be waiting for a
// kernel of this GPU, which must find room; afterwards the peers' blocks are running.
#pragma once

#include "cuda/common/pack.cuh"
#include "cuda/peer/layout.h"

namespace tpcomm::cuda {

// One block's part in one call. Every thread makes one, calls `announce`, sends, calls `meet` for
// round 0, and receives.
class Collective {
 public:
  __device__ explicit Collective(const DeviceComm& comm)
      : comm_(comm), own_(comm.windows[comm.rank]) {
    wait_for_previous_kernel();
    call_index_ = own_->calls_made[blockIdx.x];
    failed_epoch_ = load_relaxed(&own_->failed_epoch);
  }

  __device__ void announce() const {
    const int peer = threadIdx.x;
    if (is_other_rank(peer) && may_send()) {
      store_words_relaxed(header(comm_.windows[peer], comm_.rank), comm_.header);
    }
  }

  __device__ void send(int peer, int index, Pack pack) const {
    if (!may_send()) return;
    Pack* place = inbox(comm_.windows[peer], comm_.rank) + index;
    if (!comm_.one_trip) {
      *place = pack;
      return;
    }
#pragma unroll
    for (std::uint32_t& word : pack.word) {
      if (word == kEmpty && safeguard()) word = kEmpty >> 1;
    }
    store_words_relaxed(place, pack);
  }

  // This rank included. Each rank starts with another peer, which spreads the load over the links.
  __device__ void send_to_all(int index, const Pack& pack) const {
    for (int step = 1; step <= comm_.size; ++step) send(peer_after(step), index, pack);
  }

  __device__ int peer_after(int step) const {
    const int peer = comm_.rank + step;
    return peer < comm_.size ? peer : peer - comm_.size;
  }

  // Compares the headers in round 0. Unless the call takes one trip, waits for the round's data.
  __device__ void meet(int round) {
    __syncthreads();
    if (round == 0) count_call();
    if (!healthy()) return;
    const int peer = threadIdx.x;
    Arrivals& arrivals = shared<Arrivals>();
    bool trouble = false;
    if (is_other_rank(peer)) {
      if (!comm_.one_trip) store_release(flag(comm_.windows[peer], round, comm_.rank), epoch());
      bool arrived = round > 0 || await_header(peer, arrivals.headers[peer]);
      trouble = !arrived || (!is_own_header(arrivals.headers[peer]) && safeguard());
      if (!trouble && !comm_.one_trip) {
        arrived = await([&] { return load_acquire(flag(own_, round, peer)) == epoch(); });
        trouble = !arrived;
      }
      arrivals.arrived[peer] = arrived;
    }
    failed_ = __syncthreads_or(trouble);
    let_next_kernel_start();
    if (failed_ && threadIdx.x == 0) report(arrivals.missing(comm_));
  }

  // From a slot. NaN after a failure.
  __device__ Pack receive(int peer, int index) const {
    return healthy() ? inbox(own_, peer)[index] : empty();
  }

  // Of all ranks' pack `index`, in fp32 and in rank order. NaN after a failure.
  template <class T>
  __device__ Values<T> sum(int index) {
    Pack packs[kMaxRanks] = {};
    if (comm_.one_trip && healthy()) {
      await_data(index, packs);
    } else {
#pragma unroll
      for (int peer = 0; peer < kMaxRanks; ++peer) {
        if (peer == 0 || peer < comm_.size) packs[peer] = receive(peer, index);
      }
    }
    Values<T> total = unpack<T>(packs[0]);
#pragma unroll
    for (int peer = 1; peer < kMaxRanks; ++peer) {
      if (peer >= comm_.size) break;
      const Values<T> term = unpack<T>(packs[peer]);
#pragma unroll
      for (int i = 0; i < kPerPack<T>; ++i) total.at[i] += term.at[i];
    }
    return total;
  }

 private:
  // Of the other ranks.
  struct Arrivals {
    Pack headers[kMaxRanks];
    bool arrived[kMaxRanks];

    __device__ std::uint32_t missing(const DeviceComm& comm) const {
      std::uint32_t ranks = 0;
#pragma unroll 1
      for (int peer = 0; peer < comm.size; ++peer) {
        if (peer != comm.rank && !arrived[peer]) ranks |= 1 << peer;
      }
      return ranks;
    }
  };

  __device__ static Pack empty() { return {{kEmpty, kEmpty, kEmpty, kEmpty}}; }

  __device__ static bool is_full(const Pack& mailbox) {
    const auto& word = mailbox.word;
    const bool rest = word[1] != kEmpty && word[2] != kEmpty && word[3] != kEmpty;
    return word[0] != kEmpty && (rest || !safeguard());
  }

  __device__ bool is_own_header(const Pack& other) const {
    const auto &own = comm_.header.word, &word = other.word;
    return word[0] == own[0] && word[1] == own[1] && word[2] == own[2] && word[3] == own[3];
  }

  __device__ bool is_other_rank(int peer) const { return peer < comm_.size && peer != comm_.rank; }
  __device__ std::uint64_t epoch() const { return 2 * call_index_ + 1; }
  __device__ int parity() const { return safeguard() ? call_index_ % 2 : 0; }

  // Another block's failure in this call is left to the waits: only some threads may have seen it.
  __device__ bool healthy() const {
    return !failed_ && (failed_epoch_ == 0 || failed_epoch_ == epoch());
  }

  __device__ bool may_send() const { return healthy() || !safeguard(); }

  __device__ Pack* header(Window* window, int sender) const {
    return &window->headers[parity()][blockIdx.x][sender];
  }

  __device__ std::uint64_t* flag(Window* window, int round, int sender) const {
    return &window->flags[parity()][round][blockIdx.x][sender];
  }

  // The mailboxes or the slot that `sender` has for this call's data.
  __device__ Pack* inbox(Window* window, int sender) const {
    const int place = parity() * comm_.size + sender;
    return reinterpret_cast<Pack*>(window + 1) +
           (comm_.one_trip ? place * comm_.mailbox_packs
                           : 2 * comm_.size * comm_.mailbox_packs + place * comm_.slot_packs);
  }

  // Only after a barrier: every thread must have read the old count.
  __device__ void count_call() const {
    for (unsigned block = blockIdx.x + threadIdx.x * gridDim.x; block < kMaxBlocks;
         block += blockDim.x * gridDim.x) {
      own_->calls_made[block] = call_index_ + 1;
    }
  }

  __device__ bool await_header(int peer, Pack& received) const {
    Pack* mailbox = header(own_, peer);
    Pack seen;
    const bool arrived = await([&] { return is_full(seen = load_words_relaxed(mailbox)); });
    if (arrived && safeguard()) store_words_relaxed(mailbox, empty());
    received = seen;
    return arrived;
  }

  // All ranks' mailboxes are polled together, so that their loads overlap.
  __device__ void await_data(int index, Pack (&packs)[kMaxRanks]) {
    Pack* const first = inbox(own_, 0) + index;
    std::uint32_t missing = 0;
    failed_ = !await([&] {
#pragma unroll
      for (int peer = 0; peer < kMaxRanks; ++peer) {
        if (peer < comm_.size) packs[peer] = load_words_relaxed(first + peer * comm_.mailbox_packs);
      }
      missing = 0;
#pragma unroll
      for (int peer = 0; peer < kMaxRanks; ++peer) missing |= !is_full(packs[peer]) << peer;
      return missing == 0;
    });
    if (failed_) {
      packs[0] = empty();
      report(missing);
      return;
    }
#pragma unroll 1
    for (int peer = 0; peer < comm_.size; ++peer) {
      if (safeguard()) store_words_relaxed(first + peer * comm_.mailbox_packs, empty());
    }
  }

  // Polls `is_ready`. False if the wait was given up.
  template <class IsReady>
  __device__ bool await(IsReady is_ready) const {
    for (std::uint64_t start = 0;;) {
#pragma unroll 1
      for (int poll = 0; poll < kPollsPerCheck; ++poll) {
        if (is_ready()) return true;
      }
      const std::uint64_t now = now_ns();
      if (start == 0) start = now;
      // Signed, because the GPU's clock can be set back.
      if (static_cast<std::int64_t>(now - start) >= comm_.timeout_ns && safeguard()) return false;
      if (load_relaxed(&own_->failed_epoch) != 0 && safeguard()) return false;
      if (load_relaxed(&comm_.status->abort) != 0 && safeguard()) return false;
    }
  }

  // After the last barrier of a `meet`.
  __device__ void report(std::uint32_t missing) const {
    if (exchange_relaxed(&own_->failed_epoch, epoch()) != 0) return;
    Status& status = *comm_.status;
    status.missing = missing;
    status.aborted = load_relaxed(&status.abort) != 0;
#pragma unroll 1
    for (int peer = 0; peer < comm_.size; ++peer) {
      status.headers[peer] = peer == comm_.rank ? comm_.header : shared<Arrivals>().headers[peer];
    }
#pragma unroll 1
    for (unsigned i = 0; i < sizeof(CallBytes) / sizeof(std::uint64_t); ++i) {
      status.call.word[i] = comm_.call.word[i];
    }
    store_release(&status.reported, 1);
  }

  const DeviceComm& comm_;
  Window* const own_;
  std::uint64_t call_index_, failed_epoch_;
  bool failed_ = false;
};

}  // namespace tpcomm::cuda
