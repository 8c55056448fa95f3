// Finding data races: accesses to one byte by two threads, not both reads or atomics, that nothing orders.
//
// The verdict rests on the order of order.h alone, so it does not depend on which thread happened to run first.
#pragma once
#include "scheduler.h"

namespace pt::host {

// ------------------------------------------------------------------ cells

template <class T> void split(std::vector<T>& cells, int shift) {
  cells.resize(cells.size() << shift);
  for (size_t i = cells.size(); i--;) cells[i] = cells[i >> shift];
}

__attribute__((noinline)) inline void refine(std::unique_ptr<Page>& page, int cell_shift) {
  if (!page) page = std::make_unique<Page>();
  const int shift = page->cell_shift - cell_shift;
  split(page->writes, shift);
  split(page->reads, shift);
  split(page->updates, shift);
  split(page->owners, shift);
  page->cell_shift = cell_shift;
}

// One aligned access by the running thread, to be checked against the history of its bytes and added to it.
class Access {
 public:
  Access(Area* area, const char* at, int bytes, Kind kind)
      : buffer(*(Buffer*)area),
        at(at),
        stamp(stamp_now(kind)),
        oldest(area->scope == Scope::shared ? launch->cluster_start : 1) {
    auto& slot = buffer.pages[(size_t)at / page_bytes - buffer.first_page];
    if (!slot || bytes < 1 << slot->cell_shift) refine(slot, __builtin_ctz(bytes));
    page = slot.get();
    first = (size_t)at % page_bytes >> page->cell_shift;
    end = first + (bytes >> page->cell_shift);
  }

  void read() {
    Pair* reads = cells(page->reads);
    for (size_t cell = first; cell < end; ++cell) {
      if (!page->writes.empty()) check_writes(page->writes[cell], cell, "reads");
      if (stamp.kind == plain && !page->updates.empty()) check(page->updates[cell], cell, "reads", "updated");
      record(reads[cell]);
    }
  }

  // A read by a TMA store or wgmma, which `async_readers` remembers instead.
  void read_async() const {
    for (size_t cell = first; cell < end; ++cell) {
      if (!page->writes.empty()) {
        check_writes(page->writes[cell], cell, "reads");
        if (!is_fenced(page->writes[cell].second, false)) check_fenced(page->writes[cell].first, cell);
      }
      if (page->updates.empty()) continue;
      check(page->updates[cell], cell, "reads", "updated");
      for (const Stamp& update : {page->updates[cell].first, page->updates[cell].second}) check_fenced(update, cell);
    }
  }

  void update() {
    Pair* updates = cells(page->updates);
    for (size_t cell = first; cell < end; ++cell) {
      if (!page->writes.empty()) check_writes(page->writes[cell], cell, "updates");
      if (!page->reads.empty()) check(page->reads[cell], cell, "updates", "read");
      record(updates[cell]);
    }
    claim();
  }

  // Call it before storing `value`, which is null for a copy that is only starting.
  // The writes in a cell are always of one value, since threads that agree do not race.
  void write(const char* value) {
    Pair* writes = cells(page->writes);
    for (size_t cell = first; cell < end; ++cell) {
      Pair& last = writes[cell];
      check_landed(last.first, cell, "writes");
      if (!page->updates.empty() && page->updates[cell].first.time) {
        check(page->updates[cell], cell, "writes", "updated");
        launch->released.erase(address(cell));
      }
      if (is_past(last.first) && is_past(last.second)) {
        if (!page->reads.empty()) check(page->reads[cell], cell, "writes", "read");
        last = {stamp, {}};
      } else if (value && !memcmp(address(cell), value + (address(cell) - at), 1 << page->cell_shift)) {
        if (last.second.time >= launch->last_barrier)
          launch->twin_writes[twin_key(address(cell), last.second.agent)] = last.second.time;
        last.second = stamp;
      } else {
        check(last, cell, "writes", "wrote");
      }
    }
    claim();
  }

  // The start of a TMA load. The threads' own accesses come before it only by way of their proxy fences.
  void write_async() {
    std::vector<Stamp> earlier;
    for (const auto* history : {&page->reads, &page->writes, &page->updates})
      for (size_t cell = first; cell < end && !history->empty(); ++cell)
        for (const Stamp& other : {(*history)[cell].first, (*history)[cell].second})
          if (!is_fenced(other, true)) earlier.push_back(other);
    write(nullptr);  // a race is the worse fault, so it is reported first
    if (!earlier.empty())
      fault(earlier[0].site,
            "missing fence: %s starts a TMA load over %s, which %s has used. Each reader and writer must run "
            "fence_proxy_async after its access and before the barrier",
            me(), describe(&buffer, at), agent_name(earlier[0].agent));
  }

  // The end of the copy that `write` began.
  void land() {
    for (size_t cell = first; cell < end; ++cell) page->writes[cell] = {stamp, {}};
  }

  // Shared memory only: whether this life of this tile has written every byte.
  bool is_initialised() const {
    if (((Tile&)buffer).exposed) return true;
    if (page->owners.empty()) return false;
    const unsigned tile = owner();
    for (size_t cell = first; cell < end; ++cell) {
      const Time written = page->writes.empty() ? 0 : page->writes[cell].first.time;
      const Time updated = page->updates.empty() ? 0 : page->updates[cell].first.time;
      if (page->owners[cell] != tile || std::max(written, updated) < launch->birth) return false;
    }
    return true;
  }

 private:
  Buffer& buffer;
  const char* at;
  Stamp stamp;
  Time oldest;  // shared memory starts afresh in each block
  Page* page;
  size_t first, end;

  template <class T> T* cells(std::vector<T>& list) {
    if (list.empty()) list.resize(page_bytes >> page->cell_shift);
    return list.data();
  }

  const char* address(size_t cell) const { return at + ((cell - first) << page->cell_shift); }
  static u64 twin_key(const char* at, unsigned agent) { return (u64)at << agent_bits | agent; }

  unsigned owner() const {
    const Declaration& declaration = *((Tile&)buffer).declaration;
    return declaration.number << 16 | declaration.life[self->agent];
  }

  void claim() {
    if (buffer.scope != Scope::shared) return;
    std::fill_n(cells(page->owners) + first, end - first, owner());
    if (!launch->async_readers.empty()) check_async_readers();
  }

  bool is_past_in_cluster(Stamp other) const { return other.time < oldest || follows_in_cluster(other); }
  bool is_past(Stamp other) const { return is_past_in_cluster(other) || (self->known.facts && is_acquired(other)); }

  // Whether TMA and wgmma come after an access. They follow a TMA load without a fence.
  bool is_fenced(Stamp access, bool if_none) const {
    if (access.time < oldest) return if_none;
    if (access.agent >= launch->thread_count) return true;
    const Thread& other = thread_of(access.agent);
    const auto& fences = other.proxy_fences;
    const auto next = std::lower_bound(fences.begin(), fences.end(), access.time);
    if (next != fences.end() && is_past({*next, access.agent})) return true;
    // The writer cannot fence a tracked cp.async, or a write to another block. Any thread on the way here does.
    if (!other.hands_over_copies && other.block == self->block) return false;
    const auto relays = [&](const Thread& thread) {
      const auto first = std::partition_point(thread.fenced.begin(), thread.fenced.end(), [&](const Past& past) {
        return access.time >= past.barrier && !(past.clock && covers(*past.clock, access));
      });
      return first != thread.fenced.end() &&
             is_past({thread.proxy_fences[first - thread.fenced.begin()], (unsigned)thread.agent});
    };
    return relays(*self) || std::any_of(self->block->threads.begin(), self->block->threads.end(), relays);
  }

  void check_fenced(Stamp write, size_t cell) const {
    if (!is_fenced(write, true))
      fault(write.site,
            "missing fence: %s starts a TMA store or wgmma that reads %s, which %s wrote. Each writer must run "
            "fence_proxy_async after its write and before the barrier",
            me(), describe(&buffer, address(cell)), agent_name(write.agent));
  }

  __attribute__((noinline)) void check_async_readers() const {
    for (const AsyncRead* read : launch->async_readers[(at - shared_pool) / 16]) {
      bool covered = false;
      for (unsigned lane = 0; read->finished && !covered && lane < read->lanes; ++lane)
        covered = is_past({read->finished, read->agent + lane});
      if (!covered)
        fault(read->site, "data race: %s writes %s, which %s %s may still be reading: %s", me(), describe(&buffer, at),
              read->lanes == 1 ? "a TMA store by" : "a wgmma by the warp of", agent_name(read->agent),
              read->finished ? "nothing orders this after the wait for it" : "no wait has covered it");
    }
  }

  // An access stands in for any that it is known to follow.
  void record(Pair& pair) const {
    const bool replaces = is_past_in_cluster(pair.first) && (stamp.kind <= pair.first.kind || pair.first.time < oldest);
    (replaces ? pair.first : pair.second) = stamp;
  }

  void check(const Pair& pair, size_t cell, const char* verb, const char* other_verb) const {
    for (const Stamp& other : {pair.first, pair.second})
      if (!is_past(other) && !(stamp.kind == atomic && other.kind == atomic)) race(other, cell, verb, other_verb);
  }

  void check_landed(Stamp last, size_t cell, const char* verb) const {
    if (last.kind == in_flight)
      fault(last.site, "data race: %s %s %s while an asynchronous copy by %s is writing it", me(), verb,
            describe(&buffer, address(cell)), agent_name(last.agent, last.time));
  }

  // The writes are of one value, so it is enough to follow any of them.
  void check_writes(const Pair& writes, size_t cell, const char* verb) const {
    check_landed(writes.first, cell, verb);
    if (is_past(writes.first) || (writes.second.time && follows_twin(writes, cell))) return;
    race(writes.first, cell, verb, "wrote");
  }

  __attribute__((noinline)) bool follows_twin(const Pair& writes, size_t cell) const {
    for (size_t bytes = 1; bytes <= 16; bytes *= 2) {  // the cell may have been split since
      const auto found = launch->twin_writes.find(twin_key(address(cell) - (size_t)address(cell) % bytes, stamp.agent));
      if (found != launch->twin_writes.end() && found->second >= std::max(writes.first.time, launch->last_barrier))
        return true;
    }
    return is_past(writes.second);
  }

  [[noreturn]] __attribute__((noinline)) void race(Stamp other, size_t cell, const char* verb,
                                                   const char* other_verb) const {
    fault(other.site, "data race: %s %s%s %s, which %s %s%s, with no %s between them", me(),
          stamp.kind == atomic ? "atomically " : "", verb, describe(&buffer, address(cell)),
          agent_name(other.agent, other.time), other.kind == atomic ? "atomically " : "", other_verb,
          other.time < launch->cluster_start    ? "release and acquire"
          : other.agent >= launch->thread_count ? "wait for its mbarrier"
                                                : "barrier");
  }
};

}  // namespace pt::host
