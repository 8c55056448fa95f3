// The language's scalar semantics where C's differ: narrow floats, casts, and total integer operators.
#pragma once
#include <primitives.cuh>
#if __CUDA_ARCH__ < 800
#include <software.cuh>
#endif

namespace pt {

// ------------------------------------------------------------------ narrow floats
// Each converts to float by itself, so arithmetic happens in float and the constructor rounds once.

struct half {
  u16 bits;
  half() = default;
  PT_DEVICE explicit half(float x) : bits(float_to_half(x)) {}
  PT_DEVICE operator float() const { return half_to_float(bits); }
};

struct bfloat16 {
  u16 bits;
  bfloat16() = default;
  PT_DEVICE explicit bfloat16(float x) : bits(float_to_bfloat16(x)) {}
  PT_DEVICE operator float() const { return bit_cast<float>(join_halves(0, bits)); }
};

// Rounds to nearest even, and saturates: infinities too. Before sm_89 no instruction does it.
template <class T> PT_DEVICE u8 float_to_fp8(float x) {
#if __CUDA_ARCH__ >= 890
  return (u8)saturate_to_fp8x2<T>(x, 0.0f);
#else
  constexpr int dropped = same<T, e4m3> ? 20 : 21;
  constexpr unsigned bias = same<T, e4m3> ? 7 : 15, largest = same<T, e4m3> ? 0x7e : 0x7b;
  constexpr unsigned least_normal = (128u - bias) << 23, subnormal_grid = least_normal + (dropped << 23);
  unsigned bits = bit_cast<unsigned>(x), size = bits & 0x7fffffff, code;
  if (size > 0x7f800000) return 0x7f;
  if (size < least_normal) {
    code = bit_cast<unsigned>(bit_cast<float>(size) + bit_cast<float>(subnormal_grid)) - subnormal_grid;
  } else {
    code = (size - ((127u - bias) << 23) + (1u << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
  }
  return (u8)((code < largest ? code : largest) | (bits >> 24 & 0x80));
#endif
}

struct e4m3 {
  u8 bits;
  e4m3() = default;
  PT_DEVICE explicit e4m3(float x) : bits(float_to_fp8<e4m3>(x)) {}
  PT_DEVICE operator float() const {
#if __CUDA_ARCH__ >= 890
    return half_to_float((u16)fp8x2_to_halves<e4m3>(bits));
#else
    unsigned size = bits & 0x7f;
    return half_to_float((u16)((bits & 0x80) << 8 | (size == 0x7f ? 0x7e00 : size << 7))) * 256.0f;
#endif
  }
};

struct e5m2 {
  u8 bits;
  e5m2() = default;
  PT_DEVICE explicit e5m2(float x) : bits(float_to_fp8<e5m2>(x)) {}
  PT_DEVICE operator float() const { return half_to_float((u16)(bits << 8)); }
};

// A power of two, with no sign and no zero. It rounds up and saturates, so a scale is never too small for its values.
struct e8m0 {
  u8 bits;
  e8m0() = default;
  PT_DEVICE explicit e8m0(float x) {
    const unsigned size = bit_cast<unsigned>(x) & 0x7fffffff, above = (size + 0x7fffff) >> 23;
    bits = size > 0x7f800000 ? 0xff : size <= 0x400000 ? 0 : above < 0xfe ? above : 0xfe;
  }
  PT_DEVICE operator float() const { return bit_cast<float>(bits << 23 | (bits == 0 || bits == 0xff) << 22); }
};

// The formats of 4 and 6 bits, in the low bits of a byte. They saturate, and NaN gives the largest value.
template <int Exponent, int Mantissa> struct Minifloat {
  static constexpr int bias = (1 << (Exponent - 1)) - 1, sign = Exponent + Mantissa;
  static constexpr float largest = (2.0f - 1.0f / (1 << Mantissa)) * (2 << bias);
  u8 bits;
  Minifloat() = default;
  // Within a binade the code is a line in |x|, and each line is flatter than the last, so the code is the least of
  // them. Adding 2^23 rounds a line to a whole number, and leaves that in the low bits.
  PT_DEVICE explicit Minifloat(float x) {
    constexpr int steps = 1 << Mantissa;
    const float capped = x < largest ? x : largest;
    int code = 0x4b000000 + (1 << sign) - 1;
#pragma unroll
    for (int binade = 0; binade < (1 << Exponent) - 1; ++binade) {
      const float slope = (float)(steps << (bias - 1)) / (1 << binade);
      const int line = bit_cast<int>(fmaf(fabsf(capped), slope, 0x1p23f + binade * steps));
      code = line < code ? line : code;
    }
    bits = (u8)(code | (bit_cast<unsigned>(capped) >> (31 - sign) & 1 << sign));
  }
  // The fields go to those of a half, whose subnormals then match.
  PT_DEVICE operator float() const {
    const unsigned fields = (bits >> sign & 1) << 15 | (bits & ((1 << sign) - 1)) << (10 - Mantissa);
    return half_to_float((u16)fields) * (1 << (15 - bias));
  }
};

template <class T> PT_DEVICE T infinity() { return T(bit_cast<float>(0x7f800000u)); }
template <class T> PT_DEVICE T nan() { return T(bit_cast<float>(0x7fc00000u)); }
template <class T> PT_DEVICE bool is_nan(T x) { return x != x; }
template <class T> PT_DEVICE bool is_inf(T x) { return x == infinity<T>() || x == -infinity<T>(); }

// ------------------------------------------------------------------ casts

// Round to float with inexact results made odd, so that a second rounding equals a single one.
template <class From> PT_DEVICE float to_odd_float(From x) {
  if constexpr (is_integer<From> && sizeof(From) == 4) {
    bool long_enough = (unsigned)x + (is_signed<From> << 24) >> (24 + is_signed<From>);
    return (float)(long_enough && (x & 0x1ff) ? (x & ~(From)0x1ff) | 0x100 : x);
  } else if constexpr (is_integer<From>) {
    bool long_enough = (double)x >= 0x1p53 || (double)x <= -0x1p53;
    if (long_enough && (x & 0xfff)) x = (x & ~(From)0xfff) | 0x800;
  }
  double exact = (double)x;
  float near = (float)exact;
  if (near == exact || exact != exact) return near;
  return bit_cast<float>((bit_cast<unsigned>(near) - (fabs((double)near) > fabs(exact))) | 1);
}

// Floats become integers by truncation, saturating, with NaN as 0.
template <class To, class From> PT_DEVICE To cast(From x) {
  if constexpr (is_narrow_float<From>) {
    return cast<To, float>(x);
  } else if constexpr (is_narrow_float<To>) {
    // An integer that float must round is beyond the range of the other narrow formats.
    constexpr bool is_vast = same<To, bfloat16> || same<To, e8m0>;
    if constexpr (same<From, float> || sizeof(From) < 4 || (is_integer<From> && !is_vast))
      return To((float)x);
    else
      return To(to_odd_float(x));
  } else if constexpr (is_integer<To> && (same<From, float> || same<From, double>)) {
    constexpr To most = (To)((Unsigned<To>)-1 >> is_signed<To>), least = is_signed<To> ? (To)(-most - 1) : (To)0;
    if constexpr (same<From, float> && (sizeof(To) < 4 || same<To, int>)) {
      const int whole = float_to_int(x), capped = whole < most ? whole : most;
      return (To)(capped > least ? capped : least);
    } else {
      return x != x ? (To)0 : x >= (From)most ? most : x <= (From)least ? least : (To)x;
    }
  } else {
    return (To)x;
  }
}

// The same, to an integer of 4 bits that is held in the byte `To`.
template <class To, class From> PT_DEVICE To cast4(From x) {
  if constexpr (is_integer<From> || same<From, bool>) {
    return (To)((To)((unsigned)x << 4) >> 4);
  } else {
    constexpr int least = is_signed<To> ? -8 : 0;
    const int whole = cast<int, From>(x);
    return (To)(whole < least ? least : whole > least + 15 ? least + 15 : whole);
  }
}

// Element `which` (0 or 1) of a byte that packs two, and the byte with that element replaced.
PT_DEVICE u8 nibble(u8 byte, u8 which) { return byte >> 4 * which & 15; }
PT_DEVICE u8 with_nibble(u8 byte, u8 which, u8 value) { return (byte & 0xf0 >> 4 * which) | value << 4 * which; }

// ------------------------------------------------------------------ operators

// Signed overflow is undefined in C, so wrapping arithmetic goes through an unsigned type of 32 bits or more.
template <class T> using Wrapping = decltype(Unsigned<T>() + 0u);
template <class T> PT_DEVICE T add(T a, T b) { return (T)((Wrapping<T>)a + (Wrapping<T>)b); }
template <class T> PT_DEVICE T sub(T a, T b) { return (T)((Wrapping<T>)a - (Wrapping<T>)b); }
template <class T> PT_DEVICE T mul(T a, T b) { return (T)((Wrapping<T>)a * (Wrapping<T>)b); }
template <class T> PT_DEVICE T neg(T a) { return sub<T>(0, a); }

// The 16-bit floats have an instruction that rounds as going through float does. ptxas joins neighbours into pairs.
template <class T> constexpr u16 one_bits = same<T, half> ? 0x3c00 : 0x3f80;
template <class T> constexpr bool has_fma = same<T, half> || __CUDA_ARCH__ >= 800;
#define PT_BY_FMA(name, symbol, ...) \
  template <class T> PT_DEVICE T name(T a, T b) { \
    if constexpr (has_fma<T>) return bit_cast<T>(narrow_fma<T>(__VA_ARGS__)); \
    else return T(a symbol b); \
  }
PT_BY_FMA(add16, +, b.bits, one_bits<T>, a.bits)
PT_BY_FMA(sub16, -, b.bits, one_bits<T> | 0x8000, a.bits)
PT_BY_FMA(mul16, *, a.bits, b.bits, 0x8000)
#undef PT_BY_FMA
template <class T> PT_DEVICE T neg16(T a) { return mul16(a, bit_cast<T>((u16)(one_bits<T> | 0x8000))); }
template <class T> PT_DEVICE T abs16(T a) { return bit_cast<T>(narrow_abs<T>(a.bits)); }
#define PT_NARROW(name) \
  template <class T> PT_DEVICE T name##16(T a, T b) { return bit_cast<T>(narrow_##name<T>(a.bits, b.bits)); }
PT_NARROW(max) PT_NARROW(min) PT_NARROW(max_nan) PT_NARROW(min_nan)
#undef PT_NARROW

template <class T> PT_DEVICE bool is_negative(T a) {
  if constexpr (is_integer<T> && !is_signed<T>) return false;
  else return a < 0;
}
template <class T> PT_DEVICE T abs(T a) {
  if constexpr (same<T, short>) return (T)wide_abs(a);
  else return is_negative(a) ? neg(a) : a;
}

template <class T> PT_DEVICE T shl(T a, T n) {
  return (Unsigned<T>)n < 8 * sizeof(T) ? (T)((Wrapping<T>)a << n) : (T)0;
}
template <class T> PT_DEVICE T shr(T a, T n) {
  return (Unsigned<T>)n < 8 * sizeof(T) ? (T)(a >> n) : (T)-is_negative(a);
}
template <class T> PT_DEVICE T popcount(T a) { return (T)count_ones((Unsigned<T>)a); }
template <class T> PT_DEVICE T clz(T a) { return (T)(count_leading_zeros((Unsigned<T>)a) - (64 - 8 * sizeof(T))); }

// The upper half of the full product.
template <class T> PT_DEVICE T mulhi(T a, T b) {
  if constexpr (sizeof(T) < 8) {
    return (T)((u64)a * (u64)b >> 8 * sizeof(T));
  } else {
    const u64 a0 = (unsigned)a, a1 = (u64)a >> 32, b0 = (unsigned)b, b1 = (u64)b >> 32;
    const u64 middle = a1 * b0 + (a0 * b0 >> 32), carry = (a0 * b1 + (unsigned)middle) >> 32;
    return (T)(a1 * b1 + (middle >> 32) + carry - (is_negative(a) ? (u64)b : 0) - (is_negative(b) ? (u64)a : 0));
  }
}

// C's / and %, but dividing by zero gives 0. With no branch and no %, a quotient and its remainder share a division.
template <class T> PT_DEVICE T truncdiv(T a, T b) {
  const bool is_special = b == 0 || (is_signed<T> && b == (T)-1);
  const T quotient = (T)(a / (is_special ? (T)1 : b));
  return mul(quotient, is_special ? b : (T)1);
}
template <class T> PT_DEVICE T truncmod(T a, T b) { return sub(b == 0 ? (T)0 : a, mul(truncdiv(a, b), b)); }

namespace detail {
// a // b from one division of magnitudes, which is the cheapest kind: a negative quotient is ~((|a| - 1) / |b|).
template <class T, class Divide> PT_DEVICE T floored(T a, T b, Divide divide) {
  using U = Unsigned<T>;
  const bool is_below = a != 0 && is_negative(a) != is_negative(b);
  const U n = is_negative(a) ? neg(a) : a, d = is_negative(b) ? neg(b) : b;
  const U quotient = divide((U)(n - is_below), d ? d : (U)1);
  return b == 0 ? (T)0 : (T)(is_below ? ~quotient : quotient);
}
template <class T> PT_DEVICE T floored(T a, T b) {
  return floored(a, b, [](Unsigned<T> n, Unsigned<T> d) { return (Unsigned<T>)(n / d); });
}
template <class T> PT_DEVICE T left_over(T a, T b, T quotient) { return b == 0 ? (T)0 : sub(a, mul(quotient, b)); }
}  // namespace detail

// Python's // and %, given the words of 2^63 / |b|, rounded up. The product is exact for magnitudes up to 2^31.
// `Positive` says that a >= 0 and b > 0.
template <class T, bool Positive = false> PT_DEVICE T floordiv_by(T a, T b, unsigned high, unsigned low) {
  const auto divide = [=](Unsigned<T> n, Unsigned<T> d) -> Unsigned<T> {
    if (sizeof(T) == 8 && (n | d) >> 31) return n / d;
    return ((u64)high * (unsigned)n + mulhi(low, (unsigned)n)) >> 31;
  };
  return Positive ? (T)divide(a, b) : detail::floored(a, b, divide);
}
template <class T, bool Positive = false> PT_DEVICE T mod_by(T a, T b, unsigned high, unsigned low) {
  const T quotient = floordiv_by<T, Positive>(a, b, high, low);
  return Positive ? sub(a, mul(quotient, b)) : detail::left_over(a, b, quotient);
}

// The same without an inverse, and with no branch. Each estimate is too low by under 2^-20 of itself, and by the
// fraction that it drops, so four leave less than twice the divisor.
template <class T> PT_DEVICE T long_floordiv(T a, T b) {
  return detail::floored(a, b, [](u64 n, u64 d) {
    const float inverse = moderate_reciprocal((float)d) * (1 - 0x1p-21f);
    u64 quotient = 0;
#pragma unroll
    for (int round = 0; round < 4; ++round) {
      const u64 part = (u64)((float)n * inverse);
      quotient += part, n -= part * d;
    }
    return quotient + (n >= d);
  });
}
template <class T> PT_DEVICE T long_mod(T a, T b) { return detail::left_over(a, b, long_floordiv(a, b)); }

// Python's % and //, likewise.
template <class T> PT_DEVICE T mod(T a, T b) {
  if constexpr (is_integer<T>) {
    return detail::left_over(a, b, detail::floored(a, b));
  } else {
    T rest;
    if constexpr (same<T, float>) rest = fmodf(a, b);
    else rest = fmod(a, b);
    if (rest == 0) return b < 0 ? -(T)0 : (T)0;
    return is_negative(rest) != is_negative(b) ? (T)(rest + b) : rest;
  }
}

template <class T> PT_DEVICE T floordiv(T a, T b) {
  if constexpr (is_integer<T>) {
    return detail::floored(a, b);
  } else {
    if (b == 0) return a / b;
    T rest = (T)fmod((double)a, (double)b), quotient = (a - rest) / b;
    if (rest != 0 && (rest < 0) != (b < 0)) quotient -= 1;
    if (quotient == 0) return (T)copysign(0.0, (double)(a / b));
    T whole = (T)floor((double)quotient);
    return quotient - whole > (T)0.5 ? whole + 1 : whole;
  }
}

// values[i] /= divisor, correctly rounded. The compiler's own division finds the reciprocal anew for each
// element, and branches after each. Given the rounded reciprocal, one correction by the remainder is exact
// (Markstein) as long as nothing is subnormal or overflows; anything near that is divided the usual way.
template <int N> PT_DEVICE void divide_all(ptr<float> values, float divisor) {
  const float reciprocal = moderate_reciprocal(divisor);
  const bool moderate = fabsf(divisor) > 0x1p-100f && fabsf(divisor) < 0x1p100f;
  const float least = moderate ? fmaxf(0x1p-100f * fabsf(reciprocal), 0x1p-120f) : nan<float>();
  float quotients[N], smallest = infinity<float>();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float dividend = values[i], estimate = dividend * reciprocal;
    quotients[i] = fmaf(fmaf(-divisor, estimate, dividend), reciprocal, estimate);
    smallest = min_or_nan(smallest, fabsf(quotients[i]));
  }
  if (!(smallest >= least)) {
#pragma unroll
    for (int i = 0; i < N; ++i) quotients[i] = values[i];
#pragma unroll 1
    for (int turn = 0; turn < N; ++turn) {  // the registers rotate, so that there is one division to compile
      const float quotient = quotients[0] / divisor;
#pragma unroll
      for (int i = 0; i + 1 < N; ++i) quotients[i] = quotients[i + 1];
      quotients[N - 1] = quotient;
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = quotients[i];
}

// A negative exponent gives the truncated reciprocal.
template <class T> PT_DEVICE T power(T base, T exponent) {
  if (is_negative(exponent)) return abs(base) != 1 ? (T)0 : exponent & 1 ? base : (T)1;
  T result = 1;
  for (; exponent; exponent >>= 1, base = mul(base, base))
    if (exponent & 1) result = mul(result, base);
  return result;
}

// max and min skip NaN; max_nan and min_nan keep it.
template <class T> PT_DEVICE T max(T a, T b) {
  if constexpr (same<T, float>) return fmaxf(a, b);
  else if constexpr (same<T, double>) return fmax(a, b);
  else return a > b ? a : b;
}
template <class T> PT_DEVICE T min(T a, T b) {
  if constexpr (same<T, float>) return fminf(a, b);
  else if constexpr (same<T, double>) return fmin(a, b);
  else return a < b ? a : b;
}
// Python's max and min keep the first operand unless the second is beyond it.
template <class T> PT_DEVICE T max_first(T a, T b) { return b > a ? b : a; }
template <class T> PT_DEVICE T min_first(T a, T b) { return b < a ? b : a; }
template <class T> PT_DEVICE T max_nan(T a, T b) {
  if constexpr (same<T, float>) return max_or_nan(a, b);
  else return a > b || a != a ? a : b;
}
template <class T> PT_DEVICE T min_nan(T a, T b) {
  if constexpr (same<T, float>) return min_or_nan(a, b);
  else return a < b || a != a ? a : b;
}

}  // namespace pt
