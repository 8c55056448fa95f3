// The CPU twin of ../arithmetic.cuh. The host's own unit does the rounding.
#pragma once
#include <scalar.cuh>

#pragma GCC visibility push(default)
namespace pt::host {
void set_rounding(int mode);  // in the order of Mode
}
#pragma GCC visibility pop

namespace pt::ptx {

enum Mode { rn, rz, ru, rd };

template <class Operation> auto rounded(Mode mode, Operation operation) {
  host::set_rounding(mode);
  const volatile auto result = operation();
  host::set_rounding(rn);
  return result;
}

#define PT_ROUNDED(mode, T, f) \
  PT_DEVICE T add_##mode(T a, T b) { return rounded(mode, [=] { return a + b; }); } \
  PT_DEVICE T mul_##mode(T a, T b) { return rounded(mode, [=] { return a * b; }); } \
  PT_DEVICE T div_##mode(T a, T b) { return rounded(mode, [=] { return a / b; }); } \
  PT_DEVICE T sqrt_##mode(T a) { return rounded(mode, [=] { return sqrt##f(a); }); } \
  PT_DEVICE T fma_##mode(T a, T b, T c) { return rounded(mode, [=] { return fma##f(a, b, c); }); }
#define PT_MODE(mode) PT_ROUNDED(mode, float, f) PT_ROUNDED(mode, double, )
PT_MODE(rn) PT_MODE(rz) PT_MODE(ru) PT_MODE(rd)
#undef PT_MODE
#undef PT_ROUNDED

PT_DEVICE float rsqrt_rn(float a) { return rsqrtf(a); }

// The nearest value, or its neighbour if that lies on the wrong side.
template <class T> unsigned narrowed(unsigned bits, Mode mode) {
  const float exact = bit_cast<float>(bits);
  const T near(exact);
  const bool outwards = mode == (bits >> 31 ? rd : ru);
  return outwards ? near.bits + (fabsf(near) < fabsf(exact)) : near.bits - (fabsf(near) > fabsf(exact));
}
PT_DEVICE unsigned to_float16_rz(unsigned a) { return narrowed<half>(a, rz); }
PT_DEVICE unsigned to_float16_ru(unsigned a) { return narrowed<half>(a, ru); }
PT_DEVICE unsigned to_float16_rd(unsigned a) { return narrowed<half>(a, rd); }
PT_DEVICE unsigned to_bfloat16_rz(unsigned a) { return narrowed<bfloat16>(a, rz); }

template <class T, class Operation, class... Words> unsigned paired(Operation operation, Words... words) {
  auto lane = [=](int shift) { return (unsigned)T(operation((float)bit_cast<T>((u16)(words >> shift))...)).bits; };
  return lane(0) | lane(16) << 16;
}

// An inexact result is made odd, so that a second rounding equals a single one.
PT_DEVICE float fma_to_odd(float a, float b, float c) {
  const float below = fma_rd(a, b, c), above = fma_ru(a, b, c);
  return below == above ? fma_rn(a, b, c) : bit_cast<unsigned>(below) & 1 ? below : above;
}

#define PT_PAIRED(name, T) \
  PT_DEVICE unsigned fma_##name(unsigned a, unsigned b, unsigned c) { return paired<T>(fma_to_odd, a, b, c); } \
  PT_DEVICE unsigned max_##name(unsigned a, unsigned b) { return paired<T>(fmaxf, a, b); } \
  PT_DEVICE unsigned min_##name(unsigned a, unsigned b) { return paired<T>(fminf, a, b); }
PT_PAIRED(float16x2, half)
PT_PAIRED(bfloat16x2, bfloat16)
#undef PT_PAIRED

PT_DEVICE float fast_rcp(float a) { return 1 / a; }
#define PT_FAST(name) PT_DEVICE float fast_##name(float a) { return name##f(a); }
PT_FAST(exp) PT_FAST(exp10) PT_FAST(log) PT_FAST(log2) PT_FAST(log10) PT_FAST(sin) PT_FAST(cos) PT_FAST(tan)
#undef PT_FAST

}  // namespace pt::ptx
