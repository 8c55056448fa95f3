// The types and conversions of cuda_fp8.h, for the user's own code.
#pragma once
#include <prelude.cuh>

using __nv_fp8_storage_t = pt::u8;
using __nv_fp8x2_storage_t = pt::u16;
using __nv_fp8x4_storage_t = unsigned;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace pt {

// Without saturation, what would round past the largest value becomes infinity, or NaN where there is none.
template <class X> PT_DEVICE u8 to_fp8(X x, __nv_saturation_t saturation, __nv_fp8_interpretation_t format) {
  const X size = x < 0 ? -x : x;
  if (format == __NV_E4M3) return saturation == __NV_NOSAT && size > 464 ? (x < 0 ? 0xff : 0x7f) : cast<e4m3, X>(x).bits;
  return saturation == __NV_NOSAT && size >= 61440 ? (x < 0 ? 0xfc : 0x7c) : cast<e5m2, X>(x).bits;
}

template <class T> PT_DEVICE u16 to_fp8x2(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 d;
  if constexpr (same<T, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(d) : "f"(high), "f"(low));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(d) : "f"(high), "f"(low));
  return d;
#else
  return T(low).bits | T(high).bits << 8;
#endif
}

template <class Two> PT_DEVICE u16 to_fp8x2(Two a, __nv_saturation_t saturation, __nv_fp8_interpretation_t format) {
  if (saturation == __NV_NOSAT || same<Two, double2>)
    return to_fp8(a.x, saturation, format) | to_fp8(a.y, saturation, format) << 8;
  return format == __NV_E4M3 ? to_fp8x2<e4m3>(a.x, a.y) : to_fp8x2<e5m2>(a.x, a.y);
}

template <class T> PT_DEVICE float2 widened(Pair<T> a) { return {a.x, a.y}; }
template <class T> PT_DEVICE float from_fp8(unsigned bits) { return bit_cast<T>((u8)bits); }

template <class T> struct alignas(2) Fp8x2 {
  u16 __x;

  Fp8x2() = default;
  PT_DEVICE explicit Fp8x2(float2 a) : __x(to_fp8x2<T>(a.x, a.y)) {}
  PT_DEVICE explicit Fp8x2(double2 a) : __x(cast<T, double>(a.x).bits | cast<T, double>(a.y).bits << 8) {}
  template <class H> PT_DEVICE explicit Fp8x2(Pair<H> a) : Fp8x2(widened(a)) {}
  PT_DEVICE explicit operator float2() const { return {from_fp8<T>(__x), from_fp8<T>(__x >> 8)}; }
  PT_DEVICE explicit operator half2() const { return {from_fp8<T>(__x), from_fp8<T>(__x >> 8)}; }
};

template <class T> struct alignas(4) Fp8x4 {
  unsigned __x;

  Fp8x4() = default;
  PT_DEVICE explicit Fp8x4(float4 a) : __x(to_fp8x2<T>(a.x, a.y) | (unsigned)to_fp8x2<T>(a.z, a.w) << 16) {}
  template <class H> PT_DEVICE explicit Fp8x4(Pair<H> a, Pair<H> b) : Fp8x4(float4{a.x, a.y, b.x, b.y}) {}
  PT_DEVICE explicit operator float4() const {
    return {from_fp8<T>(__x), from_fp8<T>(__x >> 8), from_fp8<T>(__x >> 16), from_fp8<T>(__x >> 24)};
  }
};

}  // namespace pt

using __nv_fp8_e4m3 = fp8_e4_t;
using __nv_fp8_e5m2 = fp8_e5_t;
using __nv_fp8x2_e4m3 = pt::Fp8x2<pt::e4m3>;
using __nv_fp8x2_e5m2 = pt::Fp8x2<pt::e5m2>;
using __nv_fp8x4_e4m3 = pt::Fp8x4<pt::e4m3>;
using __nv_fp8x4_e5m2 = pt::Fp8x4<pt::e5m2>;

// The modes are ints, so that T.call_extern can give them.
#define PT_TO_FP8(from, to, Result, From, value) \
  PT_DEVICE Result __nv_cvt_##from##_to_##to(From x, int saturation, int format) { \
    return pt::to_##to(value, (__nv_saturation_t)saturation, (__nv_fp8_interpretation_t)format); \
  }
PT_TO_FP8(double, fp8, pt::u8, double, x)
PT_TO_FP8(float, fp8, pt::u8, float, x)
PT_TO_FP8(halfraw, fp8, pt::u8, half_t, (float)x)
PT_TO_FP8(bfloat16raw, fp8, pt::u8, bfloat16_t, (float)x)
PT_TO_FP8(double2, fp8x2, pt::u16, double2, x)
PT_TO_FP8(float2, fp8x2, pt::u16, float2, x)
PT_TO_FP8(halfraw2, fp8x2, pt::u16, half2, pt::widened(x))
PT_TO_FP8(bfloat16raw2, fp8x2, pt::u16, nv_bfloat162, pt::widened(x))
#undef PT_TO_FP8

PT_DEVICE __half_raw __nv_cvt_fp8_to_halfraw(pt::u8 x, int format) {
  return half_t(format == __NV_E4M3 ? pt::from_fp8<pt::e4m3>(x) : pt::from_fp8<pt::e5m2>(x));
}
PT_DEVICE __half2_raw __nv_cvt_fp8x2_to_halfraw2(pt::u16 x, int format) {
  return {__nv_cvt_fp8_to_halfraw(x, format).x, __nv_cvt_fp8_to_halfraw(x >> 8, format).x};
}
