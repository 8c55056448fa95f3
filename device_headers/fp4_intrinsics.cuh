// The types and conversions of cuda_fp4.h, and the scales of cuda_fp8.h that go with them, for the user's own code.
#pragma once
#include <fp8_intrinsics.cuh>

using __nv_fp4_storage_t = pt::u8;
using __nv_fp4x2_storage_t = pt::u8;
using __nv_fp4x4_storage_t = pt::u16;
enum __nv_fp4_interpretation_t { __NV_E2M1 };
#ifndef __CUDACC__
enum cudaRoundMode { cudaRoundNearest, cudaRoundZero, cudaRoundPosInf, cudaRoundMinInf };
#endif

namespace pt {

// The nearest value, or its neighbour if that lies on the wrong side.
template <class X> PT_DEVICE u8 to_fp4(X x, int rounding = cudaRoundNearest) {
  const e2m1 near = cast<e2m1, X>(x);
  const X size = x < 0 ? -x : x, reached = fabsf(near);
  if (rounding == cudaRoundNearest) return near.bits;
  const bool outwards = rounding == (x < 0 ? cudaRoundMinInf : cudaRoundPosInf);
  return outwards ? near.bits + (reached < size && reached < e2m1::largest) : near.bits - (reached > size);
}
template <class Two> PT_DEVICE u8 to_fp4x2(Two a, int rounding = cudaRoundNearest) {
  return to_fp4(a.x, rounding) | to_fp4(a.y, rounding) << 4;
}
PT_DEVICE float from_fp4(unsigned bits) { return bit_cast<e2m1>((u8)(bits & 15)); }

// Up, or else towards zero. Without saturation, what would round past the largest value becomes NaN.
template <class X> PT_DEVICE u8 to_e8m0(X x, int saturation, int rounding) {
  const e8m0 above = cast<e8m0, X>(x);
  const X size = x < 0 ? -x : x, reached = (float)above;
  const bool is_up = rounding == cudaRoundPosInf;
  if (saturation == __NV_NOSAT && (is_up ? size > reached : (double)size >= 0x1p128)) return 0xff;
  return above.bits - (!is_up && reached > size && above.bits > 0);
}
template <class Two> PT_DEVICE u16 to_e8m0x2(Two a, int saturation, int rounding) {
  return to_e8m0(a.x, saturation, rounding) | to_e8m0(a.y, saturation, rounding) << 8;
}

}  // namespace pt

using __nv_fp4_e2m1 = pt::Narrow<pt::e2m1>;
using __nv_fp8_e8m0 = pt::Narrow<pt::e8m0>;
using fp4_e2_t = __nv_fp4_e2m1;
using fp8_e8_t = __nv_fp8_e8m0;

struct __nv_fp4x2_e2m1 {
  pt::u8 __x;

  __nv_fp4x2_e2m1() = default;
  PT_DEVICE explicit __nv_fp4x2_e2m1(float2 a) : __x(pt::to_fp4x2(a)) {}
  PT_DEVICE explicit __nv_fp4x2_e2m1(double2 a) : __x(pt::to_fp4x2(a)) {}
  template <class H> PT_DEVICE explicit __nv_fp4x2_e2m1(pt::Pair<H> a) : __x(pt::to_fp4x2(pt::widened(a))) {}
  PT_DEVICE explicit operator float2() const { return {pt::from_fp4(__x), pt::from_fp4(__x >> 4)}; }
  PT_DEVICE explicit operator half2() const { return {pt::from_fp4(__x), pt::from_fp4(__x >> 4)}; }
};

struct alignas(2) __nv_fp4x4_e2m1 {
  pt::u16 __x;

  __nv_fp4x4_e2m1() = default;
  PT_DEVICE explicit __nv_fp4x4_e2m1(float4 a) : __x(pt::to_fp4x2(a) | pt::to_fp4x2(float2{a.z, a.w}) << 8) {}
  template <class H>
  PT_DEVICE explicit __nv_fp4x4_e2m1(pt::Pair<H> a, pt::Pair<H> b) : __nv_fp4x4_e2m1(float4{a.x, a.y, b.x, b.y}) {}
  PT_DEVICE explicit operator float4() const {
    return {pt::from_fp4(__x), pt::from_fp4(__x >> 4), pt::from_fp4(__x >> 8), pt::from_fp4(__x >> 12)};
  }
};

// The modes are ints, so that T.call_extern can give them.
#define PT_TO_FP4(from, to, From, value) \
  PT_DEVICE pt::u8 __nv_cvt_##from##_to_##to(From x, int, int rounding) { return pt::to_##to(value, rounding); }
PT_TO_FP4(double, fp4, double, x)
PT_TO_FP4(float, fp4, float, x)
PT_TO_FP4(halfraw, fp4, half_t, (float)x)
PT_TO_FP4(bfloat16raw, fp4, bfloat16_t, (float)x)
PT_TO_FP4(double2, fp4x2, double2, x)
PT_TO_FP4(float2, fp4x2, float2, x)
PT_TO_FP4(halfraw2, fp4x2, half2, pt::widened(x))
PT_TO_FP4(bfloat16raw2, fp4x2, nv_bfloat162, pt::widened(x))
#undef PT_TO_FP4

#define PT_TO_E8M0(from, to, Result, From, value) \
  PT_DEVICE Result __nv_cvt_##from##_to_##to(From x, int saturation, int rounding) { \
    return pt::to_##to(value, saturation, rounding); \
  }
PT_TO_E8M0(double, e8m0, pt::u8, double, x)
PT_TO_E8M0(float, e8m0, pt::u8, float, x)
PT_TO_E8M0(bfloat16raw, e8m0, pt::u8, bfloat16_t, (float)x)
PT_TO_E8M0(double2, e8m0x2, pt::u16, double2, x)
PT_TO_E8M0(float2, e8m0x2, pt::u16, float2, x)
PT_TO_E8M0(bfloat162raw, e8m0x2, pt::u16, nv_bfloat162, pt::widened(x))
#undef PT_TO_E8M0

PT_DEVICE __half_raw __nv_cvt_fp4_to_halfraw(pt::u8 x, int) { return half_t(pt::from_fp4(x)); }
PT_DEVICE __half2_raw __nv_cvt_fp4x2_to_halfraw2(pt::u8 x, int) { return half2(pt::from_fp4(x), pt::from_fp4(x >> 4)); }
PT_DEVICE __nv_bfloat16_raw __nv_cvt_e8m0_to_bf16raw(pt::u8 x) { return bfloat16_t(pt::from_fp8<pt::e8m0>(x)); }
PT_DEVICE __nv_bfloat162_raw __nv_cvt_e8m0x2_to_bf162raw(pt::u16 x) {
  return nv_bfloat162(pt::from_fp8<pt::e8m0>(x), pt::from_fp8<pt::e8m0>(x >> 8));
}
