#include "core/blame.h"

#include <algorithm>

namespace tpcomm {
namespace {

using State = RankStatus::State;

constexpr int kListedRanks = 64;

std::string ending(const RankStatus& rank) {
  const auto last = [&](const char* word) {
    return rank.last_call.empty() ? "" : concat(word, rank.last_call);
  };
  switch (rank.state) {
    case State::kDead:
      return concat(rank.name, " died", rank.pid ? concat(" (pid ", rank.pid, ")") : " or exited");
    case State::kInterrupted:
      return concat(rank.name, " was interrupted", last(" in "));
    default:
      return concat(rank.name, " closed its communicator or exited", last(" after "));
  }
}

std::string absence(const RankStatus& rank) {
  const std::string text = concat("\n  ", rank.name, " has not arrived");
  if (rank.state == State::kSilent) {
    return text + " and does not answer: it is stopped or dead, or its link is down";
  }
  if (!rank.last_call.empty()) return concat(text, "; its last call was ", rank.last_call);
  if (rank.last_collective.empty()) return text;
  return concat(text, "; its last collective call was ", rank.last_collective);
}

// The `words` for each of the first ranks that are `chosen`.
template <class Chosen>
std::string listed(const std::vector<RankStatus>& ranks, Chosen chosen,
                   std::string (*words)(const RankStatus&), const char* separator) {
  std::string text;
  int count = 0;
  for (const RankStatus& rank : ranks) {
    if (chosen(rank) && ++count <= kListedRanks) text += (count > 1 ? separator : "") + words(rank);
  }
  return text;
}

}  // namespace

void Verdict::raise() const {
  if (failure == Failure::kMismatch) throw MismatchError(message);
  if (failure == Failure::kPeerLost) throw PeerLostError(message);
  if (failure == Failure::kTimeout) throw CommTimeoutError(message);
  throw CommError(message);
}

std::optional<Verdict> blame(const RankStatus& own, const std::vector<RankStatus>& others,
                             double timeout) {
  const std::string head = concat(own.call, " on ", own.name);

  // A rank that is gone is the cause of the others' failures, so it is named first.
  const auto is_dead = [](const RankStatus& rank) { return rank.state == State::kDead; };
  const auto has_left = [](const RankStatus& rank) {
    return rank.state == State::kInterrupted || (rank.state == State::kClosed && rank.absent);
  };
  std::string endings = listed(others, is_dead, ending, "; ");
  if (endings.empty()) endings = listed(others, has_left, ending, "; ");
  if (!endings.empty()) {
    return Verdict{Failure::kPeerLost, concat(head, " cannot finish: ", endings,
                                              ". Look at that rank's output for the cause.")};
  }

  if (std::any_of(others.begin(), others.end(), [](auto& rank) { return rank.differs; })) {
    std::vector<RankStatus> ranks = others;
    ranks.push_back(own);
    std::sort(ranks.begin(), ranks.end(), [](auto& a, auto& b) { return a.rank < b.rank; });
    return mismatch(ranks);
  }

  const RankStatus* origin = own.failure ? &own : nullptr;
  for (const RankStatus& rank : others) {
    if (rank.failure && (!origin || rank.failure->failure < origin->failure->failure)) {
      origin = &rank;
    }
  }
  if (!origin) return std::nullopt;
  const auto& [failure, message] = *origin->failure;
  const std::string absences = listed(others, [](auto& rank) { return rank.absent; }, absence, "");
  const std::string late = concat(head, " timed out after ", timeout, " s");
  if (failure == Failure::kTimeout && !absences.empty()) {
    return Verdict{failure, concat(late, ':', absences,
                                   "\nFind where that rank is stuck, or raise the timeout.")};
  }
  if (origin != &own) {
    // A failure that is the other rank's own affair is, to this one, the loss of that rank.
    return Verdict{failure == Failure::kOther ? Failure::kPeerLost : failure,
                   concat(head, " cannot finish, because ", origin->name, " gave up: ", message)};
  }
  if (failure == Failure::kTimeout) {
    return Verdict{failure, concat(late, ", though every rank had made the call: a device or a ",
                                   "link is stuck, or a rank has skipped the replay of a graph")};
  }
  if (failure == Failure::kMismatch) return own.failure;
  return Verdict{failure,
                 concat(head, " failed: ", message, failure == Failure::kPeerLost ? absences : "")};
}

Verdict mismatch(const std::vector<RankStatus>& ranks) {
  std::string lines;
  for (const RankStatus& rank : ranks) {
    if (!rank.call.empty()) lines += concat("\n  ", rank.name, ": ", rank.call);
  }
  return {Failure::kMismatch, concat("the ranks made different calls:", lines,
                                     "\nEvery rank must make the same calls in the same order.")};
}

Verdict miscount(const std::string& call, const std::string& sender, std::int64_t sent,
                 const std::string& receiver, std::int64_t expected) {
  return {Failure::kMismatch, concat("in ", call, ", ", sender, " sends ", sent, " elements to ",
                                     receiver, ", which expects ", expected)};
}

Verdict two_threads(const std::string& name, const std::string& call) {
  return {Failure::kOther, concat("two threads of ", name, " were in one communicator at once (",
                                  call, "): give each its own, with split")};
}

Verdict failed_earlier(const Verdict& first) {
  return {first.failure, "the communicator failed earlier: " + first.message};
}

}  // namespace tpcomm
