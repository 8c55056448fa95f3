// The arithmetic that C has no operator for: rounding modes, pairs of 16-bit floats, and approximations.
// host/arithmetic.cuh is this file's CPU twin.
#pragma once
#include <scalar.cuh>

namespace pt::ptx {

// An instruction that names its rounding is never fused with another, and these never flush subnormals.
#define PT_ROUNDED(mode, modifier, T, type, c) \
  PT_DEVICE T add_##mode(T a, T b) { asm("add." modifier type " %0, %0, %1;" : "+" c(a) : c(b)); return a; } \
  PT_DEVICE T mul_##mode(T a, T b) { asm("mul." modifier type " %0, %0, %1;" : "+" c(a) : c(b)); return a; } \
  PT_DEVICE T div_##mode(T a, T b) { asm("div." modifier type " %0, %0, %1;" : "+" c(a) : c(b)); return a; } \
  PT_DEVICE T sqrt_##mode(T a) { asm("sqrt." modifier type " %0, %0;" : "+" c(a)); return a; } \
  PT_DEVICE T fma_##mode(T a, T b, T d) { \
    asm("fma." modifier type " %0, %0, %1, %2;" : "+" c(a) : c(b), c(d)); \
    return a; \
  }
#define PT_MODE(mode, modifier) \
  PT_ROUNDED(mode, modifier, float, ".f32", "f") PT_ROUNDED(mode, modifier, double, ".f64", "d")
PT_MODE(rn, "rn") PT_MODE(rz, "rz") PT_MODE(ru, "rp") PT_MODE(rd, "rm")
#undef PT_MODE
#undef PT_ROUNDED

PT_DEVICE float rsqrt_rn(float a) { return __frsqrt_rn(a); }

// The bits of a float become those of a 16-bit float.
#define PT_NARROW(name, instruction) \
  PT_DEVICE unsigned name(unsigned a) { \
    u16 r; \
    asm(instruction " %0, %1;" : "=h"(r) : "f"(bit_cast<float>(a))); \
    return r; \
  }
PT_NARROW(to_float16_rz, "cvt.rz.f16.f32")
PT_NARROW(to_float16_ru, "cvt.rp.f16.f32")
PT_NARROW(to_float16_rd, "cvt.rm.f16.f32")
#if __CUDA_ARCH__ >= 800
PT_NARROW(to_bfloat16_rz, "cvt.rz.bf16.f32")
#else
PT_DEVICE unsigned to_bfloat16_rz(unsigned a) { return truncate_to_bfloat16(bit_cast<float>(a)); }
#endif
#undef PT_NARROW

// Two 16-bit floats in each word.
#define PT_FMA(name, type) \
  PT_DEVICE unsigned fma_##name(unsigned a, unsigned b, unsigned c) { \
    asm("fma.rn." type " %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); \
    return a; \
  }
PT_FMA(float16x2, "f16x2")
#if __CUDA_ARCH__ >= 800
PT_FMA(bfloat16x2, "bf16x2")
#define PT_EXTREME(name, lanes, T, type) \
  PT_DEVICE unsigned name##_##lanes(unsigned a, unsigned b) { \
    asm(#name "." type " %0, %0, %1;" : "+r"(a) : "r"(b)); \
    return a; \
  }
#else
PT_DEVICE unsigned fma_bfloat16x2(unsigned a, unsigned b, unsigned c) {
  const auto lane = [=](int shift) {
    const float x = widened<bfloat16>(a >> shift), y = widened<bfloat16>(b >> shift), z = widened<bfloat16>(c >> shift);
    return bfloat16_between(fma_rd(x, y, z), fma_ru(x, y, z));
  };
  return join_halves(lane(0), lane(16));
}
#define PT_EXTREME(name, lanes, T, type) \
  PT_DEVICE unsigned name##_##lanes(unsigned a, unsigned b) { \
    return join_halves(narrow_##name<T>(a, b), narrow_##name<T>(a >> 16, b >> 16)); \
  }
#endif
PT_EXTREME(max, float16x2, half, "f16x2") PT_EXTREME(max, bfloat16x2, bfloat16, "bf16x2")
PT_EXTREME(min, float16x2, half, "f16x2") PT_EXTREME(min, bfloat16x2, bfloat16, "bf16x2")
#undef PT_EXTREME
#undef PT_FMA

// From C's own product NVRTC makes a mul.lo.s64, which costs an addition more.
PT_DEVICE u64 mul_wide(unsigned a, unsigned b) {
  u64 r;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(r) : "r"(a), "r"(b));
  return r;
}

// exp2f, but 0 for a subnormal result; and 2^(2 * half), which keeps those.
PT_DEVICE float flushed_exp2(float a) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a)); return a; }
PT_DEVICE float squared_exp2(float half) { const float root = flushed_exp2(half); return root * root; }
PT_DEVICE float fast_rcp(float a) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a)); return a; }
#define PT_FAST(name) PT_DEVICE float fast_##name(float a) { return __##name##f(a); }
PT_FAST(exp) PT_FAST(exp10) PT_FAST(log) PT_FAST(log2) PT_FAST(log10) PT_FAST(sin) PT_FAST(cos) PT_FAST(tan)
#undef PT_FAST

}  // namespace pt::ptx
