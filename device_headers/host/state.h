// The state of the emulated machine, which runs one launch at a time and one thread of it at a time.
#pragma once
#include <algorithm>
#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "fibre.h"
#include "interface.h"

namespace pt::host {

constexpr int max_threads = 1024, max_cluster = 16, warp_size = 32, warpgroup_size = 128;
constexpr int max_shared_bytes = 256 << 10;

// ------------------------------------------------------------------ what Python sees (pytile/cpu/emulator.py)

struct Allocation {
  const char* name;
  char* address;
  i64 bytes;
  u8* written;  // one flag for each byte; null if all of it is initialised
};

struct TileName {
  const char* name;
  int offset, line;
};

struct Request {
  void (*entry)(void**);
  void** parameters;
  unsigned grid[3];
  int threads, cluster, min_blocks_per_sm, shared_bytes, allocation_count, tile_count;
  const Allocation* allocations;
  const TileName* tiles;
  u64 seed;
  int cluster_dims[3];
  bool is_cooperative;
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

// Time moves on at each cluster, barrier, arrival and release, so that it orders everything but a race. 0 is never.
using Time = unsigned;
using SiteId = unsigned;  // an index into Launch::sites
using FactId = unsigned;  // an index into Launch::facts; 0 is no knowledge

// An agent is a thread, numbered through its cluster, or after those the TMA loads of one mbarrier.
// A launch without clusters has clusters of one block.
constexpr int agent_bits = 14;

enum Kind : unsigned { plain, atomic, in_flight };
struct Stamp {
  Time time;
  unsigned agent : agent_bits, kind : 2, site : 16;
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
struct Declaration;
struct Tile : Buffer {
  Declaration* declaration;
  bool exposed = false;
};
struct Declaration {
  unsigned number;
  SiteId site;
  std::vector<u16> life;    // by agent
  std::vector<Tile> tiles;  // by block of the cluster
};

// A read of shared memory by a thread's TMA store or a warp's wgmma, from its issue to the wait that covers it.
struct AsyncRead {
  int agent, lanes;
  SiteId site;
  Time finished;
};

// For each agent of the cluster, a time: what it did before then is in the past. Threads share equal clocks.
using Clock = std::vector<Time>;
struct Knowledge {
  FactId facts = 0;                    // from atomics
  std::shared_ptr<const Clock> clock;  // from mbarriers and from barriers among part of the cluster
};

// What a thread followed at some time, without the help of atomics.
struct Past {
  Time barrier;
  std::shared_ptr<const Clock> clock;
};

// What a release publishes: one thread's past, its cluster's up to the last barrier, and what they had learnt.
struct Fact {
  Time time, cluster_start, barrier;
  int agent;
  FactId parents[2];
  unsigned visit;
  std::shared_ptr<const Clock> clock;
};

// The pasts of the threads that have arrived at something.
struct Gathering {
  Clock clock;
  FactId facts = 0;
  Knowledge last_added;
};

// ------------------------------------------------------------------ threads

struct AsyncCopy {
  Area *to_area, *from_area;
  char* to;
  const char* from;
  int bytes, valid_bytes;
  unsigned group;
  SiteId site;
  u64 number;  // among its thread's
};

// A lane's part in a warp-wide operation.
struct Offer {
  WarpOp op;
  unsigned mask;
  int place;  // equal for the lanes of one call
  int operand, width;
  u64 value, result;
  unsigned words[10];
  void* details;
};

// A box on its way between a tensor and a tile.
struct Transfer {
  Box box;
  alignas(8) char map[128];
  Area* tile;
  char* at;
  SiteId site;
  bool adds;
};

struct Store {
  Transfer transfer;
  AsyncRead* read;
  unsigned group;
};

// One thread's part in an unfinished wgmma.
struct Wgmma {
  const char *d, *a;  // `a` is null unless it is in registers
  int n;
  unsigned group;
  AsyncRead* read;
};

enum class Status { running, at_barrier, in_meeting, in_warp, in_phase, in_grid, needs_registers, exited };

struct Block;
struct Thread {
  int id, agent;
  Block* block;
  Fibre* fibre;
  Status status;
  SiteId site;
  Knowledge known;
  FactId last_acquired;
  const char* last_read;
  unsigned rereads, open_group, open_wgmma_group, wgmma_fences;
  std::vector<AsyncCopy> copies;
  std::vector<Store> stores;
  std::vector<Wgmma> wgmmas;
  struct {
    FactId observed, in_block, in_grid;
  } fences;  // what its relaxed reads have seen, for its next fence; and what its relaxed writes publish, from its last
  std::vector<Time> proxy_fences;
  std::vector<Past> fenced;  // what it followed at each of those
  u64 copies_started;
  unsigned open_store_group, cluster_phase;
  bool hands_over_copies, has_arrived_in_cluster;
  Offer offer;
};

// ------------------------------------------------------------------ blocks

// A barrier among part of a block, or among the blocks of a cluster.
struct Meeting {
  int expected = 0;
  std::vector<Thread*> waiting;
  unsigned warps = 0;  // a program's own named barrier: those that have arrived, of which some need not wait
  int arrived = 0;     // the threads that it has counted
  Gathering arrivals;
};

struct MBarrier {
  const Area* area;
  const char* at;
  Stamp made;
  int agent, count, missing;  // arrivals: for each phase, and still to come in this one
  bool published = false;
  unsigned phase = 0;
  i64 expected_bytes = 0, coming_bytes = 0;
  std::vector<Transfer> loads;
  std::vector<std::pair<Thread*, u64>> copiers;  // each with how many of its cp.async copies the phase waits for
  Gathering arrivals;
  Knowledge ended;               // what the end of the last phase tells
  std::vector<Thread*> waiting;  // for the end of this phase
  std::vector<Stamp> observers;  // the waits that saw the end of the last one
};

// An instruction that the four warps of a warpgroup must all run.
struct GroupStep {
  WarpOp op;
  SiteId site;
  u64 operands[2];
};

struct Warp {
  unsigned live = 0, waiting = 0;  // lanes
  unsigned steps = 0;              // how many of its warpgroup's it has run
  int registers = 0;               // for each thread; 0 until it is set
};

struct Block {
  int rank;
  Position position;
  std::vector<Thread> threads;
  Warp warps[max_threads / warp_size];
  std::vector<GroupStep> steps[max_threads / warpgroup_size];
  int at_barrier, barrier_id, spare_registers;
  Meeting named_barriers[16];
  std::map<int, Stamp> remote_arrivals;  // the last from each thread of another block
};

// `last_barrier` is the last at which all its threads met, if it is one block.
struct Cluster {
  std::vector<Block> blocks;
  u64 number;
  int live_threads;
  Time cluster_start, last_barrier, birth;  // it starts again whenever it has been set aside
  std::vector<Thread*> runnable, delayed;  // the delayed go on when nothing else can
  Meeting cluster_barrier;
  struct {
    unsigned number;
    int arrived;  // of the threads that have not exited
    Gathering arrivals;
    Knowledge ended;
  } cluster_phase;
  std::deque<MBarrier> mbarriers;
  std::deque<AsyncRead> async_reads;
  std::vector<std::vector<const AsyncRead*>> async_readers;  // for each 16 bytes of shared memory; empty until needed
  std::unordered_map<u64, Time> twin_writes;  // writes of an equal value that found no room in their cell
  struct {
    Knowledge a, b, both;
  } last_merge;
  u64 idle_polls;
  struct {
    Thread* thread;
    const Area* area;
    const char* at;
    SiteId site;
    Kind kind;
  } last_poll;
  std::unordered_set<const char*> read_while_idle;
  std::map<std::pair<const char*, const Block*>, FactId> released_in_block;
};

// A cluster that waits for others, with what it had in the memory that all of them use in turn.
struct Parked {
  Cluster cluster;
  std::vector<Fibre::Image> stacks;
  std::vector<std::string> shared;
  std::vector<std::unique_ptr<Page>> shared_history;
  std::vector<std::vector<u16>> lives;
};

// Its base is the cluster that is running.
struct Launch : Cluster {
  Request request;
  int thread_count;  // of a cluster
  u64 clusters_begun = 0, changes = 0;
  std::deque<Parked> parked;
  u64 random;
  Time now = 0;
  std::map<Time, u64> cluster_starts;  // with the number of each
  std::vector<Tensor> tensors;
  std::unordered_map<size_t, Tensor> other_pages;  // of memory that is reached by its address, and is no argument's
  std::deque<Declaration> declarations;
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
  struct {
    int highest = 0, lowest_raise = 256;
    Stamp raiser;
  } register_counts;
};

inline Launch* launch;
inline Thread* self;
inline Report* report;
inline sigjmp_buf abandon;  // a fault jumps here, leaving the fibres where they are
alignas(page_bytes) inline char shared_pool[max_cluster * max_shared_bytes];

inline Thread& thread_of(int agent) {
  return launch->blocks[agent / launch->request.threads].threads[agent % launch->request.threads];
}

inline Warp& warp_of(const Thread& thread) { return thread.block->warps[thread.id / warp_size]; }
inline Thread* lanes_of(Thread& thread) { return &thread - thread.id % warp_size; }
inline Stamp stamp_now(Kind kind = plain) { return {launch->now, (unsigned)self->agent, kind, self->site}; }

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

// The block of this rank in the cluster of this number. Both count along x first.
inline Position place_of(u64 cluster, int rank) {
  int at[3];
  for (int axis = 0; axis < 3; ++axis) {
    const unsigned size = launch->request.cluster_dims[axis], clusters = launch->request.grid[axis] / size;
    at[axis] = cluster % clusters * size + rank % size;
    cluster /= clusters, rank /= size;
  }
  return {0, at[0], at[1], at[2]};
}

inline const char* block_name(int rank, Time time) {
  const u64 cluster = std::prev(launch->cluster_starts.upper_bound(time))->second;
  const unsigned* grid = launch->request.grid;
  const Position block = place_of(cluster, rank);
  return block_name(((u64)block.z * grid[1] + block.y) * grid[0] + block.x);
}

inline const char* agent_name(int agent, Time time = launch->now) {
  const int threads = launch->request.threads;
  if (agent >= launch->thread_count) return "a TMA load";
  return text("thread %d of %s", agent % threads, block_name(agent / threads, time));
}

inline const char* me() { return agent_name(self->agent); }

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
