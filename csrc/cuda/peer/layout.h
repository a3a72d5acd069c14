// The memory that the host, the kernels and the peers share. protocol.cuh says how it is used.
#pragma once

#include "core/call.h"
#include "cuda/common/basics.h"

namespace tpcomm::cuda {

inline constexpr int kMaxRanks = 8;
inline constexpr int kMaxBlocks = 160;
inline constexpr int kMaxRounds = 2;

// A word of a mailbox that holds nothing. It is NaN in every float type.
inline constexpr std::uint32_t kEmpty = ~0u;

// The start of a rank's device memory. After it come the mailboxes for data,
// [2][ranks][mailbox_packs], and then the slots, [2][ranks][slot_packs]. At first all mailboxes are
// empty and the rest is zero.
struct alignas(256) Window {
  Pack headers[2][kMaxBlocks][kMaxRanks];                     // mailboxes; the peers fill them
  std::uint64_t flags[2][kMaxRounds][kMaxBlocks][kMaxRanks];  // epochs; the peers write them
  std::uint64_t calls_made[kMaxBlocks];
  std::uint64_t failed_epoch;
};

// The bytes of a `Call`, which a kernel only hands back.
struct CallBytes {
  std::uint64_t word[sizeof(Call) / sizeof(std::uint64_t)];
};

// Host memory that the device can reach, zero at first.
struct Status {
  std::uint64_t abort;      // set by the host
  std::uint64_t reported;   // set by the device, after the rest
  bool aborted;             // `abort` was set when the wait ended
  std::uint32_t missing;    // a bit for each rank whose header, flag or data did not come
  Pack headers[kMaxRanks];  // of the others
  CallBytes call;
};

// Every kernel's first argument.
struct DeviceComm {
  Window* windows[kMaxRanks];
  Status* status;
  std::int64_t timeout_ns;
  int rank, size, mailbox_packs, slot_packs;
  bool one_trip;
  Pack header;  // equal only for calls with the same grid and the same use of a window; not empty
  CallBytes call;
};

}  // namespace tpcomm::cuda
