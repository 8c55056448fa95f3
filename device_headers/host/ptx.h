// What translated inline PTX is made of: pytile/cpu/ptx.py writes calls of these. A register is a u64.
#pragma once
#include <addresses.cuh>

#include "ptx_interface.h"

namespace pt::ptx {

template <class T> u64 in(T value) {
  u64 bits = 0;
  if constexpr (is_signed<T>) bits = value;
  else __builtin_memcpy(&bits, &value, sizeof value);
  return bits;
}
template <class T> void out(T& to, u64 bits) { __builtin_memcpy((void*)&to, &bits, sizeof to); }

// ------------------------------------------------------------------ conversions

template <class T> double to_float(T x, Float format, Rounding rounding) {
  if constexpr (sizeof(T) < 8) return x;
  else return x ? compute('f', format, rounding, x >> 32, 0x1p32, (unsigned)x) : 0;
}

// NaN gives 0, but the sign bit alone from a double or for 64 bits.
template <class T> T to_integer(double x, Float format, Rounding rounding) {
  constexpr T most = (Unsigned<T>)-1 >> is_signed<T>, least = is_signed<T> ? -most - 1 : 0;
  if (x != x) return sizeof(T) == 8 || format.mantissa == 52 ? (T)(1ull << (8 * sizeof(T) - 1)) : 0;
  x = whole(x, rounding);
  return x >= (double)most ? most : x <= (double)least ? least : (T)x;
}

template <class T> T saturated(__int128 x) {
  constexpr T most = (Unsigned<T>)-1 >> is_signed<T>, least = is_signed<T> ? -most - 1 : 0;
  return x > most ? most : x < least ? least : x;
}

inline double greater(double a, double b, bool keeps_nan) {
  if (a != a || b != b) return (a != a) == keeps_nan ? a : b;
  return a > b || (a == b && __builtin_signbit(b)) ? a : b;
}

// ------------------------------------------------------------------ integers

template <class T> T high(T a, T b) { return (unsigned __int128)(__int128)a * (__int128)b >> 8 * sizeof(T); }
template <class T> T quotient(T a, T b) { return b == 0 ? -1 : is_signed<T> && b == (T)-1 ? 0 - a : a / b; }
template <class T> T remainder(T a, T b) { return b == 0 ? -1 : a - quotient(a, b) * b; }
template <class T> T shift_left(T a, unsigned n) { return n < 8 * sizeof(T) ? (u64)a << n : 0; }
template <class T> T shift_right(T a, unsigned n) { return n < 8 * sizeof(T) ? a >> n : -(a < 0); }

inline unsigned funnel(unsigned low, unsigned high, unsigned n, bool left, bool clamps) {
  n = clamps ? (n < 32 ? n : 32) : n & 31;
  return ((u64)high << 32 | low) >> (left ? 32 - n : n);
}

inline unsigned lop3(unsigned a, unsigned b, unsigned c, unsigned table) {
  unsigned d = 0;
  for (int i = 0; i < 8; ++i) d |= table >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0;
  return d;
}

// The top bit of a selector asks for its byte's sign.
inline unsigned prmt(unsigned low, unsigned high, unsigned selectors) {
  unsigned d = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const i8 byte = ((u64)high << 32 | low) >> 8 * (selectors & 7);
    d |= (unsigned)(u8)(selectors & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return d;
}

template <class T> T brev(T a) {
  u64 d = 0;
  for (unsigned i = 0; i < 8 * sizeof(T); ++i) d = d << 1 | (a >> i & 1);
  return d;
}

template <class T> T bfe(T a, u8 start, u8 length) {
  constexpr int top = 8 * sizeof(T) - 1;
  const u64 sign = is_signed<T> && length && a >> (start + length - 1 < top ? start + length - 1 : top) & 1;
  u64 d = 0;
  for (int i = 0; i <= top; ++i) d |= (i < length && start + i <= top ? a >> (start + i) & 1 : sign) << i;
  return d;
}

template <class T> T bfi(T field, T a, u8 start, u8 length) {
  const T mask = shift_left<T>(shift_left<T>(1, length) - 1, start);
  return (a & ~mask) | (shift_left(field, start) & mask);
}

// The place of the highest bit that is no copy of the sign, or -1.
template <class T> int bfind(T a) { return 63 - count_leading_zeros((Unsigned<T>)(a < 0 ? ~a : a)); }

// Adds to `sum` the products of the `A`s that `a` holds and the lowest bytes of `b`.
template <class A, class B> unsigned dot(unsigned a, unsigned b, unsigned sum) {
  for (unsigned i = 0; i < 4 / sizeof(A); ++i) sum += (A)(a >> 8 * sizeof(A) * i) * (B)(b >> 8 * i);
  return sum;
}

// ------------------------------------------------------------------ warps

// `mode` is the first letter of "up", "down", "bfly" or "idx". `limits` has the segment's mask, and its last lane.
inline unsigned shfl(char mode, unsigned value, int operand, int limits, unsigned mask, u64* in_range, PT_CALLER) {
  const int lane = thread_index() % 32, segment = limits >> 8 & 31, first = lane & segment, b = operand & 31;
  const int last = first | (limits & 31 & ~segment);
  const int source = mode == 'u' ? lane - b : mode == 'd' ? lane + b : mode == 'b' ? lane ^ b : first | (b & ~segment);
  const bool is_valid = mode == 'u' ? source >= last : source <= last;
  if (in_range) *in_range = is_valid;
  return shuffle<unsigned>(mask, value, is_valid ? source : lane, 32, file, line);
}

// Calls `take` with each lane of the mask, and that lane's value.
template <class T, class Take> void gather(unsigned mask, T value, Take take, PT_CALLER) {
  for (int lane = 0; lane < 32; ++lane)
    if (mask >> lane & 1) take(lane, shuffle<T>(mask, value, lane, 32, file, line));
}

template <class T, class Combine> T redux(unsigned mask, T value, Combine combine) {
  T total = value;
  gather(mask, value, [&](int lane, T other) { total = lane == thread_index() % 32 ? total : combine(total, other); });
  return total;
}

template <class T> unsigned match(unsigned mask, T value) {
  unsigned equal = 0;
  gather(mask, in(value), [&](int lane, u64 other) { equal |= (unsigned)(other == in(value)) << lane; });
  return equal;
}

// ------------------------------------------------------------------ memory
// What an instruction knows to be global is checked as the kernel's own accesses are.

inline char* aligned(u64 address, int bytes, PT_CALLER) {
  host::mark(file, line);
  if (address % bytes) host::fail("misaligned access: the address in this PTX is no multiple of the access's size");
  return (char*)address;
}
inline u64 from_shared(u64 offset) { return (u64)shared_window() + (int)offset; }
inline u64 to_shared(u64 address) { return address - (u64)shared_window(); }

template <class T> T load(char* at, bool is_global) {
  return *(const T*)(is_global ? host::read(host::indirect_area(at, at, 1), at, sizeof(T)) : at);
}
template <class T> void store(char* at, bool is_global, T value) {
  is_global ? host::write(host::indirect_area(at, at, 1), at, sizeof(T), &value) : (void)(*(T*)at = value);
}

template <class T, class Update> T atomic(T* p, bool reads, bool writes, Order order, Update update) {
  begin_atomic(p, sizeof(T), reads, writes, order);
  const T old = *p, next = update(old);
  if (writes) *p = next;
  end_atomic(p, in(old) != in(next));
  return old;
}

}  // namespace pt::ptx
