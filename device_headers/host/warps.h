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

void compute_mma(Thread* warp);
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

// The inverse: a lane offers words 4 to 7, and receives its row in words 0 to 3.
inline void compute_stmatrix(Thread* warp) {
  const bool transposed = warp->offer.value;
  for (int q = 0; q < warp->offer.operand; ++q) {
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

void stmatrix(Area* row_area, char* row, Area* from_area, const char* from, bool transposed, int count) {
  MachineCall call;
  check_scope(row_area, Scope::shared, "a row for stmatrix");
  check_scope(from_area, Scope::registers, "the source of stmatrix");
  read_registers(from_area, from, 4 * count);
  memcpy(self->offer.words + 4, from, 4 * count);
  meet(WarpOp::stmatrix, full_warp, self->site, transposed, count, warp_size);
  if (self->id % warp_size < 8 * count) checked_write(row_area, row, 16, self->offer.words);
}

void sync_warp() {
  MachineCall call;
  meet(WarpOp::sync, full_warp, 0, 0, 0, warp_size);
}

}  // namespace pt::host
