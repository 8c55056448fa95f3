// What must hold when a thread exits and when a cluster can go no further: nothing in flight, and nobody waiting.
#pragma once
#include "barriers.h"
#include "cooperative.h"
#include "lanes.h"

namespace pt::host {

// ------------------------------------------------------------------ exits

[[noreturn]] inline void fault_exit(SiteId site, const char* what) {
  self->site = site;
  fault(0, "early exit: %s exits while %s", me(), what);
}

void leave() {
  if (!self->copies.empty()) fault_exit(self->copies[0].site, "an asynchronous copy is in flight");
  if (!self->wgmmas.empty()) fault_exit(self->wgmmas[0].read->site, "a wgmma is in flight");
  for (const Store& store : self->stores)
    if (!store.read->finished) fault_exit(store.transfer.site, "a TMA store may still be reading shared memory");
  self->stores.clear();
  warp_of(*self).live &= ~(1u << self->id % warp_size);
  --launch->live_threads;
  resume_warp();
  try_to_end_cluster_barrier();
}

inline void check_block_exit(Block& block) {
  for (const auto& [agent, arrival] : block.remote_arrivals) {
    bool seen = false;
    for (const Thread& thread : block.threads) seen |= thread.known.clock && covers(*thread.known.clock, arrival);
    if (seen) continue;
    self = &thread_of(agent);
    self->site = arrival.site;
    fault(0, "early exit: %s uses an mbarrier of %s, which may have exited: it waits neither for that nor for the "
          "cluster", me(), block_name(block.rank, launch->now));
  }
  for (int id = 0; id < launch->request.threads; id += warp_size) {
    self = &block.threads[id];
    const auto& steps = block.steps[id / warpgroup_size];
    if (warp_of(*self).steps == steps.size()) continue;
    const GroupStep& missed = steps[warp_of(*self).steps];
    self->site = missed.site;
    fault(0, "divergent warp operation: %s never reaches %s that others of its warpgroup ran", me(),
          name_of(missed.op));
  }
}

// ------------------------------------------------------------------ deadlocks

inline bool is_among(const std::vector<Thread*>& threads, const Thread& thread) {
  return std::find(threads.begin(), threads.end(), &thread) != threads.end();
}

inline const char* what_holds_up(const Thread& thread) {
  const Block& block = *thread.block;
  for (const MBarrier& barrier : launch->mbarriers)
    if (is_among(barrier.waiting, thread))
      return text("phase %u of %s, which has %d of %d arrivals and %lld of %lld bytes", barrier.phase, name_of(barrier),
                  barrier.count - barrier.missing, barrier.count, barrier.coming_bytes, barrier.expected_bytes);
  for (int id = 0; id < 16; ++id)
    if (const Meeting& named = block.named_barriers[id]; is_among(named.waiting, thread))
      return text("named barrier %d, which has %zu of %d threads", id,
                  named.warps ? (size_t)named.arrived : named.waiting.size(),
                  named.expected);
  switch (thread.status) {
    case Status::in_meeting:
      return text("the cluster's barrier, which has %zu of %d threads", launch->cluster_barrier.waiting.size(),
                  launch->live_threads);
    case Status::at_barrier:
      return text("the block's barrier, which has %d of %d threads", block.at_barrier, launch->request.threads);
    default:
      if (thread.status == Status::in_warp && thread.offer.op != WarpOp::setmaxnreg)
        return text("the rest of the warp, in %s", name_of(thread.offer.op));
      return text("%d registers each, when the block has %d to spare in all", thread.offer.operand,
                  block.spare_registers);
  }
}

// One line for each run of threads that wait for the same thing.
[[noreturn]] inline void fault_deadlock() {
  static std::string lines, last;  // a fault runs no destructors
  lines.clear();
  const auto state = [](const Thread& thread) {
    if (thread.status == Status::exited) return "exited";
    return text("at line %d, waiting for %s", launch->sites[thread.site].line, what_holds_up(thread));
  };
  for (const Block& block : launch->blocks)
    for (int first = 0, end = 1; first < launch->request.threads; first = end++) {
      last = state(block.threads[first]);
      while (end < launch->request.threads && last == state(block.threads[end])) ++end;
      const char* who = end - first > 1 ? text("threads %d to %d", first, end - 1) : text("thread %d", first);
      lines += text("\n  %s of %s: %s", who, block_name(block.rank, launch->now), last.c_str());
    }
  fault(0, "deadlock: no thread can go on%s", lines.c_str());
}

[[noreturn]] inline void fault_stuck_warp() {
  const Offer& offer = self->offer;
  const Thread* absent = self;
  for (int lane = 0; lane < warp_size; ++lane) {
    if (!((offer.mask & warp_of(*self).live) >> lane & 1)) continue;
    const Thread& other = lanes_of(*self)[lane];
    if (other.status != Status::in_warp || other.offer.op != offer.op || other.offer.mask != offer.mask ||
        other.offer.place != offer.place)
      absent = &other;
  }
  fault(absent->site, "divergent warp operation: %s waits in %s for thread %d, which waits %s", me(), name_of(offer.op),
        absent->id, absent->status == Status::at_barrier ? "at a barrier" : "in another warp operation");
}

[[noreturn]] inline void fault_stuck() {
  for (Status status : {Status::needs_registers, Status::in_phase, Status::in_meeting})
    if (Thread* thread = find_thread(status)) self = thread, fault_deadlock();
  if (Thread* thread = find_thread(Status::in_warp)) self = thread, fault_stuck_warp();
  self = find_thread(Status::at_barrier);
  const Thread* exited = self->block->threads.data();
  while (exited->status != Status::exited) ++exited;
  fault(0, "divergent barrier: %s waits here, but thread %d has exited; %d of %d threads arrive", me(), exited->id,
        self->block->at_barrier, launch->request.threads);
}

void check_cluster_end() {
  if (launch->live_threads) fault_stuck();
  for (const MBarrier& barrier : launch->mbarriers) {
    if (barrier.loads.empty()) continue;
    self->site = barrier.loads[0].site;
    fault(0, "early exit: %s exits while a TMA load is in flight: no thread waits for phase %u of %s",
          block_name((barrier.at - shared_pool) / max_shared_bytes, launch->now), barrier.phase, name_of(barrier));
  }
  for (Block& block : launch->blocks) check_block_exit(block);
}

}  // namespace pt::host
