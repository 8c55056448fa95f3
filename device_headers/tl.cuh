// Device functions that TileLang's programs take for granted in their own C, and call by name.
#pragma once
#include <half_intrinsics.cuh>

template <class T> PT_DEVICE unsigned __pack_half2(pt::Narrow<T> low, pt::Narrow<T> high) {
  return low.bits | (unsigned)high.bits << 16;
}
template <class = void> PT_DEVICE unsigned __pack_half2(half_t low, half_t high) { return low.bits | high.bits << 16; }
template <class = void> PT_DEVICE unsigned __pack_nv_bfloat162(bfloat16_t low, bfloat16_t high) {
  return __pack_half2(low, high);
}

template <class = void> PT_DEVICE unsigned make_uint(uchar a, uchar b, uchar c, uchar d) {
  return a | b << 8 | c << 16 | (unsigned)d << 24;
}
template <class = void> PT_DEVICE int make_int(int8_t a, int8_t b, int8_t c, int8_t d) { return make_uint(a, b, c, d); }

template <class = void> PT_DEVICE unsigned smem_ptr_to_uint(const void* p) { return __cvta_generic_to_shared(p); }
template <class = void> PT_DEVICE unsigned cast_smem_ptr_to_int(const void* p) { return __cvta_generic_to_shared(p); }

template <class In, class Out> PT_DEVICE void DP4A(In* a, In* b, Out* c) {
  *c = __dp4a(*(const int*)a, *(const int*)b, *(const int*)c);
}

// These are relaxed. For another order there are the language's own atomics.
#define PT_ATOMIC(Name) \
  template <class T, class X> PT_DEVICE T Atomic##Name##Ret(T* p, X value) { return atomic##Name(p, (T)value); } \
  template <class T, class X> PT_DEVICE void Atomic##Name(T* p, X value) { atomic##Name(p, (T)value); }
PT_ATOMIC(Add) PT_ATOMIC(Max) PT_ATOMIC(Min) PT_ATOMIC(Or)
#undef PT_ATOMIC

template <class T> PT_DEVICE void AtomicAddx2(pt::Narrow<T>* p, const pt::Narrow<T>* values) {
  atomicAdd((pt::Pair<T>*)p, pt::Pair<T>(values[0], values[1]));
}
template <class = void> PT_DEVICE void AtomicAddx2(float* p, const float* values) {
  atomicAdd(p, values[0]), atomicAdd(p + 1, values[1]);
}
template <class T> PT_DEVICE void AtomicAddx4(T* p, const T* values) {
  AtomicAddx2(p, values), AtomicAddx2(p + 2, values + 2);
}

namespace tl {

using namespace cutlass;

PT_DEVICE float fast_rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#define PT_SHUFFLE(name) \
  template <class T> PT_DEVICE T name(unsigned mask, T value, int operand) { return __##name(mask, value, operand); }
PT_SHUFFLE(shfl_sync) PT_SHUFFLE(shfl_xor_sync) PT_SHUFFLE(shfl_up_sync) PT_SHUFFLE(shfl_down_sync)
#undef PT_SHUFFLE

#define PT_WARP_REDUCE(name, combined) \
  template <class T> PT_DEVICE T warp_reduce_##name(T a) { \
    for (int distance = 16; distance; distance /= 2) { \
      const T b = __shfl_xor_sync(~0u, a, distance); \
      a = combined; \
    } \
    return a; \
  }
PT_WARP_REDUCE(sum, a + b) PT_WARP_REDUCE(bitand, a & b) PT_WARP_REDUCE(bitor, a | b)
PT_WARP_REDUCE(max, b > a || a != a ? b : a) PT_WARP_REDUCE(min, b < a || a != a ? b : a)
#undef PT_WARP_REDUCE

#define PT_PAIRED(name, of_floats) \
  template <class T> PT_DEVICE pt::Pair<T> name(pt::Pair<T> a, pt::Pair<T> b) { return __h##name(a, b); } \
  PT_DEVICE float2 name(float2 a, float2 b) { return {of_floats(a.x, b.x), of_floats(a.y, b.y)}; }
PT_PAIRED(add2, __fadd_rn) PT_PAIRED(sub2, __fsub_rn) PT_PAIRED(mul2, __fmul_rn)
PT_PAIRED(max2, fmaxf) PT_PAIRED(min2, fminf) PT_PAIRED(max2_nan, pt::max_or_nan) PT_PAIRED(min2_nan, pt::min_or_nan)
#undef PT_PAIRED
template <class T> PT_DEVICE pt::Pair<T> fma2(pt::Pair<T> a, pt::Pair<T> b, pt::Pair<T> c) { return __hfma2(a, b, c); }
template <class T> PT_DEVICE pt::Pair<T> abs2(pt::Pair<T> a) { return __habs2(a); }
PT_DEVICE float2 fma2(float2 a, float2 b, float2 c) { return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y)}; }
PT_DEVICE float2 abs2(float2 a) { return {fabsf(a.x), fabsf(a.y)}; }

// A block is launched along x alone.
PT_DEVICE int get_lane_idx(int lanes = 32) { return pt::thread_index() % lanes; }
PT_DEVICE int get_warp_idx(int lanes = 32) { return pt::thread_index() / lanes; }
PT_DEVICE int get_warp_idx_sync(int lanes = 32) { return __shfl_sync(~0u, get_warp_idx(lanes), 0); }
PT_DEVICE int get_warp_group_idx(int lanes = 32, int warps = 4) { return get_warp_idx(lanes * warps); }

#define PT_ACCESS(bits, Word) \
  PT_DEVICE Word load_global_##bits(const void* p) { return *(const Word*)p; } \
  PT_DEVICE Word load_shared_##bits(const void* p) { return *(const Word*)p; } \
  PT_DEVICE void store_global_##bits(void* p, Word value) { *(Word*)p = value; } \
  PT_DEVICE void store_shared_##bits(void* p, Word value) { *(Word*)p = value; } \
  PT_DEVICE Word load_global_##bits##_conditional(const void* p, bool made) { return made ? *(const Word*)p : Word(); } \
  PT_DEVICE void store_global_##bits##_conditional(void* p, Word value, bool made) { if (made) *(Word*)p = value; }
PT_ACCESS(32, unsigned) PT_ACCESS(64, uint2) PT_ACCESS(128, uint4)
#undef PT_ACCESS

}  // namespace tl
