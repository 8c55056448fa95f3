// Running one block: its threads take turns in a seeded order, each until it has to wait.
#pragma once
#include "state.h"

namespace pt::host {

inline Fibre fibres[max_threads], scheduler;

void resume_warp(int warp);
[[noreturn]] void fault_stuck_warp();

// ------------------------------------------------------------------ lines

inline bool is_header(const char* file) {
  const size_t length = strlen(file);
  return length >= 4 && !strcmp(file + length - 4, ".cuh");
}

__attribute__((noinline)) inline SiteId find_site(const char* file, int line) {
  MachineCall call;
  if (is_header(file)) return 0;
  auto& sites = launch->sites;
  for (SiteId id = 1; id < sites.size(); ++id)
    if (sites[id].line == line && !strcmp(sites[id].file, file)) return id;
  sites.push_back({file, line});
  return sites.size() - 1;
}

void mark(const char* file, int line) {
  auto& recent = launch->recent_sites[((size_t)file + line) % 1024];
  if (recent.site.file != file || recent.site.line != line) recent = {{file, line}, find_site(file, line)};
  if (recent.id) self->site = recent.id;
}

Index::Index(i64 index, const char* file, int line) : value(index) { mark(file, line); }

// ------------------------------------------------------------------ waiting

inline void wait(Status status) {
  self->status = status;
  fibres[self->id].switch_to(scheduler);
}

inline void wake(Thread& thread) {
  thread.status = Status::running;
  launch->runnable.push_back(&thread);
}

inline void give_way() {
  wake(*self);
  wait(Status::running);
}

inline FactId join(FactId a, FactId b) {
  if (!a || !b || a == b) return a ? a : b;
  auto& facts = launch->facts;
  facts.push_back({std::max(facts[a].time, facts[b].time), 0, 0, -1, {a, b}, 0});
  return facts.size() - 1;
}

void barrier(int id, const char* file, int line) {
  mark(file, line);
  MachineCall call;
  if (launch->at_barrier && id != launch->barrier_id)
    for (const Thread& other : launch->threads)
      if (other.status == Status::at_barrier)
        fault(other.site, "divergent barrier: %s reaches one barrier while thread %d waits at another", me(), other.id);
  launch->barrier_id = id;
  if (++launch->at_barrier == launch->request.threads) {
    FactId known = 0, previous = 0;
    for (const Thread& thread : launch->threads)
      if (thread.known != previous) known = join(known, previous = thread.known);
    for (Thread& thread : launch->threads) {
      thread.known = known;
      if (&thread != self) wake(thread);
    }
    launch->at_barrier = 0;
    launch->last_barrier = ++launch->now;
    if (!launch->twin_writes.empty()) launch->twin_writes = {};
    give_way();
  } else {
    wait(Status::at_barrier);
  }
}

// ------------------------------------------------------------------ spinning
// A block is stuck if it polls on and on, yet changes nothing that it could be waiting for and reads nothing new.

constexpr u64 suspicious_polls = 1 << 16;

inline void note_progress() {
  launch->idle_polls = 0;
  if (!launch->read_while_idle.empty()) launch->read_while_idle = {};
}

inline void note_read(const char* at) {
  if (launch->idle_polls > suspicious_polls && launch->read_while_idle.insert(at).second)
    launch->idle_polls = suspicious_polls + 1;
}

const char* describe(const Area* area, const char* at);

// An atomic that changed nothing, or many plain reads of one place, which are blamed only if there is no such atomic.
inline void poll(const Area* area, const char* at, Kind kind) {
  auto& last = launch->last_poll;
  if (kind == atomic || last.kind != atomic || !launch->idle_polls) last = {self, area, at, self->site, kind};
  launch->idle_polls += kind == atomic ? 1 : 256;
  if (launch->idle_polls > (1 << 20) + (1 << 12) * (u64)launch->request.threads) {
    self = last.thread;
    self->site = last.site;
    fault(0,
          "deadlock: %s spins on %s, which no thread of its block changes. Earlier blocks have finished, and a later "
          "one cannot be waited for: a GPU may not start it until this one ends",
          me(), describe(last.area, last.at));
  }
  give_way();
}

// ------------------------------------------------------------------ blocks

inline void thread_main() {
  try {
    in_kernel = true;
    launch->request.entry(launch->request.parameters);
  } catch (const std::bad_alloc&) {
    fault(0, "the emulator has no memory left to track this launch; use smaller tensors");
  }
  MachineCall call;
  if (!self->copies.empty()) {
    self->site = self->copies[0].site;
    fault(0, "%s exits while an asynchronous copy is in flight", me());
  }
  launch->live_lanes[self->id / warp_size] &= ~(1u << self->id % warp_size);
  resume_warp(self->id / warp_size);
  wait(Status::exited);
}

inline size_t random_below(size_t limit) {
  launch->random = launch->random * 6364136223846793005ull + 1442695040888963407ull;
  return (launch->random >> 32) * limit >> 32;
}

inline void check_that_all_exited() {
  const Thread* exited = nullptr;
  for (Thread& thread : launch->threads) {
    self = &thread;
    if (thread.status == Status::in_warp) fault_stuck_warp();
    if (thread.status == Status::exited) exited = &thread;
  }
  for (Thread& thread : launch->threads) {
    self = &thread;
    if (thread.status == Status::at_barrier)
      fault(0, "divergent barrier: %s waits here, but thread %d has exited; %d of %d threads arrive", me(), exited->id,
            launch->at_barrier, launch->request.threads);
  }
}

inline void run_block(Position block) {
  launch->block = block;
  launch->block_start = launch->last_barrier = ++launch->now;
  launch->block_starts.push_back(launch->now);
  launch->at_barrier = 0;
  note_progress();
  for (auto& tile : launch->tiles) std::fill_n(tile->life, launch->request.threads, 0);
  for (Thread& thread : launch->threads) {
    thread.site = thread.known = thread.last_acquired = thread.rereads = 0;
    launch->live_lanes[thread.id / warp_size] |= 1u << thread.id % warp_size;
    fibres[thread.id].prepare(thread_main, thread.id);
    wake(thread);
  }
  for (auto& runnable = launch->runnable; !runnable.empty();) {
    std::swap(runnable[random_below(runnable.size())], runnable.back());
    self = runnable.back();
    runnable.pop_back();
    scheduler.switch_to(fibres[self->id]);
  }
  check_that_all_exited();
}

Position position() { return {self->id, launch->block.x, launch->block.y, launch->block.z}; }

void print(const char* format, ...) {
  MachineCall call;
  std::string& output = launch->output;
  va_list values, again;
  va_start(values, format);
  va_copy(again, values);
  const size_t start = output.size(), length = vsnprintf(nullptr, 0, format, values);
  if (start + length > 1 << 28) fault(0, "the launch has printed more than 256 MiB");
  output.resize(start + length);
  vsnprintf(&output[start], length + 1, format, again);
  va_end(again);
  va_end(values);
}

void fail(const char* message) { fault(0, "%s (%s)", message, me()); }

}  // namespace pt::host
