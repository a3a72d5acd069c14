// Collectives and messages over shared memory. Each checks its arguments, throwing
// std::invalid_argument before it communicates.
#pragma once

#include "cpu/shm/team.h"

namespace tpcomm::shm {

void barrier(Team& team);
void all_reduce(Team& team, const Tensor& src, const Tensor& dst, ReduceOp op);
void broadcast(Team& team, const Tensor& x, int root);

// The whole tensor's memory holds the parts one after another.
void all_gather(Team& team, const Tensor& src, const Tensor& dst, const Parts& parts);
void reduce_scatter(Team& team, const Tensor& src, const Tensor& dst, const Parts& parts,
                    ReduceOp op);

// The ranks compare `call`, or by default the shape of a row of `src`.
void all_to_all(Team& team, const Tensor& src, const Tensor& dst, const Counts& send_counts,
                const Counts& recv_counts, const std::optional<Call>& call = std::nullopt);

// A send returns once its last parcel is in the mailbox.
void send(Team& team, const Tensor& x, int dst, int tag = 0);
void recv(Team& team, const Tensor& x, int src, int tag = 0);
bool wait_for_message(Team& team, int src, double seconds);  // see Team::poll

// A new region in which each rank has room for a tensor like `like`, whose data is not used.
std::shared_ptr<Region> allocate(Team& team, const Tensor& like);

// A barrier that also compares `call`, which the caller carries out itself.
void agree(Team& team, const Call& call);

}  // namespace tpcomm::shm
