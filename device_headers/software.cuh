// The scalar instructions that came with sm_80, by way of float for sm_75. Each gives the instruction's own bits.
#pragma once
#include <primitives.cuh>

namespace pt {

PT_DEVICE u16 float_to_bfloat16(float x) {
  const unsigned bits = bit_cast<unsigned>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

PT_DEVICE u16 truncate_to_bfloat16(float x) { return x != x ? 0x7fff : bit_cast<unsigned>(x) >> 16; }

// A result that is known only as rounded down and up. Unless it is exact, one of those is odd, and so no tie.
PT_DEVICE u16 bfloat16_between(float down, float up) {
  return float_to_bfloat16(bit_cast<unsigned>(down) & 1 ? down : up);
}

PT_DEVICE float unless_nan(float a, float b, float x) { return a != a || b != b ? bit_cast<float>(0x7fffffff) : x; }
PT_DEVICE float max_or_nan(float a, float b) { return unless_nan(a, b, max_or_other(a, b)); }
PT_DEVICE float min_or_nan(float a, float b) { return unless_nan(a, b, min_or_other(a, b)); }

template <class T> PT_DEVICE float widened(u16 x) {
  return same<T, half> ? half_to_float(x) : bit_cast<float>(join_halves(0, x));
}

template <class T> PT_DEVICE u16 narrow_abs(u16 a) { return a & 0x7fff; }

#define PT_NARROW(name, function) \
  template <class T> PT_DEVICE u16 narrow_##name(u16 a, u16 b) { \
    const float chosen = function(widened<T>(a), widened<T>(b)); \
    return same<T, half> ? float_to_half(chosen) : bit_cast<unsigned>(chosen) >> 16; \
  }
PT_NARROW(max, max_or_other) PT_NARROW(min, min_or_other)
PT_NARROW(max_nan, max_or_nan) PT_NARROW(min_nan, min_or_nan)
#undef PT_NARROW

}  // namespace pt
