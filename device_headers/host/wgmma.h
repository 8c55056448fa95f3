// Warpgroup instructions, as the PTX ISA defines them: wgmma and setmaxnreg.
//
// Each warp computes its own 16 rows as soon as it issues a wgmma. Nothing can tell, since the
// checks keep everything away from its registers and its shared operands until the wait.
#pragma once
#include "mma.h"

namespace pt::host {

// ------------------------------------------------------------------ warpgroups

// The warps of a warpgroup need not meet, but they must run the same sequence. One lane of each calls this.
inline void take_step(WarpOp op, u64 first, u64 second) {
  const int group = self->id / warpgroup_size;
  if ((group + 1) * warpgroup_size > launch->request.threads)
    fault(0, "divergent warp operation: %s reaches %s, which needs a whole warpgroup of 128 threads", me(),
          name_of(op));
  auto& steps = self->block->steps[group];
  const size_t index = warp_of(*self).steps++;
  if (index == steps.size()) steps.push_back({op, self->site, {first, second}});
  const GroupStep& step = steps[index];
  if (step.op != op || step.operands[0] != first || step.operands[1] != second)
    fault(step.site, "divergent warp operation: %s reaches %s where another warp of its warpgroup ran %s%s", me(),
          name_of(op), name_of(step.op), step.op == op ? " with other operands" : "");
}

inline void meet_in_group(WarpOp op, int operand) {
  meet(op, full_warp, self->site, 0, operand, warp_size);
  if (self->id % warp_size == 0) take_step(op, operand, 0);
}

// ------------------------------------------------------------------ registers

// The most that a thread can start with, given the kernel's launch bounds.
inline int register_limit() {
  const int groups = (launch->request.threads + warpgroup_size - 1) / warpgroup_size;
  return std::min(256, 65536 / (groups * warpgroup_size * std::max(launch->request.min_blocks_per_sm, 1)) & -8);
}

[[noreturn]] inline void fault_registers(bool increase, int before, int count) {
  fault(0, "register misuse: %s asks to %s its registers from %d to %d", me(), increase ? "raise" : "lower", before,
        count);
}

// ptxas starts every thread with the limit, or with the most that any asks for if that is less.
inline void check_first_raises(int count, bool first_raise) {
  auto& seen = launch->register_counts;
  seen.highest = std::max(seen.highest, count);
  if (first_raise && count < seen.lowest_raise) seen.lowest_raise = count, seen.raiser = stamp_now();
  const int initial = std::min(register_limit(), seen.highest);
  if (seen.lowest_raise >= initial) return;
  self = &thread_of(seen.raiser.agent);
  self->site = seen.raiser.site;
  fault_registers(true, initial, seen.lowest_raise);
}

inline void resize_warp(int count, bool increase) {
  Block& block = *self->block;
  Warp& warp = warp_of(*self);
  const int before = warp.registers ? warp.registers : register_limit();
  check_first_raises(count, increase && !warp.registers);
  if (increase ? count < warp.registers : count > before) fault_registers(increase, before, count);
  while (block.spare_registers < (count - before) * warp_size) wait(Status::needs_registers);
  block.spare_registers -= (count - before) * warp_size;
  warp.registers = count;
  for (Thread& thread : block.threads)
    if (thread.status == Status::needs_registers) wake(thread);
}

void setmaxnreg(int count, bool increase) {
  MachineCall call;
  meet(WarpOp::setmaxnreg, full_warp, self->site, 0, count, warp_size);
  if (self->id % warp_size == 0) {
    take_step(WarpOp::setmaxnreg, count, increase);
    resize_warp(count, increase);
  }
  meet(WarpOp::setmaxnreg, full_warp, self->site, 0, count, warp_size);
}

// ------------------------------------------------------------------ operands in shared memory

// Bits 52 to 61, which the ISA leaves unused, say which tile the descriptor came from.
constexpr int tile_field = 52;

u64 matrix_descriptor(Area* area, const char* at, int offset, int leading, int stride, int span) {
  check_scope(area, Scope::shared, "the tile of a matrix descriptor");
  if ((shared_address(at) | offset) % 16)
    fault(0, "misaligned access: %s describes a matrix at %s, whose address is no multiple of 16", me(),
          describe(area, at + offset));
  const u64 number = ((Tile*)area)->declaration->number, mode = span == 128 ? 1 : span == 64 ? 2 : span == 32 ? 3 : 0;
  if (number >> 10) fault(0, "the emulator cannot describe matrices in a kernel of more than 1023 tiles");
  const unsigned low = (shared_address(at) >> 4 | leading >> 4 << 16) + (offset >> 4);
  return low | (u64)(stride >> 4) << 32 | number << tile_field | mode << 62;
}

constexpr int max_n = 256, max_k = 64;
using Matrix = double[max_k][max_n];  // by K, then by M or N

// Read `count` rows of M or N from `first` on, over `chunks` of 16 bytes along K. They lie in core matrices of 8 rows.
inline void read_operand(const Operand& operand, const AsyncRead* read, int first, int count, int chunks,
                         Matrix& values) {
  const u64 bits = operand.descriptor, number = bits >> tile_field & 1023;
  if (!number || number > launch->declarations.size() || bits & 0x000fc000c000c000)
    fault(0, "bad descriptor: %s gives wgmma %#llx, which is not from matrix_descriptor, or has overflowed", me(),
          bits);
  Tile& tile = launch->declarations[number - 1].tiles[self->block->rank];
  char* const start = tile.begin - shared_address(tile.begin) + (bits & 0x3fff) * 16;
  const int leading = (bits >> 16 & 0x3fff) * 16, stride = (bits >> 32 & 0x3fff) * 16;
  const int span = bits >> 62 ? 256 >> (bits >> 62) : 0, e = per_word(operand.format);
  const auto read_chunk = [&](int offset, auto put) {
    const char* at = swizzled(start + offset, span);
    read_async(read, &tile, at);
    for (int i = 0; i < 4 * e; ++i) put(i, element(operand.format, at, i));
  };
  if (!operand.turned) {
    if (span && span < 16 * chunks) fault(0, "bad descriptor: %s gives wgmma.sp rows of only %d bytes", me(), span);
    for (int row = first; row < first + count; ++row)
      for (int chunk = 0; chunk < chunks; ++chunk)
        read_chunk(row / 8 * stride + (span ? row % 8 * span + chunk * 16 : row % 8 * 16 + chunk * leading),
                   [&](int i, double value) { values[chunk * 4 * e + i][row - first] = value; });
    return;
  }
  for (int k = 0; k < 8 * chunks; ++k)
    for (int row = first; row < first + count; row += 8)
      read_chunk(span ? 2 * row / span * leading + k / 8 * stride + k % 8 * span + 2 * row % span
                      : row / 8 * stride + k / 8 * leading + k % 8 * 16,
                 [&](int i, double value) { values[k][row - first + i] = value; });
}

// ------------------------------------------------------------------ wgmma

struct Issue {
  int n;
  char* d;
  const Operand &a, &b;
  bool accumulate;
  const unsigned* metadata;  // if A is sparse
  AsyncRead* read;
};

inline Issue& issue_of(const Thread& thread) { return *(Issue*)thread.offer.details; }

// The ISA leaves the rounding of the sum open.
void compute_wgmma(Thread* warp) {
  static Matrix a, b;
  const Issue& issue = issue_of(*self);
  const int n = issue.n, e = per_word(issue.a.format);
  take_step(WarpOp::wgmma, issue.a.descriptor, issue.b.descriptor);
  AsyncRead* read = begin_async_read(*warp, warp_size);
  for (int lane = 0; lane < warp_size; ++lane) {
    Issue& other = issue_of(warp[lane]);
    if (other.n != n || other.a.descriptor != issue.a.descriptor || other.b.descriptor != issue.b.descriptor ||
        other.accumulate != issue.accumulate)
      fault(0, "divergent warp operation: %s and thread %d give a wgmma different operands", me(), warp[lane].id);
    other.read = read;
    for (int r = 0; other.a.area && r < 4; ++r)
      for (int j = 0; j < e; ++j)
        a[e * (lane % 4 + 4 * (r / 2)) + j][lane / 4 + 8 * (r % 2)] =
            element(issue.a.format, other.a.at, r * e + j);
  }
  if (!issue.a.area) read_operand(issue.a, read, warp->id % warpgroup_size / warp_size * 16, 16, 2, a);
  read_operand(issue.b, read, 0, n, issue.metadata ? 4 : 2, b);
  const bool integers = issue.a.format == Format::s8 || issue.a.format == Format::u8;
  const auto metadata = [&](int lane) { return *issue_of(warp[lane]).metadata; };
  for (int m = 0; m < 16; ++m) {
    int rows_of_b[max_k];
    for (int k = 0; k < 8 * e; ++k)
      rows_of_b[k] = issue.metadata ? kept_column(issue.a.format, 8 * e, 0, m, k, metadata) : k;
    for (int column = 0; column < n; column += 8) {
      double sums[8] = {};
      for (int k = 0; k < 8 * e; ++k)
        for (int j = 0; j < 8; ++j) sums[j] += a[k][m] * b[rows_of_b[k]][column + j];
      for (int j = 0; j < 8; ++j) {
        unsigned& d = ((unsigned*)issue_of(warp[m % 8 * 4 + j / 2]).d)[column / 2 + m / 8 * 2 + j % 2];
        const unsigned before = issue.accumulate ? d : 0;
        d = integers ? before + (int)sums[j] : bits_as<unsigned>((float)(bits_as<float>(before) + sums[j]));
      }
    }
  }
}

// Hand registers to a wgmma. Unfinished ones may share them only as A, or as the very same accumulator.
inline void lend(Area* area, const char* at, int bytes, bool reads, bool accumulator) {
  check_scope(area, Scope::registers, accumulator ? "the accumulator of wgmma" : "A of wgmma, unless a descriptor,");
  check_range(area, at, bytes, reads ? "reads" : "writes");
  bool was_lent = false;
  for (const char* element = at; element < at + bytes; element += 4) {
    u8& flags = flags_of(area, element);
    if (reads && !flags) fault_uninitialised(area, element);
    if (flags & touched && area->fences == self->wgmma_fences)
      fault(0, "missing fence: %s gives a wgmma %s, which it has used since its last wgmma_fence", me(),
            describe(area, element));
    was_lent |= flags & lent;
    flags = written | lent;
  }
  if (!was_lent) return;
  for (const Wgmma& earlier : self->wgmmas) {
    const bool in_d = at < earlier.d + 2 * earlier.n && earlier.d < at + bytes;
    const bool in_a = earlier.a && at < earlier.a + 16 && earlier.a < at + bytes;
    if (accumulator ? in_a || (in_d && (earlier.d != at || 2 * earlier.n != bytes)) : in_d)
      fault_lent(earlier, area, at, "starts another wgmma on");
  }
}

void wgmma(int n, Area* d_area, char* d, const Operand& a, const Operand& b, bool accumulate,
           const unsigned* metadata) {
  MachineCall call;
  if (!self->wgmma_fences) fault(0, "missing fence: %s starts its first wgmma without a wgmma_fence", me());
  lend(d_area, d, 2 * n, accumulate, true);
  if (a.area) lend(a.area, a.at, 16, true, false);
  Issue issue = {n, d, a, b, accumulate, metadata};
  self->offer.details = &issue;
  meet(WarpOp::wgmma, full_warp, self->site, 0, 0, warp_size);
  self->wgmmas.push_back({d, a.at, n, self->open_wgmma_group, issue.read});
}

void wgmma_fence() {
  MachineCall call;
  meet_in_group(WarpOp::wgmma_fence, 0);
  ++self->wgmma_fences;
}

void wgmma_commit() {
  MachineCall call;
  meet_in_group(WarpOp::wgmma_commit, 0);
  ++self->open_wgmma_group;
}

void wgmma_wait(int pending) {
  MachineCall call;
  meet_in_group(WarpOp::wgmma_wait, pending);
  auto oldest = self->wgmmas.begin();
  for (; oldest != self->wgmmas.end() && self->open_wgmma_group - oldest->group > (unsigned)pending; ++oldest)
    if (!oldest->read->finished) oldest->read->finished = launch->now;
  self->wgmmas.erase(self->wgmmas.begin(), oldest);
}

}  // namespace pt::host
