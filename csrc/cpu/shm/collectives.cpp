#include "cpu/shm/collectives.h"

#include <sys/sysinfo.h>

#include <cstring>
#include <exception>

#include "core/errors.h"
#include "cpu/shm/stager.h"
#include "cpu/shm/steps.h"

namespace tpcomm::shm {
namespace {

// Where each rank's block lies in a tensor that holds them one after another.
class Blocks {
 public:
  Blocks(const Team& team, const Tensor& whole, const Counts& counts) {
    require_contiguous(whole, "the whole tensor");
    require_counts(counts, team.size(), whole);
    start_[0] = 0;
    for (int rank = 0; rank < team.size(); ++rank) {
      start_[rank + 1] = start_[rank] + counts[rank] * size_of(whole.dtype);
      largest_ = std::max(largest_, bytes(rank));
    }
  }

  std::size_t largest() const { return largest_; }
  std::size_t bytes(int rank) const { return start_[rank + 1] - start_[rank]; }

  // The stretch of up to `limit` bytes from `offset` in a block; empty past the block's end.
  std::size_t start(int rank, std::size_t offset = 0) const {
    return start_[rank] + std::min(offset, bytes(rank));
  }
  std::size_t length(int rank, std::size_t offset, std::size_t limit) const {
    return std::min(limit, start_[rank + 1] - start(rank, offset));
  }

 private:
  std::size_t start_[kMaxRanks + 1], largest_ = 0;
};

// Checks that `whole` and `part` are as large as `parts`, which the ranks compare, says.
Blocks blocks_of(const Team& team, const Tensor& whole, const Tensor& part, const Parts& parts) {
  const Blocks blocks(team, whole, parts.counts());
  require_like(part, "the part", whole.dtype, blocks.bytes(team.rank()) / size_of(whole.dtype));
  return blocks;
}

// What `exchange` sends from a tensor that has a block for each rank.
auto each_block(const Tensor& src, const Blocks& blocks) {
  return [&](int rank) { return Bytes{src.bytes() + blocks.start(rank), blocks.bytes(rank)}; };
}

// What `exchange` does with the arrivals, for a result that has a block for each rank.
auto into_blocks(const Delivery& result, const Blocks& blocks) {
  return [&](const cpu::Sources& sources, std::size_t offset, std::size_t limit) {
    for (int rank = 0; rank < sources.count; ++rank) {
      result.put(blocks.start(rank, offset), sources.at[rank], blocks.length(rank, offset, limit));
    }
  };
}

// Exchanges the counts of an all-to-all. Every rank checks every pair, so all raise alike.
std::int64_t largest_agreed_count(Team& team, const Counts& sends, const Counts& recvs) {
  const int ranks = team.size();
  auto* own = reinterpret_cast<std::int64_t*>(team.next_slot());
  std::copy(recvs.begin(), recvs.end(), std::copy(sends.begin(), sends.end(), own));
  team.step();
  std::int64_t largest = 0;
  for (int src = 0; src < ranks; ++src) {
    for (int dst = 0; dst < ranks; ++dst) {
      const auto sent = reinterpret_cast<const std::int64_t*>(team.slot(src))[dst];
      const auto expected = reinterpret_cast<const std::int64_t*>(team.slot(dst))[ranks + src];
      if (sent != expected) {
        miscount(concat(team.call()), team.name(src), sent, team.name(dst), expected).raise();
      }
      largest = std::max(largest, sent);
    }
  }
  return largest;
}

}  // namespace

void barrier(Team& team) { agree(team, Call(Kind::kBarrier)); }

void agree(Team& team, const Call& call) {
  team.collective(call, [&] { team.step(); });
}

void broadcast(Team& team, const Tensor& x, int root) {
  require_contiguous(x, "x");
  require(root >= 0 && root < team.size(), "root ", root, " is not a rank");
  team.collective(Call(Kind::kBroadcast).on(x).with_rank(root), [&] {
    const Delivery result(x);
    if (const auto shared = locate(team, x, x.nbytes()); shared.count) {
      result.put(0, shared.at[root], x.nbytes());
      return team.release_step();
    }
    thread_local Stager stager;
    for_each_chunk(x.nbytes(), 64 * kKiB, [&](std::size_t offset, std::size_t length) {
      if (team.rank() == root) stager.stage(team.next_slot(), x.bytes() + offset, length);
      team.step();
      if (team.rank() != root) result.put(offset, team.slot(root), length);
    });
  });
}

void all_gather(Team& team, const Tensor& src, const Tensor& dst, const Parts& parts) {
  const Blocks blocks = blocks_of(team, dst, src, parts);
  require_apart(src, dst);
  team.collective(Call(Kind::kAllGather).on(src.dtype, parts), [&] {
    const Delivery result(dst);
    const auto gather = into_blocks(result, blocks);
    if (const auto shared = locate(team, src, blocks.largest()); shared.count) {
      gather(readable(shared), 0, blocks.largest());
      return team.release_step();
    }
    const Bytes part{src.bytes(), src.nbytes()};
    exchange(team, blocks.largest(), [&](int) { return part; }, gather);
  });
}

void reduce_scatter(Team& team, const Tensor& src, const Tensor& dst, const Parts& parts,
                    ReduceOp op) {
  const Blocks blocks = blocks_of(team, src, dst, parts);
  require_apart(src, dst);
  require_reducible(src.dtype, op);
  const int own = team.rank();
  team.collective(Call(Kind::kReduceScatter).on(src.dtype, parts).with(op), [&] {
    if (const auto shared = locate(team, src, src.nbytes()); shared.count) {
      reduce(readable(shared, blocks.start(own)), only(dst.bytes()), dst.nbytes(), src.dtype, op);
      return team.release_step();
    }
    exchange(team, blocks.largest(), each_block(src, blocks),
             [&](const cpu::Sources& sources, std::size_t offset, std::size_t limit) {
               if (offset >= blocks.bytes(own)) return;
               reduce(sources, only(dst.bytes() + offset), blocks.length(own, offset, limit),
                      src.dtype, op);
             });
  });
}

void all_to_all(Team& team, const Tensor& src, const Tensor& dst, const Counts& send_counts,
                const Counts& recv_counts, const std::optional<Call>& call) {
  const Blocks sent(team, src, send_counts), received(team, dst, recv_counts);
  require(src.dtype == dst.dtype && src.ndim > 0, "cannot exchange ", src, " for ", dst);
  require_apart(src, dst);
  team.collective(call ? *call : Call(Kind::kAllToAll).on_rows_of(src), [&] {
    const Delivery result(dst);
    const std::size_t largest = largest_agreed_count(team, send_counts, recv_counts);
    exchange(team, largest * size_of(src.dtype), each_block(src, sent),
             into_blocks(result, received));
  });
}

std::shared_ptr<Region> allocate(Team& team, const Tensor& like) {
  struct sysinfo host = {};
  sysinfo(&host);
  const std::size_t room = (host.totalram + host.totalswap) * host.mem_unit / team.size();
  require(like.nbytes() <= room, like, " for each of ", team.size(),
          " ranks is more memory than this host has");
  const std::size_t page = 4 * kKiB, part_bytes = (like.nbytes() / page + 1) * page;
  std::shared_ptr<Region> region;
  team.collective(Call(Kind::kEmpty).on(like), [&] {
    std::shared_ptr<Mapping> mapping;
    Ticket ticket;
    if (team.rank() == 0) {
      mapping = std::make_shared<Mapping>(part_bytes * team.size());
      ticket = mapping->ticket();
      std::memcpy(team.next_slot(), &ticket, sizeof ticket);
    }
    team.step();
    std::memcpy(&ticket, team.slot(0), sizeof ticket);
    std::exception_ptr failure;
    try {
      if (!mapping) mapping = std::make_shared<Mapping>(part_bytes * team.size(), ticket);
    } catch (const CommError&) {
      failure = std::current_exception();
    }
    team.step();  // every rank has used the ticket
    team.step();  // if rank 0's death made the ticket fail, this step names that as the cause
    if (failure) std::rethrow_exception(failure);
    mapping->close_descriptor();
    region = team.regions().add(mapping, part_bytes, team.rank());
  });
  return region;
}

}  // namespace tpcomm::shm
