// Finding data races: accesses to one byte by two threads, not both reads or atomics, that nothing orders.
//
// Barriers order the threads of a block, and a release that is acquired orders any two threads.
// The verdict rests on that order alone, so it does not depend on which thread happened to run first.
#pragma once
#include "scheduler.h"

namespace pt::host {

// ------------------------------------------------------------------ order

// Facts form a graph rather than vector clocks, which would grow with the square of the grid in a chained scan.
__attribute__((noinline)) inline bool is_acquired(Stamp stamp) {
  static std::vector<FactId> pending;
  pending.assign(1, self->known);
  const unsigned visit = ++launch->visit;
  for (size_t next = 0; next < pending.size(); ++next) {
    Fact& fact = launch->facts[pending[next]];
    if (fact.time < stamp.time || fact.visit == visit) continue;
    fact.visit = visit;
    if (stamp.time >= fact.block_start && (stamp.time < fact.barrier || stamp.thread == fact.thread)) return true;
    pending.insert(pending.end(), fact.parents, fact.parents + 2);
  }
  return false;
}

inline void acquire_from(const char* at) {
  const auto found = launch->released.find(at);
  if (found == launch->released.end() || found->second == self->last_acquired) return;
  self->known = join(self->known, self->last_acquired = found->second);
}

inline void release_to(const char* at) {
  FactId& published = launch->released[at];
  launch->facts.push_back(
      {launch->now++, launch->block_start, launch->last_barrier, self->id, {self->known, published}, 0});
  published = launch->facts.size() - 1;
}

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
        stamp{launch->now, (unsigned)self->id, kind, self->site},
        oldest(area->scope == Scope::shared ? launch->block_start : 1) {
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
          launch->twin_writes[twin_key(address(cell), last.second.thread)] = last.second.time;
        last.second = stamp;
      } else {
        check(last, cell, "writes", "wrote");
      }
    }
    claim();
  }

  // The end of the copy that `write` began.
  void land() {
    for (size_t cell = first; cell < end; ++cell) page->writes[cell] = {stamp, {}};
  }

  // Shared memory only: whether this life of this tile has written every byte.
  bool is_initialised() const {
    if (page->owners.empty()) return false;
    const unsigned tile = owner();
    for (size_t cell = first; cell < end; ++cell) {
      const Time written = page->writes.empty() ? 0 : page->writes[cell].first.time;
      const Time updated = page->updates.empty() ? 0 : page->updates[cell].first.time;
      if (page->owners[cell] != tile || std::max(written, updated) < oldest) return false;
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
  static u64 twin_key(const char* at, unsigned thread) { return (u64)at << 10 | thread; }
  unsigned owner() const { return ((Tile&)buffer).number << 16 | ((Tile&)buffer).life[self->id]; }

  void claim() {
    if (buffer.scope == Scope::shared) std::fill_n(cells(page->owners) + first, end - first, owner());
  }

  bool is_past_in_block(Stamp other) const {
    return other.time < oldest ||
           (other.time >= launch->block_start && (other.time < launch->last_barrier || other.thread == stamp.thread));
  }

  bool is_past(Stamp other) const { return is_past_in_block(other) || (self->known && is_acquired(other)); }

  // An access stands in for any that it is known to follow.
  void record(Pair& pair) const {
    const bool replaces = is_past_in_block(pair.first) && (stamp.kind <= pair.first.kind || pair.first.time < oldest);
    (replaces ? pair.first : pair.second) = stamp;
  }

  void check(const Pair& pair, size_t cell, const char* verb, const char* other_verb) const {
    for (const Stamp& other : {pair.first, pair.second})
      if (!is_past(other) && !(stamp.kind == atomic && other.kind == atomic)) race(other, cell, verb, other_verb);
  }

  void check_landed(Stamp last, size_t cell, const char* verb) const {
    if (last.kind == in_flight)
      fault(last.site, "data race: %s %s %s while an asynchronous copy by thread %d is writing it", me(), verb,
            describe(&buffer, address(cell)), last.thread);
  }

  // The writes are of one value, so it is enough to follow any of them.
  void check_writes(const Pair& writes, size_t cell, const char* verb) const {
    check_landed(writes.first, cell, verb);
    if (is_past(writes.first) || (writes.second.time && follows_twin(writes, cell))) return;
    race(writes.first, cell, verb, "wrote");
  }

  __attribute__((noinline)) bool follows_twin(const Pair& writes, size_t cell) const {
    for (size_t bytes = 1; bytes <= 16; bytes *= 2) {  // the cell may have been split since
      const auto found = launch->twin_writes.find(twin_key(address(cell) - (size_t)address(cell) % bytes, self->id));
      if (found != launch->twin_writes.end() && found->second >= std::max(writes.first.time, launch->last_barrier))
        return true;
    }
    return is_past(writes.second);
  }

  [[noreturn]] __attribute__((noinline)) void race(Stamp other, size_t cell, const char* verb,
                                                   const char* other_verb) const {
    fault(other.site, "data race: %s %s%s %s, which %s %s%s, with no %s between them", me(),
          stamp.kind == atomic ? "atomically " : "", verb, describe(&buffer, address(cell)),
          thread_name(other.thread, other.time), other.kind == atomic ? "atomically " : "", other_verb,
          other.time < launch->block_start ? "release and acquire" : "barrier");
  }
};

}  // namespace pt::host
