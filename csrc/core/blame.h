// Turns what is known of the other ranks into the error of a call that cannot finish. Start-up and
// each transport learn the ranks' statuses in their own way, and all end here: Python calls it
// through tpcomm/blame.py.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/errors.h"

namespace tpcomm {

struct Verdict {
  Failure failure;
  std::string message;

  [[noreturn]] void raise() const;
};

// A rank, as seen from one call.
struct RankStatus {
  // A silent rank was asked and did not answer.
  enum class State { kOpen, kSilent, kDead, kClosed, kInterrupted, kFailed };

  int rank;
  std::string name;
  std::string call = {};  // what it made as this call, if known
  State state = State::kOpen;
  bool absent = false;   // the call needs this rank, which is not known to have made it
  bool differs = false;  // it made another call
  // Why it failed, unless it only followed another rank. For the caller itself, what it has met,
  // such as its deadline or a library's error.
  std::optional<Verdict> failure = std::nullopt;
  std::string last_call = {}, last_collective = {};  // whichever is known
  std::int64_t pid = 0;                              // if known
};

// The error of `own.call`, naming the ranks at fault; none if it may yet finish. `others` are in
// rank order.
std::optional<Verdict> blame(const RankStatus& own, const std::vector<RankStatus>& others,
                             double timeout);

// For ranks whose `call`s differ.
Verdict mismatch(const std::vector<RankStatus>& ranks);

// For an all-to-all in which two ranks disagree about one part.
Verdict miscount(const std::string& call, const std::string& sender, std::int64_t sent,
                 const std::string& receiver, std::int64_t expected);

Verdict two_threads(const std::string& name, const std::string& call);

// The error of every call after the one that raised `first`.
Verdict failed_earlier(const Verdict& first);

}  // namespace tpcomm
