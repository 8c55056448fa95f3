// Checked memory: range, alignment and initialisation, for plain, atomic and asynchronous accesses.
#pragma once
#include "races.h"

namespace pt::host {

// ------------------------------------------------------------------ areas

const char* describe(const Area* area, const char* at) {
  const i64 offset = at - area->begin;
  if (area->scope == Scope::registers) return text("element %lld of a register array", offset >> area->element_shift);
  return text("byte %lld of %s", offset, ((const Buffer*)area)->name.c_str());
}

inline void add_tensors(const Request& request) {
  launch->tensors.resize(request.allocation_count + 1);
  for (int i = 0; i < request.allocation_count; ++i) {
    const Allocation& allocation = request.allocations[i];
    (Area&)launch->tensors[i] = {allocation.address, allocation.bytes, Scope::global, 0, allocation.written};
    launch->tensors[i].name = text("global tensor %s", allocation.name);
  }
  launch->tensors.back().name = "an empty tensor, or memory that was not passed to the kernel";
}

inline Area* find_tensor(const void* address, bool writable) {
  Tensor* tensor = launch->tensors.data();
  while (tensor != &launch->tensors.back() && (size_t)address - (size_t)tensor->begin >= (size_t)tensor->bytes)
    ++tensor;
  if (writable && !tensor->pages) {
    tensor->history.resize(tensor->bytes / page_bytes + 2);
    tensor->pages = tensor->history.data();
    tensor->first_page = (size_t)tensor->begin / page_bytes;
  }
  return tensor;
}

Area* parameter_area(const void* address, bool writable) {
  MachineCall call;
  return find_tensor(address, writable);
}

inline Declaration* declare(int offset, i64 bytes) {
  const Request& request = launch->request;
  if (offset < 0 || offset + bytes > request.shared_bytes)
    fault(0, "out-of-range access: a shared tile takes bytes %d to %lld, but the block has %d", offset, offset + bytes,
          request.shared_bytes);
  std::string name = text("the shared tile at offset %d", offset);
  for (int i = 0; i < request.tile_count; ++i)
    if (request.tiles[i].offset == offset && request.tiles[i].line == launch->sites[self->site].line)
      name = text("shared tile %s", request.tiles[i].name);
  Declaration& declaration = launch->declarations.emplace_back();
  declaration.number = launch->declarations.size();
  declaration.site = self->site;
  declaration.life.resize(launch->thread_count);
  for (int rank = 0; rank < request.cluster; ++rank) {
    Tile& tile = declaration.tiles.emplace_back();
    (Area&)tile = {shared_pool + rank * max_shared_bytes + offset, bytes, Scope::shared};
    tile.name = request.cluster > 1 ? text("%s at rank %d", name.c_str(), rank) : name;
    tile.pages = launch->shared_history.data();
    tile.first_page = (size_t)shared_pool / page_bytes;
    tile.declaration = &declaration;
  }
  return &declaration;
}

Area* shared_area(int offset, i64 bytes, const char* file, int line) {
  mark(file, line);
  MachineCall call;
  Declaration* found = nullptr;
  for (Declaration& known : launch->declarations)
    if (known.site == self->site && known.tiles[0].begin == shared_pool + offset && known.tiles[0].bytes == bytes)
      found = &known;
  if (!found) found = declare(offset, bytes);
  ++found->life[self->agent];
  return &found->tiles[self->block->rank];
}

// The 32-bit address by which a block's instructions name its shared memory.
inline unsigned shared_address(const char* at) { return (at - shared_pool) % max_shared_bytes; }

// A register is `touched` if ordinary code has used it since the fence that its area counts. It is `lent`
// if a wgmma has used it since then; the thread's `wgmmas` say whether that has finished.
enum RegisterFlag : u8 { written = 1, touched = 2, lent = 4 };

Area register_area(void* values, u8* flags, int count, int element_bytes, const char* initialised_in) {
  memset(flags, is_header(initialised_in) ? 0 : written | touched, count);
  const int shift = __builtin_ctz(element_bytes);
  return {(char*)values, (i64)count << shift, Scope::registers, shift, flags, self->wgmma_fences};
}

// ------------------------------------------------------------------ checks

[[noreturn]] __attribute__((noinline)) inline void fault_range(const Area* area, const char* at, int bytes,
                                                               const char* verb) {
  if (area->scope == Scope::registers)
    fault(0, "out-of-range access: %s %s %s, which has %lld", me(), verb, describe(area, at),
          area->bytes >> area->element_shift);
  fault(0, "out-of-range access: %s %s %d bytes at %s, which has %lld", me(), verb, bytes, describe(area, at),
        area->bytes);
}

[[noreturn]] __attribute__((noinline)) inline void fault_uninitialised(const Area* area, const char* at) {
  fault(0, "uninitialised read: %s reads %s, which nothing has written%s", me(), describe(area, at),
        area->scope == Scope::registers ? "" : " yet (if another thread should have, there is a data race)");
}

inline void check_range(const Area* area, const char* at, int bytes, const char* verb) {
  if ((size_t)at - (size_t)area->begin >= (size_t)area->bytes || at + bytes > area->begin + area->bytes)
    fault_range(area, at, bytes, verb);
}

inline void check_alignment(const Area* area, const char* at, int bytes, const char* verb) {
  if ((size_t)at & (bytes - 1))
    fault(0, "misaligned access: %s %s %d bytes at %s, whose address is no multiple of %d", me(), verb, bytes,
          describe(area, at), bytes);
}

inline void check_address(const Area* area, const char* at, int bytes, const char* verb) {
  check_range(area, at, bytes, verb);
  check_alignment(area, at, bytes, verb);
}

inline void check_scope(const Area* area, Scope scope, const char* what) {
  const char* const names[] = {"global memory", "shared memory", "registers"};
  if (area->scope != scope) fault(0, "%s must be in %s, not in %s", what, names[(int)scope], names[(int)area->scope]);
}

inline void check_read(Area* area, const char* at, int bytes, Kind kind) {
  check_address(area, at, bytes, "reads");
  if (area->flags && memchr(area->flags + (at - area->begin), 0, bytes)) fault_uninitialised(area, at);
  if (((Buffer*)area)->pages) {
    Access access(area, at, bytes, kind);
    access.read();
    if (area->scope == Scope::shared && !access.is_initialised()) fault_uninitialised(area, at);
  }
  if (area->scope == Scope::global) note_read(at);
}

// The first `bytes` of an aligned vector.
inline void check_read_first(Area* area, const char* at, int bytes) {
  for (int piece = 16; bytes; piece /= 2)
    if (piece <= bytes) {
      check_read(area, at, piece, plain);
      at += piece, bytes -= piece;
    }
}

inline void set_written(Area* area, const char* at, int bytes) {
  if (area->flags) memset(area->flags + (at - area->begin), written, bytes);
}

// Faster than a call of memcpy.
inline void copy_word(void* to, const void* from, int bytes) {
  switch (bytes) {
    case 2: memcpy(to, from, 2); break;
    case 4: memcpy(to, from, 4); break;
    case 16: memcpy(to, from, 16); break;
    default: memcpy(to, from, bytes);
  }
}

// ------------------------------------------------------------------ plain accesses

inline u8& flags_of(const Area* area, const char* at) { return area->flags[(at - area->begin) >> area->element_shift]; }

__attribute__((noinline)) inline void forget_touches(Area* area) {
  for (i64 i = 0; i < area->bytes >> area->element_shift; ++i) area->flags[i] &= ~touched;
  area->fences = self->wgmma_fences;
}

[[noreturn]] inline void fault_lent(const Wgmma& earlier, const Area* area, const char* at, const char* verb) {
  fault(earlier.read->site, "data race: %s %s %s, which a wgmma is still using: no wait has covered it", me(), verb,
        describe(area, at));
}

__attribute__((noinline)) inline void check_returned(const Area* area, const char* at, const char* verb) {
  for (const Wgmma& earlier : self->wgmmas)
    if ((size_t)at - (size_t)earlier.d < 2u * earlier.n || (size_t)at - (size_t)earlier.a < 16)
      fault_lent(earlier, area, at, verb);
}

inline void touch_registers(Area* area, const char* at, int bytes, bool reads) {
  const char* verb = reads ? "reads" : "writes";
  check_range(area, at, bytes, verb);
  if (area->fences != self->wgmma_fences) forget_touches(area);
  for (const char* element = at; element < at + bytes; element += 1 << area->element_shift) {
    u8& flags = flags_of(area, element);
    if (reads && !flags) fault_uninitialised(area, element);
    if (flags & lent) check_returned(area, element, verb);
    flags = written | touched;
  }
}

inline void read_registers(Area* area, const char* at, int bytes) { touch_registers(area, at, bytes, true); }

inline void write_registers(Area* area, char* at, int bytes, const void* value) {
  touch_registers(area, at, bytes, false);
  copy_word(at, value, bytes);
}

__attribute__((noinline)) inline void read_memory(Area* area, const char* at, int bytes) {
  MachineCall call;
  // A thread that spins without atomics must give way too, or the write that it races with would never come.
  if (at != self->last_read)
    self->rereads = 0;
  else if (++self->rereads % 1024 == 0)
    poll(area, at, plain);
  self->last_read = at;
  check_read(area, at, bytes, plain);
}

inline void checked_write(Area* area, char* at, int bytes, const void* value) {
  check_address(area, at, bytes, "writes");
  Access(area, at, bytes, plain).write((const char*)value);
  if (area->scope == Scope::global && launch->idle_polls && memcmp(at, value, bytes)) note_progress();
  set_written(area, at, bytes);
  copy_word(at, value, bytes);
}

__attribute__((noinline)) inline void write_memory(Area* area, char* at, int bytes, const void* value) {
  MachineCall call;
  checked_write(area, at, bytes, value);
}

const void* read(Area* area, const char* at, int bytes) {
  area->scope == Scope::registers ? read_registers(area, at, bytes) : read_memory(area, at, bytes);
  return at;
}

void write(Area* area, char* at, int bytes, const void* value) {
  area->scope == Scope::registers ? write_registers(area, at, bytes, value) : write_memory(area, at, bytes, value);
}

void move(Area* to_area, char* to, Area* from_area, const char* from, int bytes) {
  char value[16];
  copy_word(value, read(from_area, from, bytes), bytes);
  write(to_area, to, bytes, value);
}

void expose(Area* area) {
  if (area->scope == Scope::shared) ((Tile*)area)->exposed = true;
  if (area->flags) memset(area->flags, written | touched, area->bytes >> area->element_shift);
  if (area->scope == Scope::global) area->flags = nullptr;  // until the next launch, which finds them set
}

// ------------------------------------------------------------------ atomics

void begin_atomic(Area* area, char* at, int bytes, bool reads, bool writes, Order order) {
  MachineCall call;
  if (area->scope == Scope::registers) fault(0, "an atomic must be in global or shared memory, not in registers");
  if (reads && order != relaxed && order != release) acquire_from(at);
  if (reads) check_read(area, at, bytes, atomic);
  if (!writes) return;
  check_address(area, at, bytes, "writes");
  Access(area, at, bytes, atomic).update();
  set_written(area, at, bytes);
  if (!reads) launch->released.erase(at);  // an update passes on what was released before it; a store does not
  if (order != relaxed && order != acquire) release_to(at);
}

void end_atomic(Area* area, char* at, bool changed) {
  MachineCall call;
  changed ? note_progress() : poll(area, at, atomic);
}

// ------------------------------------------------------------------ asynchronous copies

void cp_async(Area* to_area, char* to, Area* from_area, const char* from, int bytes, i64 valid_bytes) {
  MachineCall call;
  check_scope(to_area, Scope::shared, "the destination of an asynchronous copy");
  check_scope(from_area, Scope::global, "the source of an asynchronous copy");
  if (valid_bytes < 0 || valid_bytes > bytes)
    fault(0, "out-of-range access: %s asks an asynchronous copy of %d bytes to read %lld", me(), bytes, valid_bytes);
  check_address(to_area, to, bytes, "writes");
  check_alignment(from_area, from, bytes, "reads");
  self->copies.push_back(
      {to_area, from_area, to, from, bytes, (int)valid_bytes, self->open_group, self->site, self->copies_started++});
  check_read_first(from_area, from, valid_bytes);
  Access(to_area, to, bytes, in_flight).write(nullptr);
}

void cp_async_commit() { ++self->open_group; }

inline void land(const AsyncCopy& copy) {
  check_read_first(copy.from_area, copy.from, copy.valid_bytes);
  Access(copy.to_area, copy.to, copy.bytes, plain).land();
  memset(copy.to, 0, copy.bytes);
  if (copy.valid_bytes) memcpy(copy.to, copy.from, copy.valid_bytes);
}

// The running thread's oldest copies, for as long as they are `due`.
template <class Due> void land_copies(Due is_due) {
  const SiteId here = self->site;
  auto copy = self->copies.begin();
  for (; copy != self->copies.end() && is_due(*copy); ++copy) {
    self->site = copy->site;
    land(*copy);
  }
  self->copies.erase(self->copies.begin(), copy);
  self->site = here;
}

// Copies happen as late as the hardware allows: now, and only if this wait covers them.
void cp_async_wait(int pending) {
  MachineCall call;
  land_copies([&](const AsyncCopy& copy) { return self->open_group - copy.group > (unsigned)pending; });
}

// ------------------------------------------------------------------ reads by TMA and wgmma

void fence_proxy_async() {
  MachineCall call;
  self->proxy_fences.push_back(launch->now++);
  self->fenced.push_back({launch->last_barrier, self->known.clock});
}

inline AsyncRead* begin_async_read(const Thread& first, int lanes) {
  launch->async_readers.resize(launch->shared_history.size() * page_bytes / 16);
  return &launch->async_reads.emplace_back(AsyncRead{first.agent, lanes, self->site, 0});
}

// 16 bytes of shared memory. An agent's reads of one kind finish in order, so each stands in for the last.
inline void read_async(const AsyncRead* read, Area* tile, const char* at) {
  check_address(tile, at, 16, "reads");
  const Access access(tile, at, 16, plain);
  access.read_async();
  if (!access.is_initialised()) fault_uninitialised(tile, at);
  auto& readers = launch->async_readers[(at - shared_pool) / 16];
  for (const AsyncRead*& known : readers)
    if (known->agent == read->agent && known->lanes == read->lanes) return (void)(known = read);
  readers.push_back(read);
}

// Where a swizzle of `span` bytes (or 0) puts a shared address: 16-byte chunks are permuted by their 128-byte row.
inline char* swizzled(char* at, int span) {
  const unsigned address = shared_address(at);
  return span ? at - address + (address ^ (address >> 3 & (span - 16))) : at;
}

}  // namespace pt::host
