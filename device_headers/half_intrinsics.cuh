// The functions of cuda_fp16.h and cuda_bf16.h, for the user's own code. The emulator translates their PTX.
// All are templates, so a function of the user's that has the same name and parameters comes first.
#pragma once
#include <prelude.cuh>

#define PT_INTRINSIC template <class = void> PT_DEVICE
#define PT_OF_T template <class T> PT_DEVICE

namespace pt {

PT_OF_T unsigned word(Pair<T> a) { return bit_cast<unsigned>(a); }

// ------------------------------------------------------------------ arithmetic

#if __CUDA_ARCH__ >= 800
// One instruction for both formats. %0 is the result.
#define PT_PTX(head, tail, ...) \
  if constexpr (same<T, half>) asm(head ".f16" tail : __VA_ARGS__); else asm(head ".bf16" tail : __VA_ARGS__)

#define PT_FMA(suffix, head) \
  PT_OF_T Narrow<T> __hfma##suffix(Narrow<T> a, Narrow<T> b, Narrow<T> c) { \
    PT_PTX(head, " %0, %0, %1, %2;", "+h"(a.bits) : "h"(b.bits), "h"(c.bits)); \
    return a; \
  } \
  PT_OF_T Pair<T> __hfma2##suffix(Pair<T> a, Pair<T> b, Pair<T> c) { \
    unsigned d; \
    PT_PTX(head, "x2 %0, %1, %2, %3;", "=r"(d) : "r"(word(a)), "r"(word(b)), "r"(word(c))); \
    return bit_cast<Pair<T>>(d); \
  }
PT_FMA(, "fma.rn")
PT_FMA(_relu, "fma.rn.relu")
#undef PT_FMA

#define PT_EXTREME(one, two, head) \
  PT_OF_T Narrow<T> one(Narrow<T> a, Narrow<T> b) { \
    PT_PTX(head, " %0, %0, %1;", "+h"(a.bits) : "h"(b.bits)); \
    return a; \
  } \
  PT_OF_T Pair<T> two(Pair<T> a, Pair<T> b) { \
    unsigned d; \
    PT_PTX(head, "x2 %0, %1, %2;", "=r"(d) : "r"(word(a)), "r"(word(b))); \
    return bit_cast<Pair<T>>(d); \
  }
PT_EXTREME(__hmax, __hmax2, "max")
PT_EXTREME(__hmin, __hmin2, "min")
PT_EXTREME(__hmax_nan, __hmax2_nan, "max.NaN")
PT_EXTREME(__hmin_nan, __hmin2_nan, "min.NaN")
#undef PT_EXTREME
#undef PT_PTX
#else
PT_OF_T Narrow<T> __hfma(Narrow<T> a, Narrow<T> b, Narrow<T> c) {
  if constexpr (same<T, half>) {
    asm("fma.rn.f16 %0, %0, %1, %2;" : "+h"(a.bits) : "h"(b.bits), "h"(c.bits));
  } else {
    const float x = a, y = b, z = c;
    float down, up;
    asm("fma.rm.f32 %0, %1, %2, %3;" : "=f"(down) : "f"(x), "f"(y), "f"(z));
    asm("fma.rp.f32 %0, %1, %2, %3;" : "=f"(up) : "f"(x), "f"(y), "f"(z));
    a.bits = bfloat16_between(down, up);
  }
  return a;
}
PT_OF_T Pair<T> __hfma2(Pair<T> a, Pair<T> b, Pair<T> c) {
  if constexpr (same<T, half>) {
    unsigned d;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(word(a)), "r"(word(b)), "r"(word(c)));
    return bit_cast<Pair<T>>(d);
  } else {
    return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
  }
}

#define PT_EXTREME(one, two, name) \
  PT_OF_T Narrow<T> one(Narrow<T> a, Narrow<T> b) { return name##16(a.own(), b.own()); } \
  PT_OF_T Pair<T> two(Pair<T> a, Pair<T> b) { return {one(a.x, b.x), one(a.y, b.y)}; }
PT_EXTREME(__hmax, __hmax2, max)
PT_EXTREME(__hmin, __hmin2, min)
PT_EXTREME(__hmax_nan, __hmax2_nan, max_nan)
PT_EXTREME(__hmin_nan, __hmin2_nan, min_nan)
#undef PT_EXTREME

PT_OF_T Narrow<T> __hfma_relu(Narrow<T> a, Narrow<T> b, Narrow<T> c) {
  return __hmax_nan(__hfma(a, b, c), Narrow<T>::bitcast(0));
}
PT_OF_T Pair<T> __hfma2_relu(Pair<T> a, Pair<T> b, Pair<T> c) {
  return __hmax2_nan(__hfma2(a, b, c), bit_cast<Pair<T>>(0u));
}
#endif

PT_OF_T Pair<T> both(u16 bits) { return bit_cast<Pair<T>>(bits * 0x10001u); }
PT_OF_T Narrow<T> saturated(Narrow<T> a) { return __hmin(__hmax(a, Narrow<T>::bitcast(0)), Narrow<T>(1.0f)); }
PT_OF_T Pair<T> saturated(Pair<T> a) { return __hmin2(__hmax2(a, both<T>(0)), both<T>(one_bits<T>)); }

#define PT_ARITHMETIC(name, symbol, paired) \
  PT_OF_T Narrow<T> name(Narrow<T> a, Narrow<T> b) { return a symbol b; } \
  PT_OF_T Narrow<T> name##_rn(Narrow<T> a, Narrow<T> b) { return a symbol b; } \
  PT_OF_T Narrow<T> name##_sat(Narrow<T> a, Narrow<T> b) { return saturated(a symbol b); } \
  PT_OF_T Pair<T> name##2(Pair<T> a, Pair<T> b) { return paired; } \
  PT_OF_T Pair<T> name##2_rn(Pair<T> a, Pair<T> b) { return paired; } \
  PT_OF_T Pair<T> name##2_sat(Pair<T> a, Pair<T> b) { return saturated(paired); }
PT_ARITHMETIC(__hadd, +, __hfma2(b, both<T>(one_bits<T>), a))
PT_ARITHMETIC(__hsub, -, __hfma2(b, both<T>(one_bits<T> | 0x8000), a))
PT_ARITHMETIC(__hmul, *, __hfma2(a, b, both<T>(0x8000)))
PT_ARITHMETIC(__hdiv, /, a / b)
#undef PT_ARITHMETIC

PT_OF_T Pair<T> __h2div(Pair<T> a, Pair<T> b) { return a / b; }
PT_OF_T Narrow<T> __hfma_sat(Narrow<T> a, Narrow<T> b, Narrow<T> c) { return saturated(__hfma(a, b, c)); }
PT_OF_T Pair<T> __hfma2_sat(Pair<T> a, Pair<T> b, Pair<T> c) { return saturated(__hfma2(a, b, c)); }
PT_OF_T Pair<T> __hcmadd(Pair<T> a, Pair<T> b, Pair<T> c) {
  return {__hfma(-a.y, b.y, __hfma(a.x, b.x, c.x)), __hfma(a.y, b.x, __hfma(a.x, b.y, c.y))};
}

// These work in float, and round once more.
#define PT_UNARY(one, two, value) \
  PT_OF_T Narrow<T> one(Narrow<T> a) { const float x = a; return value; } \
  PT_OF_T Pair<T> two(Pair<T> a) { return {one(a.x), one(a.y)}; }
#define PT_MATH(name) PT_UNARY(h##name, h2##name, name##f(x))
PT_UNARY(__hneg, __hneg2, -x)
PT_UNARY(__habs, __habs2, fabsf(x))
PT_UNARY(hrcp, h2rcp, 1.0f / x)
PT_UNARY(htanh_approx, h2tanh_approx, tanhf(x))
PT_MATH(sqrt) PT_MATH(rsqrt) PT_MATH(exp) PT_MATH(exp2) PT_MATH(exp10) PT_MATH(log) PT_MATH(log2) PT_MATH(log10)
PT_MATH(sin) PT_MATH(cos) PT_MATH(tanh) PT_MATH(trunc) PT_MATH(ceil) PT_MATH(floor) PT_MATH(rint)
#undef PT_MATH
#undef PT_UNARY

// ------------------------------------------------------------------ comparisons

#define PT_COMPARISON(name, u, holds) \
  PT_OF_T bool __h##name##u(Narrow<T> a, Narrow<T> b) { return holds; } \
  PT_OF_T bool __hb##name##u##2(Pair<T> a, Pair<T> b) { return __h##name##u(a.x, b.x) && __h##name##u(a.y, b.y); } \
  PT_OF_T unsigned __h##name##u##2_mask(Pair<T> a, Pair<T> b) { \
    return __h##name##u(a.x, b.x) * 0xffffu | __h##name##u(a.y, b.y) * 0xffff0000u; \
  } \
  PT_OF_T Pair<T> __h##name##u##2(Pair<T> a, Pair<T> b) { \
    return bit_cast<Pair<T>>(__h##name##u##2_mask(a, b) & one_bits<T> * 0x10001u); \
  }
#define PT_COMPARISONS(name, holds) PT_COMPARISON(name, , holds) PT_COMPARISON(name, u, a != a || b != b || holds)
PT_COMPARISONS(eq, a == b)
PT_COMPARISONS(ne, a < b || a > b)
PT_COMPARISONS(le, a <= b)
PT_COMPARISONS(ge, a >= b)
PT_COMPARISONS(lt, a < b)
PT_COMPARISONS(gt, a > b)
#undef PT_COMPARISONS
#undef PT_COMPARISON

PT_OF_T bool __hisnan(Narrow<T> a) { return a != a; }
PT_OF_T Pair<T> __hisnan2(Pair<T> a) { return __hneu2(a, a); }
PT_OF_T int __hisinf(Narrow<T> a) { return (a == infinity<float>()) - (a == -infinity<float>()); }

// ------------------------------------------------------------------ memory and warps

PT_OF_T float __low2float(Pair<T> a) { return a.x; }
PT_OF_T float __high2float(Pair<T> a) { return a.y; }
PT_OF_T Pair<T> __lowhigh2highlow(Pair<T> a) { return {a.y, a.x}; }

#define PT_BY_BITS(Type, Bits) \
  PT_LOAD(Type, Bits, __ldg) PT_LOAD(Type, Bits, __ldca) PT_LOAD(Type, Bits, __ldcg) \
  PT_LOAD(Type, Bits, __ldcs) PT_LOAD(Type, Bits, __ldlu) PT_LOAD(Type, Bits, __ldcv) \
  PT_STORE(Type, Bits, __stwb) PT_STORE(Type, Bits, __stcg) PT_STORE(Type, Bits, __stcs) PT_STORE(Type, Bits, __stwt) \
  PT_SHUFFLE(Type, Bits, __shfl_sync) PT_SHUFFLE(Type, Bits, __shfl_xor_sync) \
  PT_SHUFFLE(Type, Bits, __shfl_up_sync) PT_SHUFFLE(Type, Bits, __shfl_down_sync)
#define PT_LOAD(Type, Bits, name) PT_OF_T Type name(const Type* p) { return bit_cast<Type>(::name((const Bits*)p)); }
#define PT_STORE(Type, Bits, name) PT_OF_T void name(Type* p, Type value) { ::name((Bits*)p, bit_cast<Bits>(value)); }
#define PT_SHUFFLE(Type, Bits, name) \
  PT_OF_T Type name(unsigned mask, Type value, int operand, int width = 32) { \
    return bit_cast<Type>((Bits)::name(mask, (unsigned)bit_cast<Bits>(value), operand, width)); \
  }
PT_BY_BITS(Narrow<T>, Unsigned<T>)
PT_BY_BITS(Pair<T>, unsigned)
#undef PT_SHUFFLE
#undef PT_STORE
#undef PT_LOAD
#undef PT_BY_BITS

// Before sm_90 there is no instruction for bfloat16.
template <class Bits, class Sum> PT_DEVICE Sum add_by_exchange(Sum* p, Sum value) {
  for (Bits old = *(volatile Bits*)p, seen;; old = seen)
    if ((seen = atomicCAS((Bits*)p, old, bit_cast<Bits>(bit_cast<Sum>(old) + value))) == old) return bit_cast<Sum>(old);
}
#define PT_ATOMIC_ADD(Type, Bits, lanes, constraint) \
  PT_OF_T Type atomicAdd(Type* p, typename ForUser<Type>::type value) { \
    Bits bits = bit_cast<Bits>(value); \
    if constexpr (same<T, half>) \
      asm volatile("atom.add.noftz.f16" lanes " %0, [%1], %0;" : constraint(bits) : "l"(p) : "memory"); \
    else if constexpr (__CUDA_ARCH__ >= 900) \
      asm volatile("atom.add.noftz.bf16" lanes " %0, [%1], %0;" : constraint(bits) : "l"(p) : "memory"); \
    else \
      return add_by_exchange<Bits>(p, value); \
    return bit_cast<Type>(bits); \
  }
PT_ATOMIC_ADD(Narrow<T>, u16, "", "+h")
PT_ATOMIC_ADD(Pair<T>, unsigned, "x2", "+r")
#undef PT_ATOMIC_ADD

// ------------------------------------------------------------------ conversions

// Towards zero; or, for a `Direction` of 1 or -1, towards that infinity.
template <class T, int Direction> PT_DEVICE Narrow<T> directed(float x) {
  Narrow<T> result;
  if constexpr (same<T, bfloat16>) {  // which has an instruction for the other two only from sm_90 on
#if __CUDA_ARCH__ >= 800
    asm("cvt.rz.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
    result.bits = truncate_to_bfloat16(x);
#endif
    const unsigned bits = bit_cast<unsigned>(x);
    if constexpr (Direction != 0) result.bits += x == x && bits & 0xffff && bits >> 31 == (Direction < 0);
  } else if constexpr (Direction == 0) {
    asm("cvt.rz.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  } else if constexpr (Direction > 0) {
    asm("cvt.rp.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  } else {
    asm("cvt.rm.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  }
  return result;
}

PT_OF_T Pair<T> nearest(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned d;
  if constexpr (same<T, half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return bit_cast<Pair<T>>(d);
#else
  return {low, high};
#endif
}

// Of an integer that `cast` has saturated to at least 32 bits.
template <class To, class From> PT_DEVICE To clamped(From x) {
  if constexpr (sizeof(To) == sizeof(From)) return x;
  constexpr From most = (Unsigned<To>)-1 >> is_signed<To>;
  return x > most ? most : is_signed<To> && x < ~most ? ~most : x;
}

}  // namespace pt

// An integer goes by way of float, and rounding twice in one direction is rounding once.
#define PT_DIRECTED(name, integer, Integer, wide, mode, direction) \
  PT_INTRINSIC pt::Narrow<pt::name> __##integer##2##name##mode(Integer x) { \
    return pt::directed<pt::name, direction>(__##wide##2float##mode(x)); \
  } \
  PT_TO_INTEGER(name, integer, Integer, wide, mode)
#define PT_TO_INTEGER(name, integer, Integer, wide, mode) \
  PT_INTRINSIC Integer __##name##2##integer##mode(pt::Narrow<pt::name> x) { \
    return pt::clamped<Integer>(__float2##wide##mode(x)); \
  }
#define PT_INTEGER(name, integer, Integer, wide) \
  PT_INTRINSIC pt::Narrow<pt::name> __##integer##2##name##_rn(Integer x) { return x; } \
  PT_TO_INTEGER(name, integer, Integer, wide, _rn) \
  PT_DIRECTED(name, integer, Integer, wide, _rz, 0) \
  PT_DIRECTED(name, integer, Integer, wide, _ru, 1) \
  PT_DIRECTED(name, integer, Integer, wide, _rd, -1)

#define PT_CONVERSIONS(name, One, Two) \
  PT_INTRINSIC One __double2##name(double x) { return x; } \
  PT_INTRINSIC One __float2##name(float x) { return x; } \
  PT_INTRINSIC One __float2##name##_rn(float x) { return x; } \
  PT_INTRINSIC One __float2##name##_rz(float x) { return pt::directed<pt::name, 0>(x); } \
  PT_INTRINSIC One __float2##name##_ru(float x) { return pt::directed<pt::name, 1>(x); } \
  PT_INTRINSIC One __float2##name##_rd(float x) { return pt::directed<pt::name, -1>(x); } \
  PT_INTRINSIC float __##name##2float(One x) { return x; } \
  PT_INTRINSIC One __ushort_as_##name(pt::u16 bits) { return One::bitcast(bits); } \
  PT_INTRINSIC One __short_as_##name(short bits) { return One::bitcast(bits); } \
  PT_INTRINSIC pt::u16 __##name##_as_ushort(One x) { return x.bits; } \
  PT_INTRINSIC short __##name##_as_short(One x) { return x.bits; } \
  PT_INTRINSIC Two make_##name##2(One x, One y) { return {x, y}; } \
  PT_INTRINSIC Two __halves2##name##2(One x, One y) { return {x, y}; } \
  PT_INTRINSIC Two __##name##2##name##2(One x) { return {x, x}; } \
  PT_INTRINSIC Two __float2##name##2_rn(float x) { return pt::nearest<pt::name>(x, x); } \
  PT_INTRINSIC Two __floats2##name##2_rn(float x, float y) { return pt::nearest<pt::name>(x, y); } \
  PT_INTRINSIC Two __float22##name##2_rn(float2 a) { return pt::nearest<pt::name>(a.x, a.y); } \
  PT_INTRINSIC float2 __##name##22float2(Two a) { return {a.x, a.y}; } \
  PT_INTRINSIC One __low2##name(Two a) { return a.x; } \
  PT_INTRINSIC One __high2##name(Two a) { return a.y; } \
  PT_INTRINSIC Two __low2##name##2(Two a) { return {a.x, a.x}; } \
  PT_INTRINSIC Two __high2##name##2(Two a) { return {a.y, a.y}; } \
  PT_INTRINSIC Two __lows2##name##2(Two a, Two b) { return {a.x, b.x}; } \
  PT_INTRINSIC Two __highs2##name##2(Two a, Two b) { return {a.y, b.y}; } \
  PT_INTEGER(name, short, short, int) PT_INTEGER(name, ushort, pt::u16, uint) \
  PT_INTEGER(name, int, int, int) PT_INTEGER(name, uint, unsigned, uint) \
  PT_INTEGER(name, ll, pt::i64, ll) PT_INTEGER(name, ull, pt::u64, ull) \
  PT_TO_INTEGER(name, char, pt::i8, int, _rz) PT_TO_INTEGER(name, uchar, pt::u8, uint, _rz)
PT_CONVERSIONS(half, half_t, half2)
PT_CONVERSIONS(bfloat16, bfloat16_t, nv_bfloat162)
#undef PT_CONVERSIONS
#undef PT_INTEGER
#undef PT_TO_INTEGER
#undef PT_DIRECTED
#undef PT_OF_T
#undef PT_INTRINSIC
