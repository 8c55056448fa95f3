// Running one cluster: its threads take turns in a seeded order, each until it has to wait.
#pragma once
#include "order.h"

namespace pt::host {

inline Fibre fibres[max_cluster * max_threads], scheduler;

void leave();
void land_loads();
void check_cluster_end();
void park();
void finish_parked();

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
  if (sites.size() == 1 << 16) fault(0, "the emulator cannot tell apart more than 65535 lines");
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
  self->fibre->switch_to(scheduler);
}

inline void wake(Thread& thread) {
  thread.status = Status::running;
  launch->runnable.push_back(&thread);
}

inline void give_way() {
  wake(*self);
  wait(Status::running);
}

// Loads land, and waits for a phase return, only when every thread is waiting for something.
inline void release_delayed() {
  land_loads();
  for (Thread* thread : launch->delayed) wake(*thread);
  launch->delayed.clear();
}

// ------------------------------------------------------------------ spinning
// A block is stuck if it polls on and on, yet changes nothing that it could be waiting for and reads nothing new.
// One that does change something, such as a count of its polls, gets several times as long.

constexpr u64 suspicious_polls = 1 << 16, busy_patience = 4;
inline u64 stale_polls;  // since the cluster last read anything new
inline u64 polls_in_turn;
constexpr u64 polls_for_a_thread = 8;  // after which a block of a cooperative launch lets the others run

inline void note_progress() { launch->idle_polls = 0, ++launch->changes; }

inline void note_read(const char* at) {
  if (stale_polls > suspicious_polls && launch->read_while_idle.insert(at).second) {
    stale_polls = suspicious_polls + 1;
    launch->idle_polls = 0;
  }
}

const char* describe(const Area* area, const char* at);

// An atomic that changed nothing, or many plain reads of one place, which are blamed only if there is no such atomic.
inline void poll(const Area* area, const char* at, Kind kind) {
  auto& last = launch->last_poll;
  if (kind == atomic || last.kind != atomic || !launch->idle_polls) last = {self, area, at, self->site, kind};
  const u64 weight = kind == atomic ? 1 : 256, limit = (1 << 20) + (1 << 12) * (u64)launch->request.threads;
  launch->idle_polls += weight;
  stale_polls += weight;
  if (launch->idle_polls > limit || stale_polls > busy_patience * limit) {
    self = last.thread;
    self->site = last.site;
    if (launch->request.is_cooperative)
      fault(0, "deadlock: %s spins on %s, which no block changes", me(), describe(last.area, last.at));
    fault(0,
          "deadlock: %s spins on %s, which no thread of its block changes. Earlier blocks have finished, and a later "
          "one cannot be waited for: a GPU may not start it until this one ends",
          me(), describe(last.area, last.at));
  }
  if (launch->request.is_cooperative && (polls_in_turn += weight) > polls_for_a_thread * launch->request.threads) {
    ++launch->changes;  // whether it is stuck is settled above
    return wait(Status::in_grid);
  }
  if (!launch->mbarriers.empty()) {  // the thread that it waits for may be among the delayed
    launch->delayed.push_back(self);
    return wait(Status::running);
  }
  give_way();
}

// ------------------------------------------------------------------ clusters

inline Thread* find_thread(Status status) {
  for (Block& block : launch->blocks)
    for (Thread& thread : block.threads)
      if (thread.status == status) return &thread;
  return nullptr;
}

[[noreturn]] inline void fault_memory() {
  fault(0, "the emulator has no memory left to track this launch; use smaller tensors");
}

inline void thread_main() {
  try {
    in_kernel = true;
    launch->request.entry(launch->request.parameters);
  } catch (const std::bad_alloc&) {
    fault_memory();
  }
  MachineCall call;
  leave();
  wait(Status::exited);
}

inline size_t random_below(size_t limit) {
  launch->random = launch->random * 6364136223846793005ull + 1442695040888963407ull;
  return (launch->random >> 32) * limit >> 32;
}

inline void start_block(Block& block, Position position) {
  block.position = position;
  block.at_barrier = block.spare_registers = 0;
  block.remote_arrivals.clear();
  for (Meeting& named : block.named_barriers) named = {};
  for (Warp& warp : block.warps) warp = {};
  for (auto& steps : block.steps) steps.clear();
  for (Thread& thread : block.threads) {
    thread.site = thread.last_acquired = thread.rereads = thread.wgmma_fences = 0;
    thread.known = {};
    thread.fences = {};
    thread.proxy_fences.clear();
    thread.fenced.clear();
    thread.hands_over_copies = thread.has_arrived_in_cluster = false;
    warp_of(thread).live |= 1u << thread.id % warp_size;
    thread.fibre->prepare(thread_main, thread.agent);
    wake(thread);
  }
}

inline void begin_turn() {
  polls_in_turn = 0;
  launch->cluster_start = launch->last_barrier = ++launch->now;
  launch->cluster_starts.emplace_hint(launch->cluster_starts.end(), launch->now, launch->number);
}

// Run the threads until they have all ended, or must wait for other clusters.
inline void run_threads() {
  for (auto& runnable = launch->runnable; !runnable.empty();) {
    std::swap(runnable[random_below(runnable.size())], runnable.back());
    self = runnable.back();
    runnable.pop_back();
    scheduler.switch_to(*self->fibre);
    if (runnable.empty()) release_delayed();
  }
  find_thread(Status::in_grid) ? park() : check_cluster_end();
}

inline void run_cluster(int x, int y, int z) {
  launch->number = launch->clusters_begun++;
  begin_turn();
  launch->birth = launch->now;
  launch->live_threads = launch->thread_count;
  launch->mbarriers.clear();
  launch->cluster_phase = {};
  launch->async_reads.clear();
  launch->async_readers.clear();
  launch->idle_polls = stale_polls = 0;
  launch->read_while_idle = {};
  launch->released_in_block.clear();
  for (Declaration& declaration : launch->declarations) declaration.life.assign(launch->thread_count, 0);
  for (Block& block : launch->blocks) {
    const Position within = place_of(0, block.rank);
    start_block(block, {0, x + within.x, y + within.y, z + within.z});
  }
  run_threads();
  if (!launch->parked.empty()) finish_parked();
}

Position position() {
  const Position& block = self->block->position;
  return {self->id, block.x, block.y, block.z};
}

const unsigned* grid() { return launch->request.grid; }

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
