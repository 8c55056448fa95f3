// Barriers: for a block or some of its warps, and mbarriers.
#pragma once
#include "memory.h"

namespace pt::host {

// ------------------------------------------------------------------ barriers at which all wait

void barrier(int id) {
  MachineCall call;
  Block& block = *self->block;
  if (block.at_barrier && id != block.barrier_id)
    for (const Thread& other : block.threads)
      if (other.status == Status::at_barrier)
        fault(other.site, "divergent barrier: %s reaches one barrier while thread %d waits at another", me(), other.id);
  block.barrier_id = id;
  if (++block.at_barrier < launch->request.threads) return wait(Status::at_barrier);
  block.at_barrier = 0;
  if (launch->request.cluster == 1) {
    begin_epoch(block);
  } else {
    std::vector<Thread*> all;
    for (Thread& thread : block.threads) all.push_back(&thread);
    share_pasts(all);
  }
  for (Thread& thread : block.threads)
    if (&thread != self) wake(thread);
  give_way();
}

inline void end_meeting(Meeting& meeting) {
  share_pasts(meeting.waiting);
  for (Thread* thread : meeting.waiting) wake(*thread);
  meeting.waiting.clear();
}

// The hardware counts warps, not threads.
inline void check_whole_warps(const Meeting& named, int id) {
  unsigned lanes[max_threads / warp_size] = {};
  for (const Thread* thread : named.waiting) lanes[thread->id / warp_size] |= 1u << thread->id % warp_size;
  for (Thread* thread : named.waiting)
    if (lanes[thread->id / warp_size] != ~0u) {
      self = thread;
      fault(0, "divergent barrier: named barrier %d is for %d threads, but more use it, or only part of the warp of %s",
            id, named.expected, me());
    }
}

void sync_named(int id, int threads) {
  MachineCall call;
  Meeting& named = self->block->named_barriers[id];
  if (!named.waiting.empty() && named.expected != threads)
    fault(named.waiting[0]->site,
          "divergent barrier: %s takes named barrier %d to be for %d threads, and thread %d for %d",
          me(), id, threads, named.waiting[0]->id, named.expected);
  named.expected = threads;
  named.waiting.push_back(self);
  if ((int)named.waiting.size() < threads) return wait(Status::in_meeting);
  check_whole_warps(named, id);
  end_meeting(named);
  wait(Status::running);
}

bool try_to_end_cluster_barrier();

// ------------------------------------------------------------------ mbarriers

// The 8 bytes hold a mark and an index into Launch::mbarriers. Every use reads them, so the ordinary
// checks see an mbarrier that is used before its initialisation is known, or that is overwritten.
constexpr u64 mbarrier_mark = 0x6d626172ull << 32;
constexpr int mbarrier_limit = 1 << 20;  // of arrivals and of bytes

void land(const Transfer& load);

inline const char* name_of(const MBarrier& barrier) {
  return text("mbarrier %d of %s", (int)(barrier.at - barrier.area->begin) / 8, ((Buffer*)barrier.area)->name.c_str());
}

inline MBarrier& find_mbarrier(Area* area, const char* at) {
  check_scope(area, Scope::shared, "an mbarrier");
  check_read(area, at, 8, plain);
  const u64 index = *(const u64*)at ^ mbarrier_mark;
  if (index >= launch->mbarriers.size() || launch->mbarriers[index].at != at)
    fault(0, "mbarrier misuse: %s takes %s for an mbarrier, but it holds other data", me(), describe(area, at));
  return launch->mbarriers[index];
}

struct Place {
  Area* area;
  char* at;
};

inline Place at_rank(Area* area, char* at, int rank) {
  if (rank < 0 || rank >= launch->request.cluster)
    fault(0, "out-of-range access: %s names rank %d in a cluster of %d", me(), rank, launch->request.cluster);
  Tile& peer = ((Tile*)area)->declaration->tiles[rank];
  return {&peer, peer.begin + (at - area->begin)};
}

// An mbarrier that TMA or another block is going to arrive at or bring bytes to.
inline MBarrier& reach_mbarrier(Area* area, char* at, int rank, bool by_tma) {
  check_scope(area, Scope::shared, "an mbarrier");
  const Place place = at_rank(area, at, rank);
  MBarrier& barrier = find_mbarrier(place.area, place.at);
  const bool remote = rank != self->block->rank;
  if ((remote || by_tma) && !barrier.published)
    fault(barrier.made.site,
          "missing fence: %s reaches %s %s, but no fence_mbarrier_init followed its mbarrier_init", me(),
          name_of(barrier), by_tma ? "by TMA" : "from another block");
  if (remote) launch->blocks[rank].remote_arrivals[self->agent] = stamp_now();
  return barrier;
}

inline void observe(MBarrier& barrier, Thread& thread) {
  learn(thread, barrier.ended);
  barrier.observers.push_back({launch->now, (unsigned)thread.agent, plain, thread.site});
  launch->delayed.push_back(&thread);
}

// A wait knows a phase only by its parity, so one that could be overtaken by the next phase could hang.
// The lanes of a warp wait together.
inline void check_observers(const MBarrier& barrier) {
  std::unordered_set<const Warp*> safe;
  const Warp* last = nullptr;
  for (const Stamp& wait : barrier.observers)
    if (wait.time < launch->last_barrier || covers(barrier.arrivals.clock, wait))
      if (const Warp* warp = &warp_of(thread_of(wait.agent)); warp != last) safe.insert(last = warp);
  for (const Stamp& wait : barrier.observers)
    if (!safe.count(&warp_of(thread_of(wait.agent))))
      fault(wait.site,
            "mbarrier misuse: phase %u of %s can end before %s has seen the end of the phase before it, and then that "
            "wait would hang. Something that ends the phase must follow the wait",
            barrier.phase, name_of(barrier), agent_name(wait.agent));
}

inline void end_phase(MBarrier& barrier) {
  check_observers(barrier);
  barrier.observers.clear();
  barrier.ended = knowledge_of(barrier.arrivals);
  barrier.missing = barrier.count;
  ++barrier.phase;
  for (Thread* thread : barrier.waiting) observe(barrier, *thread);
  barrier.waiting.clear();
  note_progress();
}

// A phase that has copies to wait for ends in `land_loads`.
inline void try_to_end_phase(MBarrier& barrier) {
  if (!barrier.missing && !barrier.expected_bytes && barrier.copiers.empty()) end_phase(barrier);
}

inline void check_bytes(const MBarrier& barrier) {
  if (!barrier.missing && barrier.coming_bytes > barrier.expected_bytes)
    fault(barrier.loads.empty() ? 0 : barrier.loads.back().site,
          "mbarrier misuse: phase %u of %s has all its arrivals and expects %lld bytes, but TMA loads bring %lld",
          barrier.phase, name_of(barrier), barrier.expected_bytes, barrier.coming_bytes);
}

// Loads land as late as they can: when a thread waits for their phase. So whatever follows that thread follows them.
void land_loads() {
  static Thread tma;
  Thread* const running = self;
  for (MBarrier& barrier : launch->mbarriers) {
    if (barrier.waiting.empty() || barrier.missing || barrier.coming_bytes != barrier.expected_bytes) continue;
    for (const auto& [copier, count] : barrier.copiers) {
      self = copier;
      land_copies([count = count](const AsyncCopy& copy) { return copy.number < count; });
      gather(barrier.arrivals, copier->agent);
    }
    barrier.copiers.clear();
    tma.agent = barrier.agent;
    tma.known = knowledge_of(barrier.arrivals);
    self = &tma;
    for (const Transfer& load : barrier.loads) land(load);
    barrier.loads.clear();
    barrier.coming_bytes = barrier.expected_bytes = 0;
    gather(barrier.arrivals, barrier.agent);
    end_phase(barrier);
  }
  self = running;
}

void mbarrier_init(Area* area, char* at, int arrivals) {
  MachineCall call;
  check_scope(area, Scope::shared, "an mbarrier");
  if (arrivals < 1 || arrivals >= mbarrier_limit)
    fault(0, "mbarrier misuse: %s asks for %d arrivals; the limits are 1 and %d", me(), arrivals, mbarrier_limit - 1);
  for (const MBarrier& known : launch->mbarriers)
    if (known.at == at) fault(known.made.site, "mbarrier misuse: %s initialises %s again", me(), name_of(known));
  const int index = launch->mbarriers.size(), agent = launch->thread_count + index;
  if (agent >> agent_bits) fault(0, "the emulator cannot track more than %d mbarriers in this cluster", index);
  const u64 word = mbarrier_mark | index;
  checked_write(area, at, 8, &word);
  launch->mbarriers.push_back({area, at, stamp_now(), agent, arrivals, arrivals});
}

void fence_mbarrier_init() {
  for (MBarrier& barrier : launch->mbarriers) barrier.published |= barrier.made.agent == self->agent;
}

void mbarrier_expect_tx(Area* area, char* at, int bytes) {
  MachineCall call;
  MBarrier& barrier = find_mbarrier(area, at);
  if (!barrier.missing)
    fault(0, "mbarrier misuse: %s adds bytes to phase %u of %s after its last arrival, so it may have ended", me(),
          barrier.phase, name_of(barrier));
  barrier.expected_bytes += bytes;
  if (bytes < 0 || barrier.expected_bytes >= mbarrier_limit)
    fault(0, "mbarrier misuse: %s makes %s expect %d more bytes; a phase counts 0 to %d", me(), name_of(barrier), bytes,
          mbarrier_limit - 1);
}

void mbarrier_arrive(Area* area, char* at, const int* rank) {
  MachineCall call;
  MBarrier& barrier = reach_mbarrier(area, at, rank ? *rank : self->block->rank, false);
  if (!barrier.missing)
    fault(0, "mbarrier misuse: %s arrives at %s, whose phase %u has had all its %d arrivals and may not have ended",
          me(), name_of(barrier), barrier.phase, barrier.count);
  gather(barrier.arrivals, *self);
  --barrier.missing;
  check_bytes(barrier);
  try_to_end_phase(barrier);
}

void mbarrier_complete_tx(Area* area, char* at, int bytes) {
  MachineCall call;
  MBarrier& barrier = find_mbarrier(area, at);
  gather(barrier.arrivals, *self);
  barrier.expected_bytes -= bytes;
  check_bytes(barrier);
  try_to_end_phase(barrier);
}

void mbarrier_track_copies(Area* area, char* at, bool arrives) {
  {
    MachineCall call;
    MBarrier& barrier = find_mbarrier(area, at);
    if (!arrives && !barrier.missing)
      fault(0, "mbarrier misuse: %s adds its copies to phase %u of %s after its last arrival, so it may have ended",
            me(), barrier.phase, name_of(barrier));
    barrier.copiers.push_back({self, self->copies_started});
    self->hands_over_copies = true;
  }
  if (arrives) mbarrier_arrive(area, at);
}

void mbarrier_wait(Area* area, char* at, int parity) {
  MachineCall call;
  MBarrier& barrier = find_mbarrier(area, at);
  if (parity & ~1) fault(0, "mbarrier misuse: %s waits for parity %d, which is neither 0 nor 1", me(), parity);
  barrier.phase % 2 == parity ? barrier.waiting.push_back(self) : observe(barrier, *self);
  wait(Status::in_phase);
}

}  // namespace pt::host
