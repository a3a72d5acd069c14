// Send and receive. Each ordered pair of ranks has a ring of parcels with one writer and one
// reader. `sent` (release) puts a parcel's writing before its reading, and `received` (release) its
// reading before its reuse.
#include "core/errors.h"
#include "cpu/shm/collectives.h"
#include "cpu/shm/steps.h"

namespace tpcomm::shm {
namespace {

Mailbox& mailbox(const Team& team, int src, int dst) {
  return *reinterpret_cast<Mailbox*>(team.at(team.layout().mailbox(src, dst)));
}

Call message(const Team& team, Kind kind, const Tensor& x, int peer, int tag) {
  require_contiguous(x, "x");
  require(peer >= 0 && peer < team.size() && peer != team.rank(), peer, " is not another rank");
  return Call(kind).on(x).with_rank(peer).with_tag(tag);
}

}  // namespace

void send(Team& team, const Tensor& x, int dst, int tag) {
  const Call sending = message(team, Kind::kSend, x, dst, tag);
  const Layout& layout = team.layout();
  Mailbox& box = mailbox(team, team.rank(), dst);
  team.message(sending, dst, true, [&](const Call& call) {
    for_each_chunk(x.nbytes(), layout.parcel_bytes(), [&](std::size_t offset, std::size_t length) {
      const std::uint64_t number = box.sent.load(std::memory_order_relaxed) + 1;
      const int index = number % kMailboxDepth;
      team.await(call, dst, box.received, number - kMailboxDepth);
      box.label[index] = call;
      copy_bytes(team.at(layout.parcel(team.rank(), dst, index)), x.bytes() + offset, length);
      team.publish(box.sent, number);
    });
  });
}

bool wait_for_message(Team& team, int src, double seconds) {
  require(src >= 0 && src < team.size() && src != team.rank(), src, " is not another rank");
  Mailbox& box = mailbox(team, src, team.rank());
  return team.poll(src, box.sent, box.received.load(std::memory_order_relaxed) + 1, seconds);
}

void recv(Team& team, const Tensor& x, int src, int tag) {
  const Call receiving = message(team, Kind::kRecv, x, src, tag);
  const Layout& layout = team.layout();
  Mailbox& box = mailbox(team, src, team.rank());
  team.message(receiving, src, false, [&](const Call& call) {
    for_each_chunk(x.nbytes(), layout.parcel_bytes(), [&](std::size_t offset, std::size_t length) {
      const std::uint64_t number = box.received.load(std::memory_order_relaxed) + 1;
      const int index = number % kMailboxDepth;
      team.await(call, src, box.sent, number);
      if (box.label[index].digest() != call.digest()) {
        const RankStatus sender{src, team.name(src), concat(box.label[index])};
        mismatch({sender, {team.rank(), team.name(team.rank()), concat(call)}}).raise();
      }
      copy_bytes(x.bytes() + offset, team.at(layout.parcel(src, team.rank(), index)), length);
      team.publish(box.received, number);
    });
  });
}

}  // namespace tpcomm::shm
