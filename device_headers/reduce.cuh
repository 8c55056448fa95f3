// Reducing values across the lanes of a warp.
#pragma once
#include <redux.cuh>
#include <scalar.cuh>

namespace pt {

constexpr unsigned all_lanes = 0xffffffffu;

// Reduce over the lanes whose ids differ only in `Bits`. All of them get the same result.
template <int Bits, class T, class Op> PT_DEVICE T reduce_lanes(T value, Op op) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2)
    if (Bits & bit) value = op(value, shuffle_xor<T>(all_lanes, value, bit, 32));
  return value;
}

// The same for N values. At each of the `Halvings` lowest bits, a lane gives half of its values to its partner and
// finishes the other half. It ends with those whose numbers' low bits are its own, at the front of `values`.
template <int Bits, int Halvings, int N, class T, class Op> PT_DEVICE void reduce_scatter(ptr<T> values, Op op) {
  if constexpr (Halvings == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = reduce_lanes<Bits, T>(values[i], op);
  } else {
    constexpr int bit = Bits & -Bits;
    const bool takes_odd = thread_index() & bit;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const T even = values[2 * i], odd = values[2 * i + 1];
      values[i] = op(takes_odd ? odd : even, shuffle_xor<T>(all_lanes, takes_odd ? even : odd, bit, 32));
    }
    reduce_scatter<Bits - bit, Halvings - 1, N / 2, T>(values, op);
  }
}

// Give every lane all N results of `reduce_scatter`.
template <int Bits, int Halvings, int N, class T> PT_DEVICE void all_gather(ptr<T> values) {
#pragma unroll
  for (int i = N - 1; i >= 0; --i) {
    int lane = thread_index() & 31 & ~Bits, left = Bits;
#pragma unroll
    for (int step = 0; step < Halvings; ++step, left &= left - 1) lane |= i >> step & 1 ? left & -left : 0;
    values[i] = shuffle<T>(all_lanes, values[i >> Halvings], lane, 32);
  }
}

// An extremum over the whole warp. Floats go as the integers that have their order, and NaN as the highest of those
// if it is to be a maximum or to lose to a minimum, and else as the lowest. Both of these are NaN on the way back.
template <bool Greatest, bool KeepsNan, class T> PT_DEVICE T redux_extremum(T value) {
  if constexpr (is_integer<T>) {
    return Greatest ? redux_greatest(value) : redux_least(value);
  } else {
    const auto ordered = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    const int key = value == value ? ordered(bit_cast<int>(value)) : Greatest == KeepsNan ? 0x7fffffff : -0x7fffffff - 1;
    return bit_cast<float>(ordered(redux_extremum<Greatest, KeepsNan>(key)));
  }
}
template <class T> PT_DEVICE T redux_max(T value) { return redux_extremum<true, false>(value); }
template <class T> PT_DEVICE T redux_min(T value) { return redux_extremum<false, false>(value); }
template <class T> PT_DEVICE T redux_max_nan(T value) { return redux_extremum<true, true>(value); }
template <class T> PT_DEVICE T redux_min_nan(T value) { return redux_extremum<false, true>(value); }

}  // namespace pt
