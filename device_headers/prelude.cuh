// What the user's own device functions may take for granted, in place of the CUDA toolkit's headers.
// Only a program that has such code includes it.
#pragma once
#include <scalar.cuh>
#ifndef __CUDACC__
#include <dialect.h>
#endif

#define TL_DEVICE __device__ __forceinline__

using int8_t = pt::i8;
using int16_t = pt::i16;
using int32_t = int;
using int64_t = pt::i64;
using uint8_t = pt::u8;
using uint16_t = pt::u16;
using uint32_t = unsigned;
using uint64_t = pt::u64;
using uintptr_t = pt::u64;
using uchar = pt::u8;
using ushort = pt::u16;
using uint = unsigned;

namespace pt {

// A narrow float that converts from any number unasked, as CUDA's do.
template <class T> struct Narrow : T {
  Narrow() = default;
  PT_DEVICE Narrow(T x) : T(x) {}
  template <class X, class = decltype(X() + 0.0f)> PT_DEVICE Narrow(X x) : T((float)x) {}
};

template <class T> struct alignas(4) Pair {
  Narrow<T> x, y;
};

#define PT_ARITHMETIC(symbol, name, result) \
  template <class T> PT_DEVICE Narrow<T> operator symbol(Narrow<T> a, Narrow<T> b) { \
    if constexpr (sizeof(T) == 2) return result; \
    else return (float)a symbol (float)b; \
  } \
  template <class T> \
  PT_DEVICE Pair<T> operator symbol(Pair<T> a, Pair<T> b) { return {a.x symbol b.x, a.y symbol b.y}; } \
  template <class T, class X> PT_DEVICE Narrow<T>& operator symbol##=(Narrow<T>& a, X b) { return a = a symbol b; } \
  template <class T> PT_DEVICE Pair<T>& operator symbol##=(Pair<T>& a, Pair<T> b) { return a = a symbol b; } \
  template <class T> PT_DEVICE Narrow<T> name(Narrow<T> a, Narrow<T> b) { return a symbol b; } \
  template <class T> PT_DEVICE Pair<T> name##2(Pair<T> a, Pair<T> b) { return a symbol b; }
PT_ARITHMETIC(+, __hadd, add16<T>(a, b))
PT_ARITHMETIC(-, __hsub, sub16<T>(a, b))
PT_ARITHMETIC(*, __hmul, mul16<T>(a, b))
PT_ARITHMETIC(/, __hdiv, (float)a / (float)b)
#undef PT_ARITHMETIC

template <class T> PT_DEVICE Narrow<T> __hfma(Narrow<T> a, Narrow<T> b, Narrow<T> c) {
  return bit_cast<T>(narrow_fma<T>(a.bits, b.bits, c.bits));
}
template <class T> PT_DEVICE Pair<T> __hfma2(Pair<T> a, Pair<T> b, Pair<T> c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
template <class T> PT_DEVICE unsigned __pack_half2(Narrow<T> low, Narrow<T> high) {
  return low.bits | (unsigned)high.bits << 16;
}
template <class T> PT_DEVICE float __low2float(Pair<T> a) { return a.x; }
template <class T> PT_DEVICE float __high2float(Pair<T> a) { return a.y; }

// The operands of a call, as the user's types.
template <class T, bool = is_narrow_float<T>> struct ForUser { using type = T; };
template <class T> struct ForUser<T, true> { using type = Narrow<T>; };
template <class T> PT_DEVICE typename ForUser<T>::type operand(T value) { return value; }

template <class T, bool Writes = false, class Stored> PT_DEVICE typename ForUser<T>::type* pointer(ptr<Stored> p) {
#ifdef __CUDACC__
  return (typename ForUser<T>::type*)p;
#else
  if (Writes) host::expose(p.area);
  return (typename ForUser<T>::type*)p.at;
#endif
}

}  // namespace pt

using half_t = pt::Narrow<pt::half>;
using bfloat16_t = pt::Narrow<pt::bfloat16>;
using fp8_e4_t = pt::Narrow<pt::e4m3>;
using fp8_e5_t = pt::Narrow<pt::e5m2>;
using half = half_t;
using __half = half_t;
using half2 = pt::Pair<pt::half>;
using __half2 = half2;
using nv_bfloat16 = bfloat16_t;
using __nv_bfloat16 = bfloat16_t;
using nv_bfloat162 = pt::Pair<pt::bfloat16>;
using __nv_bfloat162 = nv_bfloat162;

#define PT_CONVERSIONS(name, One, Two) \
  PT_DEVICE One __float2##name(float x) { return x; } \
  PT_DEVICE One __float2##name##_rn(float x) { return x; } \
  PT_DEVICE One __int2##name##_rn(int x) { return pt::cast<decltype(pt::name()), int>(x); } \
  PT_DEVICE float __##name##2float(One x) { return x; } \
  PT_DEVICE One __ushort_as_##name(pt::u16 bits) { return pt::bit_cast<One>(bits); } \
  PT_DEVICE pt::u16 __##name##_as_ushort(One x) { return x.bits; } \
  PT_DEVICE Two make_##name##2(One x, One y) { return {x, y}; } \
  PT_DEVICE Two __halves2##name##2(One x, One y) { return {x, y}; } \
  PT_DEVICE Two __##name##2##name##2(One x) { return {x, x}; } \
  PT_DEVICE Two __float2##name##2_rn(float x) { return {x, x}; } \
  PT_DEVICE Two __floats2##name##2_rn(float x, float y) { return {x, y}; } \
  PT_DEVICE float2 __##name##22float2(Two a) { return {a.x, a.y}; }
PT_CONVERSIONS(half, half_t, half2)
PT_CONVERSIONS(bfloat16, bfloat16_t, nv_bfloat162)
#undef PT_CONVERSIONS
