// The state of the emulated machine, which runs one launch at a time and one thread of it at a time.
#pragma once
#include <algorithm>
#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "fibre.h"
#include "interface.h"

namespace pt::host {

constexpr int max_threads = 1024, warp_size = 32;

// ------------------------------------------------------------------ what Python sees (pytile/cpu/emulator.py)

struct Allocation {
  const char* name;
  char* address;
  i64 bytes;
  bool* written;  // one flag for each byte; null if all of it is initialised
};

struct TileName {
  const char* name;
  int offset, line;
};

struct Request {
  void (*entry)(void**);
  void** parameters;
  unsigned grid[3];
  int threads, shared_bytes, allocation_count, tile_count;
  const Allocation* allocations;
  const TileName* tiles;
  u64 seed;
};

struct Site {
  const char* file;
  int line;
};

struct Report {
  Site site, other_site;  // where a fault happened, and what it conflicts with; a null file for none
  const char* output;
  i64 output_bytes;
  char message[2048];  // empty if all went well
};

// ------------------------------------------------------------------ shadow memory

// Time moves on at each block, barrier and release, so that it orders everything but a race. 0 is never.
using Time = unsigned;
using SiteId = unsigned;  // an index into Launch::sites
using FactId = unsigned;  // an index into Launch::facts; 0 is no knowledge

enum Kind : unsigned { plain, atomic, in_flight };
struct Stamp {
  Time time;
  unsigned thread : 10, kind : 2, site : 20;
};

// Two accesses by different threads are enough: no later one can be by both.
struct Pair {
  Stamp first, second;
};

// The history of each byte of a page. Bytes that have only been accessed together share one cell.
constexpr size_t page_bytes = 1024;
struct Page {
  int cell_shift = 4;
  std::vector<Pair> writes, reads, updates;  // each is empty until needed; updates are atomic writes
  std::vector<unsigned> owners;              // shared memory: the tile that wrote the cell
};

struct Buffer : Area {
  std::string name;
  std::unique_ptr<Page>* pages = nullptr;  // for each page of the address space, from `first_page` on
  size_t first_page = 0;
};

struct Tensor : Buffer {
  std::vector<std::unique_ptr<Page>> history;  // empty if the launch has only const pointers to it
};

// Each time that a thread passes its declaration, a tile begins a new life, uninitialised.
struct Tile : Buffer {
  unsigned number;
  SiteId site;
  u16 life[max_threads];
};

// What a release publishes: one thread's past, its block's up to the last barrier, and what they had acquired.
struct Fact {
  Time time, block_start, barrier;
  int thread;
  FactId parents[2];
  unsigned visit;
};

// ------------------------------------------------------------------ threads

struct AsyncCopy {
  Area *to_area, *from_area;
  char* to;
  const char* from;
  int bytes, valid_bytes;
  unsigned group;
  SiteId site;
};

// A lane's part in a warp-wide operation.
struct Offer {
  WarpOp op;
  unsigned mask;
  int place;  // equal for the lanes of one call
  int operand, width;
  u64 value, result;
  unsigned words[10];
};

enum class Status { running, at_barrier, in_warp, exited };

struct Thread {
  int id;
  Status status;
  SiteId site;
  FactId known, last_acquired;
  const char* last_read;
  unsigned rereads, open_group;
  std::vector<AsyncCopy> copies;
  Offer offer;
};

struct Launch {
  Request request;
  u64 random;
  Time now = 0;
  std::vector<Time> block_starts;
  std::vector<Thread> threads;
  std::vector<Tensor> tensors;
  std::vector<std::unique_ptr<Tile>> tiles;
  std::vector<std::unique_ptr<Page>> shared_history;
  std::vector<Fact> facts{1};
  unsigned visit = 0;
  std::unordered_map<const char*, FactId> released;  // by the address of the atomic
  std::vector<Site> sites{{nullptr, 0}};
  struct {
    Site site;
    SiteId id;
  } recent_sites[1024] = {};
  std::string output;

  // The block that is running.
  Position block;
  Time block_start, last_barrier;
  std::vector<Thread*> runnable;
  int at_barrier, barrier_id;
  unsigned live_lanes[max_threads / warp_size], waiting_lanes[max_threads / warp_size];
  std::unordered_map<u64, Time> twin_writes;  // writes of an equal value that found no room in their cell
  u64 idle_polls;
  struct {
    Thread* thread;
    const Area* area;
    const char* at;
    SiteId site;
    Kind kind;
  } last_poll;
  std::unordered_set<const char*> read_while_idle;
};

inline Launch* launch;
inline Thread* self;
inline Report* report;
inline sigjmp_buf abandon;  // a fault jumps here, leaving the fibres where they are
alignas(page_bytes) inline char shared_pool[256 << 10];

// ------------------------------------------------------------------ faults

__attribute__((format(printf, 1, 2))) inline const char* text(const char* format, ...) {
  static char slots[8][512];  // not on the heap, which a signal may have interrupted
  static unsigned next;
  char* slot = slots[next++ % 8];
  va_list values;
  va_start(values, format);
  vsnprintf(slot, sizeof slots[0], format, values);
  va_end(values);
  return slot;
}

// `other` is the line that conflicts with the running thread's, or 0.
[[noreturn]] __attribute__((format(printf, 2, 3))) inline void fault(SiteId other, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(report->message, sizeof report->message, format, values);
  va_end(values);
  report->site = launch->sites[self->site];
  report->other_site = launch->sites[other];
  siglongjmp(abandon, 1);
}

inline const char* block_name(u64 index) {
  const unsigned* grid = launch->request.grid;
  const u64 x = index % grid[0], y = index / grid[0] % grid[1], z = index / grid[0] / grid[1];
  return grid[2] > 1   ? text("block (%llu, %llu, %llu)", x, y, z)
         : grid[1] > 1 ? text("block (%llu, %llu)", x, y)
                       : text("block %llu", x);
}

inline const char* thread_name(int thread, Time time) {
  const auto& starts = launch->block_starts;
  return text("thread %d of %s", thread,
              block_name(std::upper_bound(starts.begin(), starts.end(), time) - starts.begin() - 1));
}

inline const char* me() { return thread_name(self->id, launch->now); }

// A request to stop may abandon a kernel's own code at any instruction, but not the machine's, which uses the heap.
inline volatile sig_atomic_t in_kernel, stop_requested;

struct MachineCall {
  MachineCall() {
    in_kernel = false;
    asm volatile("" ::: "memory");
  }
  ~MachineCall() {
    if (stop_requested) fault(0, "interrupted");
    asm volatile("" ::: "memory");
    in_kernel = true;
  }
};

}  // namespace pt::host
