// The narrow float formats, from their definitions.
#pragma once
#include <cmath>
#include <cstring>

#include "interface.h"

namespace pt::host {

template <class To, class From> To bits_as(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// A finite value of a format with a sign bit, `Exponent` bits and `Mantissa` bits.
template <int Exponent, int Mantissa> float finite_value(unsigned bits) {
  constexpr unsigned bias = (1 << (Exponent - 1)) - 1;
  const unsigned exponent = bits >> Mantissa & ((1 << Exponent) - 1), mantissa = bits & ((1 << Mantissa) - 1);
  const float unit = bits_as<float>(((exponent ? exponent : 1) + 127 - bias - Mantissa) << 23);
  const float size = (exponent ? mantissa + (1 << Mantissa) : mantissa) * unit;
  return bits_as<float>(bits_as<unsigned>(size) | bits >> (Exponent + Mantissa) << 31);
}

float half_to_float(u16 bits) {
  if ((bits & 0x7c00) != 0x7c00) return finite_value<5, 10>(bits);
  return bits & 0x3ff ? bits_as<float>(0x7fffffff) : bits & 0x8000 ? -INFINITY : INFINITY;
}

inline float e4m3_to_float(u8 bits) { return (bits & 0x7f) == 0x7f ? NAN : finite_value<4, 3>(bits); }

// These round to nearest even, and give the hardware's one NaN.
u16 float_to_half(float x) {
  if (x != x) return 0x7fff;
  const unsigned bits = bits_as<unsigned>(x), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
  if (std::fabs(x) >= 65520.0f) return sign | 0x7c00;
  if (std::fabs(x) < 0x1p-14f) return sign | (unsigned)std::rint(std::fabs(x) * 0x1p24f);
  return sign | (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

u16 float_to_bfloat16(float x) {
  const unsigned bits = bits_as<unsigned>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace pt::host
