// What is known to have happened before what.
//
// There are three records, cheapest first. A barrier among all the threads that are running is one time. mbarriers
// and barriers among fewer threads make vector clocks. Atomics and fences make facts, which also reach between clusters.
#pragma once
#include <utility>

#include "state.h"

namespace pt::host {

// ------------------------------------------------------------------ clocks

inline bool covers(const Clock& clock, Stamp stamp) {
  return stamp.agent < clock.size() && stamp.time < clock[stamp.agent];
}

inline void advance(Clock& clock, const Clock& other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (size_t agent = 0; agent < other.size(); ++agent) clock[agent] = std::max(clock[agent], other[agent]);
}

// Whether the running thread follows `other` without the help of atomics.
inline bool follows_in_cluster(Stamp other) {
  if (other.time < launch->cluster_start) return false;
  return other.time < launch->last_barrier || other.agent == self->agent ||
         (self->known.clock && covers(*self->known.clock, other));
}

// ------------------------------------------------------------------ facts

inline FactId join(FactId a, FactId b) {
  if (!a || !b || a == b) return a ? a : b;
  auto& facts = launch->facts;
  facts.push_back({std::max(facts[a].time, facts[b].time), 0, 0, -1, {a, b}});
  return facts.size() - 1;
}

// Facts form a graph rather than vector clocks, which would grow with the square of the grid in a chained scan.
__attribute__((noinline)) inline bool is_acquired(Stamp stamp) {
  static std::vector<FactId> pending;
  pending.assign(1, self->known.facts);
  const unsigned visit = ++launch->visit;
  for (size_t next = 0; next < pending.size(); ++next) {
    Fact& fact = launch->facts[pending[next]];
    if (fact.time < stamp.time || fact.visit == visit) continue;
    fact.visit = visit;
    if (stamp.time >= fact.cluster_start &&
        (stamp.time < fact.barrier || stamp.agent == fact.agent || (fact.clock && covers(*fact.clock, stamp))))
      return true;
    pending.insert(pending.end(), fact.parents, fact.parents + 2);
  }
  return false;
}

template <class Map, class Key> FactId published_at(const Map& released, Key key) {
  const auto found = released.empty() ? released.end() : released.find(key);
  return found == released.end() ? 0 : found->second;
}

// Add to `facts` what has been released to the running thread at an address.
inline void take_released(FactId& facts, const char* at) {
  facts = join(facts, published_at(launch->released_in_block, std::pair(at, self->block)));
  facts = join(facts, published_at(launch->released, at));
}

inline void acquire_from(const char* at) {
  const FactId found = published_at(launch->released, at);
  if (found == self->last_acquired && launch->released_in_block.empty()) return;
  self->last_acquired = found;
  take_released(self->known.facts, at);
}

// The running thread's past, with another fact.
inline FactId past_and(FactId other) {
  launch->facts.push_back({launch->now++, launch->cluster_start, launch->last_barrier, self->agent,
                           {self->known.facts, other}, 0, self->known.clock});
  return launch->facts.size() - 1;
}

inline void release_to(const char* at) {
  FactId& published = launch->released[at];
  published = past_and(published);
}

// A fence acquires what the thread's relaxed reads have seen, and makes releases of its later relaxed writes.
void fence(bool in_block) {
  MachineCall call;
  self->known.facts = join(self->known.facts, std::exchange(self->fences.observed, 0));
  (in_block ? self->fences.in_block : self->fences.in_grid) = past_and(0);
}

void note_for_fences(const char* at, bool reads, bool writes) {
  MachineCall call;
  auto& fences = self->fences;
  if (reads) take_released(fences.observed, at);
  if (!reads) launch->released_in_block.erase({at, self->block});
  const auto publish = [](FactId& published, FactId past) { published = join(published, past); };
  if (writes && fences.in_grid) publish(launch->released[at], fences.in_grid);
  if (writes && fences.in_block) publish(launch->released_in_block[{at, self->block}], fences.in_block);
}

// ------------------------------------------------------------------ passing knowledge on

inline bool operator==(const Knowledge& a, const Knowledge& b) { return a.facts == b.facts && a.clock == b.clock; }

// Add what `agent` has done so far.
inline void gather(Gathering& gathering, int agent) {
  if (gathering.clock.size() <= (size_t)agent) gathering.clock.resize(agent + 1);
  gathering.clock[agent] = ++launch->now;
}

inline void gather(Gathering& gathering, const Thread& thread) {
  gather(gathering, thread.agent);
  if (thread.known == gathering.last_added) return;
  if (thread.known.clock) advance(gathering.clock, *thread.known.clock);
  gathering.facts = join(gathering.facts, thread.known.facts);
  gathering.last_added = thread.known;
}

inline Knowledge knowledge_of(const Gathering& gathering) {
  return {gathering.facts, std::make_shared<const Clock>(gathering.clock)};
}

// Neighbouring threads mostly know and learn the same, so the last result is kept.
inline void learn(Thread& thread, const Knowledge& news) {
  if (!news.clock) return;
  auto& last = launch->last_merge;
  if (!(last.a == thread.known && last.b == news)) {
    Clock clock = *news.clock;
    if (thread.known.clock) advance(clock, *thread.known.clock);
    const FactId facts = join(thread.known.facts, news.facts);
    last = {thread.known, news, {facts, std::make_shared<const Clock>(std::move(clock))}};
  }
  thread.known = last.both;
}

// Each of these threads now follows all that any of them has done or followed.
inline void share_pasts(const std::vector<Thread*>& threads) {
  Gathering gathering;
  for (const Thread* thread : threads) gather(gathering, *thread);
  const Knowledge all = knowledge_of(gathering);
  for (Thread* thread : threads) thread->known = all;
}

// The same for a block that is alone in its cluster.
inline void begin_epoch(Block& block) {
  FactId facts = 0, previous = 0;
  for (const Thread& thread : block.threads)
    if (thread.known.facts != previous) facts = join(facts, previous = thread.known.facts);
  for (Thread& thread : block.threads) thread.known = {facts};
  launch->last_barrier = ++launch->now;
  if (!launch->twin_writes.empty()) launch->twin_writes = {};
}

}  // namespace pt::host
