// The part of CUDA C beyond C++ that the user's own device functions have on the emulator: what NVRTC has built in.
#pragma once
#include "ptx.h"

#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __constant__
#define __shared__ static  // blocks run one after another
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() pt::sync()
#define __syncwarp(...) pt::sync_warp(__VA_ARGS__)
#define __threadfence_block() pt::fence_block()
#define __threadfence() pt::fence_device()
#define __threadfence_system() pt::fence_system()
#define __nanosleep(time) ((void)(time))
#define __trap() pt::fail("the program's own code has trapped")
#define __builtin_assume(condition) ((void)0)
#define assert(condition) ((condition) ? (void)0 : pt::fail("assertion failed: " #condition))
#define printf pt::print
#define memcpy __builtin_memcpy
#define memset __builtin_memset
using size_t = decltype(sizeof 0);
using ptrdiff_t = long;
constexpr int warpSize = 32;

// ------------------------------------------------------------------ vector types and indices

#define PT_VECTORS(name, T) \
  struct name##1 { T x; }; \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  struct name##3 { T x, y, z; }; \
  struct alignas(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##1 make_##name##1(T x) { return {x}; } \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; } \
  inline T min(T a, T b) { return pt::min(a, b); } \
  inline T max(T a, T b) { return pt::max(a, b); }
PT_VECTORS(char, pt::i8) PT_VECTORS(uchar, pt::u8) PT_VECTORS(short, pt::i16) PT_VECTORS(ushort, pt::u16)
PT_VECTORS(int, int) PT_VECTORS(uint, unsigned) PT_VECTORS(longlong, pt::i64) PT_VECTORS(ulonglong, pt::u64)
PT_VECTORS(float, float) PT_VECTORS(double, double)
#undef PT_VECTORS
template <class A, class B, class T = decltype(A() + B())> T min(A a, B b) { return pt::min<T>(a, b); }
template <class A, class B, class T = decltype(A() + B())> T max(A a, B b) { return pt::max<T>(a, b); }

#define threadIdx (uint3{(unsigned)pt::thread_index(), 0, 0})
#define blockIdx (uint3{(unsigned)pt::block_x(), (unsigned)pt::block_y(), (unsigned)pt::block_z()})
#define gridDim (uint3{pt::host::grid()[0], pt::host::grid()[1], pt::host::grid()[2]})

// A function of the user's comes before a template with the same name and parameters.
#define PT_BUILT_IN template <class = void>

// ------------------------------------------------------------------ floats

PT_BUILT_IN int __float_as_int(float x) { return pt::bit_cast<int>(x); }
PT_BUILT_IN unsigned __float_as_uint(float x) { return pt::bit_cast<unsigned>(x); }
PT_BUILT_IN float __int_as_float(int x) { return pt::bit_cast<float>(x); }
PT_BUILT_IN float __uint_as_float(unsigned x) { return pt::bit_cast<float>(x); }
PT_BUILT_IN pt::i64 __double_as_longlong(double x) { return pt::bit_cast<pt::i64>(x); }
PT_BUILT_IN double __longlong_as_double(pt::i64 x) { return pt::bit_cast<double>(x); }
PT_BUILT_IN int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
PT_BUILT_IN int __double2loint(double x) { return __double_as_longlong(x); }
PT_BUILT_IN double __hiloint2double(int high, int low) { return __longlong_as_double((pt::u64)high << 32 | (unsigned)low); }

namespace pt::dialect {
// A type that is no class. The narrow floats have overloads of their own.
template <class T> constexpr bool is_class = __is_class(T);
template <class T, bool = is_class<T>> struct Plain { using type = T; };
template <class T> struct Plain<T, true> {};
template <class T> using Number = typename Plain<T>::type;
}  // namespace pt::dialect

#define PT_ARITHMETIC(T, f, fma, suffix, mode) \
  PT_BUILT_IN T __##f##add##suffix(T a, T b) { return pt::ptx::computed<T>('+', mode, a, b); } \
  PT_BUILT_IN T __##f##sub##suffix(T a, T b) { return pt::ptx::computed<T>('+', mode, a, -b); } \
  PT_BUILT_IN T __##f##mul##suffix(T a, T b) { return pt::ptx::computed<T>('*', mode, a, b); } \
  PT_BUILT_IN T __##f##div##suffix(T a, T b) { return pt::ptx::computed<T>('/', mode, a, b); } \
  PT_BUILT_IN T __##f##rcp##suffix(T a) { return pt::ptx::computed<T>('/', mode, 1, a); } \
  PT_BUILT_IN T __##f##sqrt##suffix(T a) { return pt::ptx::computed<T>('s', mode, a); } \
  PT_BUILT_IN T __##fma##suffix(T a, T b, T c) { return pt::ptx::computed<T>('f', mode, a, b, c); } \
  PT_CONVERSIONS(T, int, int, suffix, mode) PT_CONVERSIONS(T, uint, unsigned, suffix, mode) \
  PT_CONVERSIONS(T, ll, pt::i64, suffix, mode) PT_CONVERSIONS(T, ull, pt::u64, suffix, mode)
#define PT_CONVERSIONS(T, name, Integer, suffix, mode) \
  PT_BUILT_IN Integer __##T##2##name##suffix(T x) { return pt::ptx::to_integer<Integer>(x, pt::ptx::format<T>, mode); } \
  PT_BUILT_IN T __##name##2##T##suffix(Integer x) { \
    return pt::ptx::rounded<T>(pt::ptx::to_float(x, pt::ptx::format<T>, mode), mode); \
  }
#define PT_ROUNDING(suffix, mode) \
  PT_ARITHMETIC(float, f, fmaf, suffix, pt::ptx::mode) \
  PT_ARITHMETIC(double, d, fma, suffix, pt::ptx::mode) \
  PT_BUILT_IN float __double2float##suffix(double x) { return pt::ptx::rounded<float>(x, pt::ptx::mode); }
PT_ROUNDING(_rn, rn) PT_ROUNDING(_rz, rz) PT_ROUNDING(_rd, rm) PT_ROUNDING(_ru, rp)
#undef PT_ROUNDING
#undef PT_CONVERSIONS
#undef PT_ARITHMETIC

// The hardware's approximations are exact here.
#define PT_FAST(name) PT_BUILT_IN float __##name(float x) { return name(x); }
PT_FAST(expf) PT_FAST(exp10f) PT_FAST(logf) PT_FAST(log2f) PT_FAST(log10f) PT_FAST(sinf) PT_FAST(cosf) PT_FAST(tanf)
PT_FAST(tanhf)
#undef PT_FAST
PT_BUILT_IN float __powf(float x, float y) { return powf(x, y); }
PT_BUILT_IN float __fdividef(float a, float b) { return a / b; }
PT_BUILT_IN float __frsqrt_rn(float x) { return rsqrtf(x); }
PT_BUILT_IN float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }
PT_BUILT_IN void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
PT_BUILT_IN void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
PT_BUILT_IN float roundf(float x) { return pt::ptx::whole(x, pt::ptx::rna); }
PT_BUILT_IN double round(double x) { return pt::ptx::whole(x, pt::ptx::rna); }
PT_BUILT_IN float nearbyintf(float x) { return rintf(x); }
PT_BUILT_IN float ldexpf(float x, int n) { return __builtin_ldexpf(x, n); }
PT_BUILT_IN float frexpf(float x, int* n) { return __builtin_frexpf(x, n); }
PT_BUILT_IN float erfcf(float x) { return __builtin_erfcf(x); }
PT_BUILT_IN float cbrtf(float x) { return __builtin_cbrtf(x); }
PT_BUILT_IN bool isnan(double x) { return x != x; }
PT_BUILT_IN bool isinf(double x) { return __builtin_isinf(x); }
PT_BUILT_IN bool isfinite(double x) { return __builtin_isfinite(x); }
PT_BUILT_IN bool signbit(double x) { return __builtin_signbit(x); }
template <class T> auto abs(T x) -> decltype(+x) { return x <= 0 ? 0 - x : +x; }

// ------------------------------------------------------------------ integers

PT_BUILT_IN int __popc(unsigned x) { return pt::count_ones(x); }
PT_BUILT_IN int __popcll(pt::u64 x) { return pt::count_ones(x); }
PT_BUILT_IN int __clz(int x) { return pt::clz(x); }
PT_BUILT_IN int __clzll(pt::i64 x) { return pt::clz(x); }
PT_BUILT_IN int __ffsll(pt::i64 x) { return 64 - pt::clz(x & -x); }
PT_BUILT_IN int __ffs(int x) { return __ffsll(x); }
PT_BUILT_IN unsigned __brev(unsigned x) { return pt::ptx::brev(x); }
PT_BUILT_IN pt::u64 __brevll(pt::u64 x) { return pt::ptx::brev(x); }
PT_BUILT_IN int __mulhi(int a, int b) { return pt::ptx::high(a, b); }
PT_BUILT_IN unsigned __umulhi(unsigned a, unsigned b) { return pt::ptx::high(a, b); }
PT_BUILT_IN pt::i64 __mul64hi(pt::i64 a, pt::i64 b) { return pt::ptx::high(a, b); }
PT_BUILT_IN pt::u64 __umul64hi(pt::u64 a, pt::u64 b) { return pt::ptx::high(a, b); }
PT_BUILT_IN int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
PT_BUILT_IN unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
PT_BUILT_IN int __hadd(int a, int b) { return ((pt::i64)a + b) >> 1; }
PT_BUILT_IN int __rhadd(int a, int b) { return ((pt::i64)a + b + 1) >> 1; }
PT_BUILT_IN unsigned __uhadd(unsigned a, unsigned b) { return ((pt::u64)a + b) >> 1; }
PT_BUILT_IN unsigned __urhadd(unsigned a, unsigned b) { return ((pt::u64)a + b + 1) >> 1; }
PT_BUILT_IN unsigned __sad(int a, int b, unsigned c) { return (a < b ? b - a : a - b) + c; }
PT_BUILT_IN unsigned __usad(unsigned a, unsigned b, unsigned c) { return (a < b ? b - a : a - b) + c; }
PT_BUILT_IN unsigned __byte_perm(unsigned a, unsigned b, unsigned which) { return pt::ptx::prmt(a, b, which & 0x7777); }
PT_BUILT_IN int __dp4a(int a, int b, int c) { return pt::ptx::dot<pt::i8, pt::i8>(a, b, c); }
PT_BUILT_IN unsigned __dp4a(unsigned a, unsigned b, unsigned c) { return pt::ptx::dot<pt::u8, pt::u8>(a, b, c); }
PT_BUILT_IN int __dp2a_lo(int a, int b, int c) { return pt::ptx::dot<pt::i16, pt::i8>(a, b, c); }
PT_BUILT_IN int __dp2a_hi(int a, int b, int c) { return __dp2a_lo(a, b >> 16, c); }

#define PT_FUNNEL(suffix, left, clamps) \
  PT_BUILT_IN unsigned __funnelshift_##suffix(unsigned low, unsigned high, unsigned n) { \
    return pt::ptx::funnel(low, high, n, left, clamps); \
  }
PT_FUNNEL(l, true, false) PT_FUNNEL(lc, true, true) PT_FUNNEL(r, false, false) PT_FUNNEL(rc, false, true)
#undef PT_FUNNEL

// The same operation on each half, or each byte, of a word.
#define PT_LANES(name, Lane, value) \
  PT_BUILT_IN unsigned name(unsigned first, unsigned second = 0) { \
    using T = pt::Lane; \
    unsigned d = 0; \
    for (unsigned shift = 0; shift < 32; shift += 8 * sizeof(T)) { \
      const int a = (T)(first >> shift), b = (T)(second >> shift); \
      d |= (unsigned)(pt::Unsigned<T>)(value) << shift; \
    } \
    return d; \
  }
#define PT_SIGNED(name, value) PT_LANES(__v##name##2, i16, value) PT_LANES(__v##name##4, i8, value)
#define PT_UNSIGNED(name, value) PT_LANES(__v##name##2, u16, value) PT_LANES(__v##name##4, u8, value)
#define PT_EITHER(name, value) PT_SIGNED(name##s, value) PT_UNSIGNED(name##u, value)
#define PT_SATURATING(name, value) \
  PT_SIGNED(name, value) PT_SIGNED(name##ss, pt::ptx::saturated<T>(value)) PT_UNSIGNED(name##us, pt::ptx::saturated<T>(value))
#define PT_ORDER(name, holds) PT_EITHER(cmp##name, -(holds)) PT_EITHER(set##name, holds)
PT_SATURATING(add, a + b) PT_SATURATING(sub, a - b) PT_SATURATING(abs, a < 0 ? -a : a) PT_SATURATING(neg, -a)
PT_EITHER(max, a > b ? a : b) PT_EITHER(min, a < b ? a : b) PT_EITHER(absdiff, a < b ? b - a : a - b)
PT_EITHER(avg, (a + b + (a + b >= 0)) >> 1) PT_UNSIGNED(haddu, (a + b) >> 1)
PT_SIGNED(cmpeq, -(a == b)) PT_SIGNED(cmpne, -(a != b)) PT_SIGNED(seteq, a == b) PT_SIGNED(setne, a != b)
PT_ORDER(lt, a < b) PT_ORDER(le, a <= b) PT_ORDER(gt, a > b) PT_ORDER(ge, a >= b)
#undef PT_ORDER
#undef PT_SATURATING
#undef PT_EITHER
#undef PT_UNSIGNED
#undef PT_SIGNED
#undef PT_LANES

// ------------------------------------------------------------------ memory

PT_BUILT_IN size_t __cvta_generic_to_shared(const void* p) { return pt::ptx::to_shared((pt::u64)p); }
PT_BUILT_IN void* __cvta_shared_to_generic(size_t offset) { return (void*)pt::ptx::from_shared(offset); }
PT_BUILT_IN size_t __cvta_generic_to_global(const void* p) { return (size_t)p; }
PT_BUILT_IN void* __cvta_global_to_generic(size_t address) { return (void*)address; }

#define PT_LOAD(name) template <class T> T name(const T* p) { return *p; }
#define PT_STORE(name) template <class T, class X> void name(T* p, X value) { *p = value; }
PT_LOAD(__ldg) PT_LOAD(__ldca) PT_LOAD(__ldcg) PT_LOAD(__ldcs) PT_LOAD(__ldlu) PT_LOAD(__ldcv)
PT_STORE(__stwb) PT_STORE(__stcg) PT_STORE(__stcs) PT_STORE(__stwt)
#undef PT_STORE
#undef PT_LOAD

#define PT_ATOMIC(name, next) \
  template <class T> T name(T* p, pt::dialect::Number<T> b) { \
    return pt::ptx::atomic(p, true, true, pt::relaxed, [=](T a) { return T(next); }); \
  } \
  template <class T> T name##_block(T* p, pt::dialect::Number<T> b) { return name(p, b); } \
  template <class T> T name##_system(T* p, pt::dialect::Number<T> b) { return name(p, b); }
PT_ATOMIC(atomicAdd, a + b) PT_ATOMIC(atomicSub, a - b) PT_ATOMIC(atomicExch, b)
PT_ATOMIC(atomicMax, a > b ? a : b) PT_ATOMIC(atomicMin, a < b ? a : b)
PT_ATOMIC(atomicAnd, a & b) PT_ATOMIC(atomicOr, a | b) PT_ATOMIC(atomicXor, a ^ b)
PT_ATOMIC(atomicInc, a >= b ? 0 : a + 1) PT_ATOMIC(atomicDec, a == 0 || a > b ? b : a - 1)
#undef PT_ATOMIC
template <class T> T atomicCAS(T* p, pt::dialect::Number<T> expected, pt::dialect::Number<T> b) {
  return pt::ptx::atomic(p, true, true, pt::relaxed, [=](T a) { return a == expected ? b : a; });
}

// ------------------------------------------------------------------ warps

#define PT_SHUFFLE(name, twin) \
  template <class T> pt::dialect::Number<T> name(unsigned mask, T value, int operand, int width = 32, PT_CALLER) { \
    return pt::twin<T>(mask, value, operand, width, file, line); \
  }
PT_SHUFFLE(__shfl_sync, shuffle)
PT_SHUFFLE(__shfl_xor_sync, shuffle_xor)
PT_SHUFFLE(__shfl_up_sync, shuffle_up)
PT_SHUFFLE(__shfl_down_sync, shuffle_down)
#undef PT_SHUFFLE

PT_BUILT_IN unsigned __ballot_sync(unsigned mask, int holds, PT_CALLER) { return pt::ballot(mask, holds, file, line); }
PT_BUILT_IN int __any_sync(unsigned mask, int holds, PT_CALLER) { return pt::ballot(mask, holds, file, line) != 0; }
PT_BUILT_IN int __all_sync(unsigned mask, int holds, PT_CALLER) { return pt::ballot(mask, !holds, file, line) == 0; }
template <class T> unsigned __match_any_sync(unsigned mask, T value) { return pt::ptx::match(mask, value); }
template <class T> unsigned __match_all_sync(unsigned mask, T value, int* all) {
  return (*all = __match_any_sync(mask, value) == mask) ? mask : 0;
}

#define PT_REDUCE(name, combined) \
  template <class T> T __reduce_##name##_sync(unsigned mask, T value) { \
    return pt::ptx::redux(mask, value, [](T a, T b) { return T(combined); }); \
  }
PT_REDUCE(add, a + b) PT_REDUCE(min, a < b ? a : b) PT_REDUCE(max, a > b ? a : b)
PT_REDUCE(and, a & b) PT_REDUCE(or, a | b) PT_REDUCE(xor, a ^ b)
#undef PT_REDUCE
#undef PT_BUILT_IN
