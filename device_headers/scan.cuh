// Inclusive scans of the lines of a tile, by a block of any size.
//
// A line is `chunks` chunks of `Width` elements, cut into `Segments` segments. A sub-warp of `Lanes`
// neighbouring lanes takes one segment at a time, one chunk per lane and step. With several segments,
// segment_totals and a barrier come first. Neither function knows an address: `read(line, chunk)` puts
// a chunk into `values`, padded with the identity, and `write(line, chunk)` takes it from there.
#pragma once
#include <reduce.cuh>

namespace pt {

// Deal the segments to the sub-warps. The workers are clamped to the work: a warp without a segment skips
// the loop, and a sub-warp without one only keeps its warp's shuffles company.
template <int Threads, int Lanes, int Segments, class Index, class Work>
PT_DEVICE void for_each_segment(Index lines, Index chunks, Work work) {
  const int thread = thread_index() % Threads;  // the threads of a role start at any warp
  const Index steps = (chunks + Segments * Lanes - 1) / (Segments * Lanes);
#pragma unroll 1
  for (Index first = thread / 32 * (32 / Lanes); first < lines * Segments; first += Threads / Lanes) {
    const Index task = first + thread % 32 / Lanes;
    const int segment = (int)(task / lines);
    const Index end = segment < Segments ? chunks : 0;
    work(task % lines, segment, segment * steps * Lanes + thread % Lanes, steps, end);
  }
}

// totals[segment * lines + line] = the total of that segment.
template <int Threads, int Lanes, int Width, int Segments, class T, class Index, class Op, class Read>
PT_DEVICE void segment_totals(Index lines, Index chunks, T identity, Op op, ptr<T> values, ptr<T> totals, Read read) {
  const auto work = [&](Index line, int segment, Index chunk, Index steps, Index end) {
    T total = identity;
#pragma unroll 4
    for (Index step = 0; step < steps; ++step, chunk += Lanes) {
      if (chunk >= end) continue;
      read(line, chunk);
      T part = values[0];
#pragma unroll
      for (int i = 1; i < Width; ++i) part = op(part, values[i]);
      total = op(total, part);
    }
    total = reduce_lanes<Lanes - 1, T>(total, op);
    if (segment < Segments && thread_index() % Lanes == 0) totals[segment * lines + line] = total;
  };
  for_each_segment<Threads, Lanes, Segments>(lines, chunks, work);
}

// `totals` is read only if there are several segments.
template <int Threads, int Lanes, int Width, int Segments, class T, class Index, class Op, class Read, class Write>
PT_DEVICE void scan_segments(Index lines, Index chunks, T identity, Op op, ptr<T> values, ptr<T> totals, Read read,
                             Write write) {
  const int lane = thread_index() % Lanes;
  const auto work = [&](Index line, int segment, Index chunk, Index steps, Index end) {
    T carry = identity;
    if constexpr (Segments > 1) {
      for (int before = lane; before < Segments - 1; before += Lanes)
        if (before < segment) carry = op(carry, totals[before * lines + line]);
      carry = reduce_lanes<Lanes - 1, T>(carry, op);
    }
#pragma unroll 2
    for (Index step = 0; step < steps; ++step, chunk += Lanes) {
      T through = identity;  // the total of this step's chunks, up to and with this lane's
      if (chunk < end) {
        read(line, chunk);
#pragma unroll
        for (int i = 1; i < Width; ++i) values[i] = op(values[i - 1], values[i]);
        through = values[Width - 1];
      }
      T before = carry;
      if constexpr (Lanes > 1) {
#pragma unroll
        for (int distance = 1; distance < Lanes; distance *= 2) {
          const T other = shuffle_up<T>(all_lanes, through, distance, Lanes);
          if (lane >= distance) through = op(other, through);
        }
        const T other = shuffle_up<T>(all_lanes, through, 1, Lanes);
        if (lane > 0) before = op(carry, other);
        through = shuffle<T>(all_lanes, through, Lanes - 1, Lanes);
      }
      carry = op(carry, through);
      if (chunk < end) {
#pragma unroll
        for (int i = 0; i < Width; ++i) values[i] = op(before, values[i]);
        write(line, chunk);
      }
    }
  };
  for_each_segment<Threads, Lanes, Segments>(lines, chunks, work);
}

}  // namespace pt
