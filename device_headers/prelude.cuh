// What the user's own device functions may take for granted, in place of the CUDA toolkit's headers: the types.
// Only a program that has such code includes it. Their functions are in half_intrinsics.cuh and fp8_intrinsics.cuh.
#pragma once
#include <scalar.cuh>
#ifndef __CUDACC__
#include <dialect.h>
#endif

#define TL_DEVICE __device__ __forceinline__
#define TL_DEVICE_NOINLINE __device__ __noinline__
#define __asm__ asm
#define __volatile__ volatile

using int8_t = pt::i8;
using int16_t = pt::i16;
using int32_t = int;
using int64_t = pt::i64;
using uint8_t = pt::u8;
using uint16_t = pt::u16;
using uint32_t = unsigned;
using uint64_t = pt::u64;
using intptr_t = pt::i64;
using uintptr_t = pt::u64;
using uchar = pt::u8;
using ushort = pt::u16;
using uint = unsigned;

struct alignas(2) __half_raw { pt::u16 x; };
struct alignas(4) __half2_raw { pt::u16 x, y; };
struct alignas(2) __nv_bfloat16_raw { pt::u16 x; };
struct alignas(4) __nv_bfloat162_raw { pt::u16 x, y; };

namespace pt {

template <class T> struct Raw { struct One; struct Two; };
template <> struct Raw<half> { using One = __half_raw; using Two = __half2_raw; };
template <> struct Raw<bfloat16> { using One = __nv_bfloat16_raw; using Two = __nv_bfloat162_raw; };

// A narrow float that converts from any number unasked. It stands for both CUDA's type and CUTLASS's.
template <class T> struct Narrow {
  union { Unsigned<T> bits, storage, __x; };

  Narrow() = default;
  PT_DEVICE Narrow(T x) : bits(x.bits) {}
  PT_DEVICE Narrow(const typename Raw<T>::One& raw) : bits(raw.x) {}
  template <class X, class = decltype(X() + 0.0f)> PT_DEVICE Narrow(X x) {
    if constexpr (is_integer<X> || same<X, double>) bits = cast<T, X>(x).bits;
    else bits = T((float)x).bits;
  }
  PT_DEVICE operator float() const { return own(); }
  PT_DEVICE operator typename Raw<T>::One() const { return {bits}; }
  PT_DEVICE T own() const { return bit_cast<T>(bits); }

  PT_DEVICE static Narrow bitcast(Unsigned<T> raw) { return bit_cast<T>(raw); }
  PT_DEVICE Unsigned<T> raw() const { return bits; }
  PT_DEVICE Narrow to_half() const { return *this; }
  PT_DEVICE Narrow to_nv_bfloat16() const { return *this; }
};

template <class T> struct alignas(4) Pair {
  Narrow<T> x, y;

  Pair() = default;
  PT_DEVICE Pair(Narrow<T> low, Narrow<T> high) : x(low), y(high) {}
  PT_DEVICE Pair(const typename Raw<T>::Two& raw) : x(bit_cast<T>(raw.x)), y(bit_cast<T>(raw.y)) {}
  PT_DEVICE operator typename Raw<T>::Two() const { return {x.bits, y.bits}; }
};

#define PT_ARITHMETIC(symbol, result) \
  template <class T> PT_DEVICE Narrow<T> operator symbol(Narrow<T> a, Narrow<T> b) { \
    if constexpr (sizeof(T) == 2) return result; \
    else return (float)a symbol (float)b; \
  } \
  template <class T> \
  PT_DEVICE Pair<T> operator symbol(Pair<T> a, Pair<T> b) { return {a.x symbol b.x, a.y symbol b.y}; } \
  template <class T, class X> PT_DEVICE Narrow<T>& operator symbol##=(Narrow<T>& a, X b) { return a = a symbol b; } \
  template <class T> PT_DEVICE Pair<T>& operator symbol##=(Pair<T>& a, Pair<T> b) { return a = a symbol b; }
PT_ARITHMETIC(+, add16(a.own(), b.own()))
PT_ARITHMETIC(-, sub16(a.own(), b.own()))
PT_ARITHMETIC(*, mul16(a.own(), b.own()))
PT_ARITHMETIC(/, (float)a / (float)b)
#undef PT_ARITHMETIC

template <class T> PT_DEVICE Narrow<T> operator-(Narrow<T> a) { return -(float)a; }
template <class T> PT_DEVICE Pair<T> operator-(Pair<T> a) { return {-a.x, -a.y}; }
template <class T> PT_DEVICE bool operator==(Pair<T> a, Pair<T> b) { return a.x == b.x && a.y == b.y; }
template <class T> PT_DEVICE bool operator!=(Pair<T> a, Pair<T> b) { return a.x != b.x && a.y != b.y; }

// ------------------------------------------------------------------ the operands and the result of a call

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

// CUDA's type for so many lanes.
template <int N, class T> PT_DEVICE Pair<T> vector(Narrow<T>* p) { return {p[0], p[1]}; }
#define PT_VECTOR(name, T) \
  template <int N> PT_DEVICE auto vector(T* p) { \
    if constexpr (N == 2) return name##2{p[0], p[1]}; \
    else if constexpr (N == 3) return name##3{p[0], p[1], p[2]}; \
    else return name##4{p[0], p[1], p[2], p[3]}; \
  }
PT_VECTOR(char, i8) PT_VECTOR(uchar, u8) PT_VECTOR(short, i16) PT_VECTOR(ushort, u16) PT_VECTOR(int, int)
PT_VECTOR(uint, unsigned) PT_VECTOR(longlong, i64) PT_VECTOR(ulonglong, u64) PT_VECTOR(float, float)
PT_VECTOR(double, double)
#undef PT_VECTOR

template <class T, class X> PT_DEVICE T result(X value) {
  if constexpr (is_narrow_float<T>) return Narrow<T>(value).own();
  else return (T)value;
}

// Calls what was written as a kernel. As in a launch, a pointer may be to any type.
template <class... Parameters, class... Operands>
PT_DEVICE void call_as(void (*kernel)(Parameters...), Operands... all) {
  kernel((Parameters)all...);
}
template <auto Kernel, class... Operands> PT_DEVICE void launched(Operands... all) { call_as(Kernel, all...); }

// ------------------------------------------------------------------ the registers of T.asm, by their constraints

template <char Constraint> struct RegisterOf;
template <> struct RegisterOf<'h'> { using type = u16; };
template <> struct RegisterOf<'r'> { using type = unsigned; };
template <> struct RegisterOf<'l'> { using type = u64; };
template <> struct RegisterOf<'f'> { using type = float; };
template <> struct RegisterOf<'d'> { using type = double; };
template <char Constraint> using Register = typename RegisterOf<Constraint>::type;

template <char Constraint, class T> PT_DEVICE Register<Constraint> to_register(T value) { return value; }
template <char Constraint, class T> PT_DEVICE Register<Constraint> to_register(Narrow<T> value) { return value.bits; }
template <char Constraint, class T> PT_DEVICE Register<Constraint> to_register(T* p) {
  return Constraint == 'r' ? __cvta_generic_to_shared(p) : (u64)p;
}

template <class T, class R> PT_DEVICE T from_register(R value) {
  if constexpr (is_narrow_float<T>) return bit_cast<T>((Unsigned<T>)value);
  else return (T)value;
}
template <class T, class R> PT_DEVICE void set(T* to, R value) { *to = (T)value; }
template <class T, class R> PT_DEVICE void set(Narrow<T>* to, R value) { to->bits = value; }

}  // namespace pt

using half_t = pt::Narrow<pt::half>;
using bfloat16_t = pt::Narrow<pt::bfloat16>;
using fp8_e4_t = pt::Narrow<pt::e4m3>;
using fp8_e5_t = pt::Narrow<pt::e5m2>;
using half = half_t;
using __half = half_t;
using nv_half = half_t;
using __nv_half = half_t;
using half2 = pt::Pair<pt::half>;
using __half2 = half2;
using nv_half2 = half2;
using __nv_half2 = half2;
using nv_bfloat16 = bfloat16_t;
using __nv_bfloat16 = bfloat16_t;
using nv_bfloat162 = pt::Pair<pt::bfloat16>;
using __nv_bfloat162 = nv_bfloat162;

namespace cutlass {
using ::bfloat16_t;
using ::half_t;
using float_e4m3_t = fp8_e4_t;
using float_e5m2_t = fp8_e5_t;
}  // namespace cutlass
namespace cute {
using namespace cutlass;
}

#define CUDART_INF_F pt::infinity<float>()
#define CUDART_INF pt::infinity<double>()
#define CUDART_NAN_F pt::bit_cast<float>(0x7fffffff)
#define CUDART_PI_F 3.141592654f
#define CUDART_L2E_F 1.442695041f
#define CUDART_LN2_F 0.693147181f
#ifndef INFINITY
#define INFINITY pt::infinity<float>()
#define NAN pt::nan<float>()
#endif
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffffu
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
