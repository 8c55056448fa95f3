// What the blocks of a cluster do together: their barrier, and writes to each other's shared memory.
#pragma once
#include "barriers.h"

namespace pt::host {

// Threads that have exited are not waited for.
bool try_to_end_cluster_barrier() {
  auto& phase = launch->cluster_phase;
  if (!phase.arrived || phase.arrived < launch->live_threads) return false;
  for (const Block& block : launch->blocks)
    for (const Thread& thread : block.threads) {
      const bool is_live = warp_of(thread).live >> thread.id % warp_size & 1;
      if (is_live && !(thread.has_arrived_in_cluster && thread.cluster_phase == phase.number)) return false;
    }
  phase = {phase.number + 1, 0, {}, knowledge_of(phase.arrivals)};
  for (Thread* thread : launch->cluster_barrier.waiting) wake(*thread);
  launch->cluster_barrier.waiting.clear();
  note_progress();
  return true;
}

void cluster_arrive(bool relaxed) {
  MachineCall call;
  auto& phase = launch->cluster_phase;
  if (self->has_arrived_in_cluster)
    fault(0, "divergent barrier: %s arrives at the cluster's barrier again, with no wait since it last did", me());
  self->has_arrived_in_cluster = true;
  self->cluster_phase = phase.number;
  if (!relaxed) gather(phase.arrivals, *self);
  ++phase.arrived;
  try_to_end_cluster_barrier();
}

void cluster_wait() {
  MachineCall call;
  const auto& phase = launch->cluster_phase;
  if (!self->has_arrived_in_cluster)
    fault(0, "divergent barrier: %s waits at the cluster's barrier, where it has not arrived", me());
  if (self->cluster_phase == phase.number) {
    launch->cluster_barrier.waiting.push_back(self);
    wait(Status::in_meeting);
  } else {
    give_way();
  }
  self->has_arrived_in_cluster = false;
  learn(*self, phase.ended);  // the next phase cannot end without this thread
}

void sync_cluster() {
  cluster_arrive(false);
  cluster_wait();
}

void copy_to_block(Area* to_area, char* to, Area* from_area, const char* from, int bytes, int rank) {
  MachineCall call;
  check_scope(to_area, Scope::shared, "the destination of a copy to another block");
  const Place place = at_rank(to_area, to, rank);
  check_read(from_area, from, bytes, plain);
  checked_write(place.area, place.at, bytes, from);
  if (rank != self->block->rank) launch->blocks[rank].remote_arrivals[self->agent] = stamp_now();
}

void send_to_block(Area* to_area, char* to, const void* value, int bytes, Area* barrier_area, char* at, int rank) {
  MachineCall call;
  check_scope(to_area, Scope::shared, "the destination of a value for another block");
  const Place place = at_rank(to_area, to, rank);
  checked_write(place.area, place.at, bytes, value);
  MBarrier& barrier = reach_mbarrier(barrier_area, at, rank, false);
  gather(barrier.arrivals, *self);
  barrier.expected_bytes -= bytes;
  check_bytes(barrier);
  try_to_end_phase(barrier);
}

}  // namespace pt::host
