// The failures a caller can act on. The bindings raise each as its namesake in tpcomm.errors.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace tpcomm {

// The classes below, by how much they explain, most first.
enum class Failure : std::uint32_t { kTimeout, kMismatch, kOther, kPeerLost };

struct CommError : std::runtime_error {
  using std::runtime_error::runtime_error;
  virtual Failure failure() const { return Failure::kOther; }
};

template <Failure kFailure>
struct CommErrorOf : CommError {
  using CommError::CommError;
  Failure failure() const override { return kFailure; }
};
using MismatchError = CommErrorOf<Failure::kMismatch>;
using PeerLostError = CommErrorOf<Failure::kPeerLost>;
using CommTimeoutError = CommErrorOf<Failure::kTimeout>;

template <class... Words>
std::string concat(const Words&... words) {
  std::ostringstream text;
  (text << ... << words);
  return text.str();
}

// A bad argument; ValueError in Python.
template <class... Words>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Words&... words) {
  throw std::invalid_argument(concat(words...));
}

template <class... Words>
inline void require(bool condition, const Words&... words) {
  if (!condition) refuse(words...);
}

}  // namespace tpcomm
