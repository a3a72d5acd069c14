#include "core/errors.h"
#include "cpu/shm/collectives.h"
#include "cpu/shm/steps.h"

namespace tpcomm::shm {
namespace {

struct Slice {
  std::size_t offset, length;
};

// A rank's share of `bytes`, cut at cache lines.
Slice slice_of(std::size_t bytes, int rank, int ranks) {
  const std::size_t share = ((bytes + ranks - 1) / ranks + kLine - 1) / kLine * kLine;
  const std::size_t offset = std::min(rank * share, bytes);
  return {offset, std::min(share, bytes - offset)};
}

// Each rank reduces one slice of a chunk, and hands the result back on the trays that it came on.
void two_shot(Team& team, const Tensor& src, const Tensor& dst, ReduceOp op) {
  const int own = team.rank(), ranks = team.size();
  const std::size_t chunk = team.layout().tray_bytes() * ranks;
  for_each_chunk(src.nbytes(), chunk, [&](std::size_t offset, std::size_t length) {
    auto for_each_peer = [&](auto&& body) {
      for (int peer = 0; peer < ranks; ++peer) {
        const Slice theirs = slice_of(length, peer, ranks);
        if (peer != own) body(team.tray(peer), offset + theirs.offset, theirs.length);
      }
    };
    for_each_peer([&](std::byte* tray, std::size_t start, std::size_t bytes) {
      copy_bytes(tray, src.bytes() + start, bytes);
    });
    team.swap_trays();
    const Slice mine = slice_of(length, own, ranks);
    cpu::Targets targets = only(dst.bytes() + offset + mine.offset);
    for_each_peer([&](std::byte* tray, std::size_t, std::size_t) { targets.add(tray); });
    reduce(on_trays(team, 0, src.bytes() + offset + mine.offset), targets, mine.length, src.dtype,
           op);
    team.swap_trays();
    for_each_peer([&](std::byte* tray, std::size_t start, std::size_t bytes) {
      copy_bytes(dst.bytes() + start, tray, bytes);
    });
  });
}

void reduce_by_best_steps(Team& team, const Tensor& src, const Tensor& dst, ReduceOp op) {
  const std::size_t bytes = src.nbytes();
  const bool in_place = src.data == dst.data, whole = prefers_one_shot(team, bytes);
  cpu::Targets shared = locate(team, src, bytes, in_place);
  if (shared.count && in_place) {
    // Each rank reduces one slice and writes it to all.
    const Slice mine = slice_of(bytes, team.rank(), team.size());
    shared.advance(mine.offset);
    reduce(readable(shared), shared, mine.length, src.dtype, op);
    team.release_step();
  } else if (shared.count && whole) {
    reduce(readable(shared), only(dst.bytes()), bytes, src.dtype, op);
    team.release_step();
  } else if (whole) {
    one_shot(team, src, [&](const cpu::Sources& sources, std::size_t offset, std::size_t length) {
      reduce(sources, only(dst.bytes() + offset), length, src.dtype, op);
    });
  } else {
    two_shot(team, src, dst, op);
  }
}

}  // namespace

void all_reduce_steps(Team& team, const Tensor& src, const Tensor& dst, ReduceOp op) {
  try {
    reduce_by_best_steps(team, src, dst, op);
  } catch (...) {
    // A peer that comes after this rank has given up would still write its slice here.
    if (src.data == dst.data && team.regions().find(dst.bytes(), dst.nbytes())) {
      Mapping::make_private(dst.bytes(), dst.nbytes());
    }
    throw;
  }
}

void all_reduce(Team& team, const Tensor& src, const Tensor& dst, ReduceOp op) {
  require_contiguous(src, "src");
  require_like(dst, "dst", src.dtype, src.numel());
  if (src.data != dst.data) require_apart(src, dst);
  require_reducible(src.dtype, op);
  team.collective(Call(Kind::kAllReduce).on(src).with(op),
                  [&] { all_reduce_steps(team, src, dst, op); });
}

}  // namespace tpcomm::shm
