// What a program's own per-thread code waits at: some lanes of a warp, or a named barrier among whole warps.
#pragma once
#include "barriers.h"
#include "warps.h"

namespace pt::host {

void sync_lanes(unsigned mask) {
  MachineCall call;
  meet(WarpOp::sync, mask, 0, 0, 0, warp_size);
}

// The lanes of `mask` that are here, and those among them that offer these bits.
inline std::pair<unsigned, unsigned> compare_lanes(unsigned mask, u64 bits) {
  memcpy(self->offer.words, &bits, sizeof bits);
  meet(WarpOp::ballot, mask, self->site, 1, 0, warp_size);
  const unsigned present = self->offer.result;
  unsigned alike = 0;
  for (int lane = 0; lane < warp_size; ++lane)
    if (present >> lane & 1 && !memcmp(lanes_of(*self)[lane].offer.words, &bits, sizeof bits)) alike |= 1u << lane;
  meet(WarpOp::ballot, mask, self->site, 1, 0, warp_size);  // so that no lane makes its next offer meanwhile
  return {present, alike};
}

unsigned match_any(unsigned mask, u64 bits) {
  MachineCall call;
  return compare_lanes(mask, bits).second;
}

// One lane does this for its warp.
inline void arrive_as_warp(int id, int threads, bool waits) {
  if (id < 0 || id > 15 || threads < 1 || threads % warp_size)
    fault(0, "barrier misuse: %s asks for named barrier %d with %d threads; the id must be 0 to 15, and the count a "
          "positive multiple of 32", me(), id, threads);
  Meeting& named = self->block->named_barriers[id];
  const unsigned warp = 1u << self->id / warp_size;
  if (named.warps && named.expected != threads)
    fault(0, "barrier misuse: %s takes a named barrier to be for %d threads, and an earlier warp for %d", me(), threads,
          named.expected);
  // The hardware counts arrivals, so a warp may arrive for a partner that has not started, and then wait itself.
  if (named.warps & warp && !waits)
    fault(0, "barrier misuse: the warp of %s arrives at a named barrier again before the others have come", me());
  named.expected = threads;
  named.warps |= warp, named.arrived += warp_size;
  gather(named.arrivals, *self);
  if (waits) named.waiting.push_back(self);
  if (named.arrived < threads) return waits ? wait(Status::in_meeting) : void();
  const Knowledge all = knowledge_of(named.arrivals);
  for (Thread* thread : named.waiting) {
    learn(*thread, all);
    if (thread != self) wake(*thread);
  }
  named = {};
  give_way();
}

void arrive_named(int id, int threads, bool waits) {
  MachineCall call;
  const auto [present, alike] = compare_lanes(full_warp, (u64)id << 32 | (unsigned)threads);
  if (present != alike) fault(0, "barrier misuse: the lanes of the warp of %s name different barriers or counts", me());
  meet(WarpOp::sync, full_warp, self->site, 0, 0, warp_size);
  if (self->id % warp_size == __builtin_ctz(present)) arrive_as_warp(id, threads, waits);
  meet(WarpOp::sync, full_warp, self->site, 0, 0, warp_size);
}

}  // namespace pt::host
