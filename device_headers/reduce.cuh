// Reducing values across the lanes of a warp.
#pragma once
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

}  // namespace pt
