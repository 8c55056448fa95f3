// Warp-wide instructions, as the PTX ISA defines them. Each lane makes an offer and waits; the last one computes.
#pragma once
#include "floats.h"
#include "memory.h"

namespace pt::host {

constexpr unsigned full_warp = 0xffffffffu;
constexpr u64 undefined_value = 0xffffffffffffffffull;  // NaN in every float format

inline const char* name_of(WarpOp op) {
  static const char* const names[] = {
      "a shuffle",   "a shuffle", "a shuffle", "a shuffle",     "a ballot",       "a sync_warp",  "an ldmatrix",
      "an stmatrix", "an mma",    "a wgmma",   "a wgmma_fence", "a wgmma_commit", "a wgmma_wait", "a setmaxnreg"};
  return names[(int)op];
}

void compute_wgmma(Thread* warp);

// ------------------------------------------------------------------ results

inline int source_lane(const Offer& offer, int lane) {
  const int operand = offer.operand & 31, start = lane & -offer.width, end = start + offer.width;
  switch (offer.op) {
    case WarpOp::shuffle: return start + operand % offer.width;
    case WarpOp::shuffle_up: return lane - operand >= start ? lane - operand : lane;
    case WarpOp::shuffle_down: return lane + operand < end ? lane + operand : lane;
    default: return (lane ^ operand) < end ? lane ^ operand : lane;
  }
}

inline void compute_exchange(Thread* warp, unsigned lanes) {
  unsigned votes = 0;
  for (int lane = 0; lane < warp_size; ++lane)
    if (lanes >> lane & 1) votes |= (warp[lane].offer.value & 1) << lane;
  for (int lane = 0; lane < warp_size; ++lane) {
    if (!(lanes >> lane & 1)) continue;
    Offer& offer = warp[lane].offer;
    const int source = source_lane(offer, lane);
    offer.result = offer.op == WarpOp::ballot ? votes
                   : lanes >> source & 1      ? warp[source].offer.value
                                              : undefined_value;
  }
}

// Lane 8q + r offers row r of matrix q in words 0 to 3. Lane 4g + t receives M[g][2t] and M[g][2t + 1] in word 4 + q.
inline void compute_ldmatrix(Thread* warp) {
  const int count = warp->offer.operand;
  const bool transposed = warp->offer.value;
  for (int q = 0; q < count; ++q) {
    u16 matrix[8][8];
    for (int r = 0; r < 8; ++r) memcpy(matrix[r], warp[8 * q + r].offer.words, 16);
    for (int lane = 0; lane < warp_size; ++lane) {
      const int g = lane / 4, t = lane % 4;
      const unsigned low = transposed ? matrix[2 * t][g] : matrix[g][2 * t];
      const unsigned high = transposed ? matrix[2 * t + 1][g] : matrix[g][2 * t + 1];
      warp[lane].offer.words[4 + q] = low | high << 16;
    }
  }
}

// The inverse, for four matrices: a lane offers words 4 to 7, and receives its row in words 0 to 3.
inline void compute_stmatrix(Thread* warp) {
  const bool transposed = warp->offer.value;
  for (int q = 0; q < 4; ++q) {
    u16 matrix[8][8];
    for (int lane = 0; lane < warp_size; ++lane)
      for (int half = 0; half < 2; ++half) {
        const int g = lane / 4, t = lane % 4 * 2 + half;
        (transposed ? matrix[t][g] : matrix[g][t]) = warp[lane].offer.words[4 + q] >> 16 * half;
      }
    for (int r = 0; r < 8; ++r) memcpy(warp[8 * q + r].offer.words, matrix[r], 16);
  }
}

inline void compute_sync(Thread* warp, unsigned lanes) {
  std::vector<Thread*> members;
  for (int lane = 0; lane < warp_size; ++lane)
    if (lanes >> lane & 1) members.push_back(warp + lane);
  share_pasts(members);
}

inline int per_word(Format format) {
  return format == Format::tf32 ? 1 : format == Format::f16 || format == Format::bf16 ? 2 : 4;
}

// Element j of an operand word, low bits first.
inline double element(Format format, unsigned word, int j) {
  switch (format) {
    case Format::f16: return half_to_float(word >> 16 * j);
    case Format::bf16: return bits_as<float>(word >> 16 * j << 16);
    case Format::tf32: return bits_as<float>(word & 0xffffe000);
    case Format::s8: return (i8)(word >> 8 * j);
    case Format::u8: return (u8)(word >> 8 * j);
    case Format::e4m3: return e4m3_to_float(word >> 8 * j);
    default: return half_to_float(word >> 8 * j << 8);
  }
}

// Words 0 to 3 are a lane's part of A, 4 and 5 of B, and 6 to 9 of C. The ISA leaves the rounding of the sum open.
inline void compute_mma(Thread* warp) {
  const Format a_format = (Format)warp->offer.operand, b_format = (Format)warp->offer.value;
  const int e = per_word(a_format);
  double a[16][32], b[32][8], product[16][8];
  for (int lane = 0; lane < warp_size; ++lane) {
    const int g = lane / 4, t = lane % 4;
    const unsigned* words = warp[lane].offer.words;
    for (int j = 0; j < e; ++j) {
      for (int r = 0; r < 4; ++r) a[g + 8 * (r % 2)][e * (t + 4 * (r / 2)) + j] = element(a_format, words[r], j);
      for (int r = 0; r < 2; ++r) b[e * (t + 4 * r) + j][g] = element(b_format, words[4 + r], j);
    }
  }
  for (int m = 0; m < 16; ++m) {
    double row[8] = {};
    for (int k = 0; k < 8 * e; ++k)
      for (int n = 0; n < 8; ++n) row[n] += a[m][k] * b[k][n];
    memcpy(product[m], row, sizeof row);
  }
  const bool integers = a_format == Format::s8 || a_format == Format::u8;
  for (int lane = 0; lane < warp_size; ++lane)
    for (int i = 0; i < 4; ++i) {
      unsigned& c = warp[lane].offer.words[6 + i];
      const double sum = product[lane / 4 + 8 * (i / 2)][2 * (lane % 4) + i % 2];
      c = integers ? c + (int)sum : bits_as<unsigned>((float)(bits_as<float>(c) + sum));
    }
}

// ------------------------------------------------------------------ meeting

// Finish the operation that `member` waits in, if every lane that it names has come or has exited.
inline void try_to_finish(Thread& member) {
  Warp& state = warp_of(member);
  const Offer& offer = member.offer;
  const unsigned lanes = offer.mask & state.live;
  if (lanes & ~state.waiting) return;
  Thread* warp = lanes_of(member);
  for (int lane = 0; lane < warp_size; ++lane) {
    if (!(lanes >> lane & 1)) continue;
    const Offer& other = warp[lane].offer;
    if (other.op != offer.op || other.mask != offer.mask || other.place != offer.place) return;
  }
  if (offer.op >= WarpOp::ldmatrix && lanes != full_warp) {
    self = &member;
    fault(0, "divergent warp operation: %s reaches %s, which needs all 32 lanes, with %d", me(), name_of(offer.op),
          __builtin_popcount(lanes));
  }
  switch (offer.op) {
    case WarpOp::sync: compute_sync(warp, lanes); break;
    case WarpOp::ldmatrix: compute_ldmatrix(warp); break;
    case WarpOp::stmatrix: compute_stmatrix(warp); break;
    case WarpOp::mma: compute_mma(warp); break;
    case WarpOp::wgmma: compute_wgmma(warp); break;
    default:
      if (offer.op <= WarpOp::ballot) compute_exchange(warp, lanes);
  }
  state.waiting &= ~lanes;
  for (int lane = 0; lane < warp_size; ++lane)
    if (lanes >> lane & 1 && &warp[lane] != self) wake(warp[lane]);
}

inline void meet(WarpOp op, unsigned mask, int place, u64 value, int operand, int width) {
  Offer& offer = self->offer;
  offer.op = op, offer.mask = mask, offer.place = place, offer.value = value, offer.operand = operand,
  offer.width = width;
  const unsigned bit = 1u << self->id % warp_size;
  if (!(mask & bit)) fault(0, "divergent warp operation: %s runs %s, but is not in its lane mask", me(), name_of(op));
  unsigned& waiting = warp_of(*self).waiting;
  waiting |= bit;
  try_to_finish(*self);
  if (waiting & bit) wait(Status::in_warp);
}

// A lane has exited, and the others may have been waiting only for it.
inline void resume_warp() {
  const Warp& warp = warp_of(*self);
  for (int lane = 0; lane < warp_size && warp.waiting; ++lane)
    if (warp.waiting >> lane & 1) try_to_finish(lanes_of(*self)[lane]);
}

// ------------------------------------------------------------------ instructions

u64 exchange(WarpOp op, unsigned mask, u64 value, int operand, int width, const char* file, int line) {
  mark(file, line);
  MachineCall call;
  if (width < 1 || width > warp_size || width & (width - 1))
    fault(0, "the width of a shuffle must be 1, 2, 4, 8, 16 or 32");
  meet(op, mask, line, value, operand, width);
  return self->offer.result;
}

void ldmatrix(Area* to_area, char* to, Area* row_area, const char* row, int count, bool transposed) {
  MachineCall call;
  check_scope(to_area, Scope::registers, "the result of ldmatrix");
  if (self->id % warp_size < 8 * count) {
    check_scope(row_area, Scope::shared, "a row for ldmatrix");
    check_read(row_area, row, 16, plain);
    memcpy(self->offer.words, row, 16);
  }
  meet(WarpOp::ldmatrix, full_warp, self->site, transposed, count, warp_size);
  write_registers(to_area, to, 4 * count, self->offer.words + 4);
}

void stmatrix(Area* row_area, char* row, Area* from_area, const char* from, bool transposed) {
  MachineCall call;
  check_scope(row_area, Scope::shared, "a row for stmatrix");
  check_scope(from_area, Scope::registers, "the source of stmatrix");
  read_registers(from_area, from, 16);
  memcpy(self->offer.words + 4, from, 16);
  meet(WarpOp::stmatrix, full_warp, self->site, transposed, 0, warp_size);
  checked_write(row_area, row, 16, self->offer.words);
}

void sync_warp() {
  MachineCall call;
  meet(WarpOp::sync, full_warp, 0, 0, 0, warp_size);
}

void mma(Format a_format, Format b_format, Area* c_area, char* c, Area* a_area, const char* a, Area* b_area,
         const char* b) {
  MachineCall call;
  const auto offer = [](int first, Area* area, const char* at, int bytes) {
    check_scope(area, Scope::registers, "an operand of mma");
    read_registers(area, at, bytes);
    memcpy(self->offer.words + first, at, bytes);
  };
  offer(0, a_area, a, 16);
  offer(4, b_area, b, 8);
  offer(6, c_area, c, 16);
  meet(WarpOp::mma, full_warp, self->site, (u64)b_format, (int)a_format, warp_size);
  memcpy(c, self->offer.words + 6, 16);
}

}  // namespace pt::host
