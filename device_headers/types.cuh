// The names of the scalar types, and their traits. NVRTC has no standard library.
#pragma once

// The GPU that runs the code, which is a later one if the driver compiles the PTX for it.
#ifndef PT_HARDWARE
#define PT_HARDWARE __CUDA_ARCH__
#endif

namespace pt {

using i8 = signed char;
using i16 = short;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u64 = unsigned long long;

// Defined in scalar.cuh.
struct half;
struct bfloat16;
struct e4m3;
struct e5m2;
struct e8m0;
template <int Exponent, int Mantissa> struct Minifloat;
using e2m1 = Minifloat<2, 1>;
using e2m3 = Minifloat<2, 3>;
using e3m2 = Minifloat<3, 2>;

enum Order { relaxed, acquire, release, acq_rel, seq_cst };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T> constexpr bool is_signed = same<T, i8> || same<T, i16> || same<T, int> || same<T, i64>;
template <class T>
constexpr bool is_integer = is_signed<T> || same<T, u8> || same<T, u16> || same<T, unsigned> || same<T, u64>;
template <class T>
constexpr bool is_narrow_float = same<T, half> || same<T, bfloat16> || same<T, e4m3> || same<T, e5m2> || same<T, e8m0>;
template <int Exponent, int Mantissa> constexpr bool is_narrow_float<Minifloat<Exponent, Mantissa>> = true;

template <int Bytes> struct UnsignedOfSize;
template <> struct UnsignedOfSize<1> { using type = u8; };
template <> struct UnsignedOfSize<2> { using type = u16; };
template <> struct UnsignedOfSize<4> { using type = unsigned; };
template <> struct UnsignedOfSize<8> { using type = u64; };
template <class T> using Unsigned = typename UnsignedOfSize<sizeof(T)>::type;

}  // namespace pt
