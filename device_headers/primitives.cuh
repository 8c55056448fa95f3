// Everything that touches the hardware: one thin wrapper for each instruction or built-in.
// host/primitives.cuh is this file's CPU twin; every other header is shared by both.
#pragma once
#include <types.cuh>

#define PT_DEVICE __device__ __forceinline__

namespace pt {

// ------------------------------------------------------------------ threads and storage

// A pointer to global memory, shared memory or registers, and an array of registers.
template <class T> using ptr = T*;
template <class T, int N> using regs = T[N];

// Launch bounds alone do not tell the optimiser the range of the thread's index.
template <int Threads = 1024> PT_DEVICE int thread_index() {
  __builtin_assume(threadIdx.x < Threads);
  return threadIdx.x;
}
// ptxas 13.0 does not wrap abs.s16 of -32768, and the optimiser narrows any 32-bit form that it can see into.
PT_DEVICE int wide_abs(int a) {
  asm("abs.s32 %0, %0;" : "+r"(a));
  return a;
}
PT_DEVICE int block_x() { return blockIdx.x; }
PT_DEVICE int block_y() { return blockIdx.y; }
PT_DEVICE int block_z() { return blockIdx.z; }

extern __shared__ __align__(1024) unsigned char shared_pool[];

// A fresh tile of `count` elements, `offset` bytes into the block's shared memory.
template <class T> PT_DEVICE ptr<T> shared(int offset, int /*count*/) { return (T*)(shared_pool + offset); }

PT_DEVICE void sync() { __syncthreads(); }

// Barrier `Id` (1 to 15), among `Threads` threads in whole warps.
template <int Id, int Threads> PT_DEVICE void sync_named() {
  asm volatile("bar.sync %0, %1;" ::"n"(Id), "n"(Threads) : "memory");
}

// A program's own barrier, at which each warp counts as 32 threads. These forms let its lanes come one by one.
PT_DEVICE void arrive_named(int id, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
PT_DEVICE void wait_named(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A trip of a wait for other blocks. Those of a cooperative launch all run at once, so there is nothing to do.
PT_DEVICE void await_blocks() {}

template <class... Values> PT_DEVICE void print(const char* format, Values... values) { printf(format, values...); }

PT_DEVICE void fail(const char* message) {
  printf("%s\n", message);
  __trap();
}

// ------------------------------------------------------------------ scalars

template <class To, class From> PT_DEVICE To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

PT_DEVICE u16 float_to_half(float x) { u16 r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }
PT_DEVICE float half_to_float(u16 x) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r; }

// The halves of a word. ptxas folds these into the instructions around them, as it does not fold shifts and masks.
PT_DEVICE unsigned join_halves(u16 low, u16 high) {
  unsigned r;
  asm("mov.b32 %0, {%1, %2};" : "=r"(r) : "h"(low), "h"(high));
  return r;
}
PT_DEVICE void split_halves(unsigned word, u16& low, u16& high) {
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
}

// (a & b) ^ c. With two constants, the compiler would make two instructions of it.
PT_DEVICE unsigned and_xor(unsigned a, unsigned b, unsigned c) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Two floats to two 8-bit floats, and those to two halves. From sm_89 on.
template <class T> PT_DEVICE u16 saturate_to_fp8x2(float low, float high) {
  u16 r;
  if constexpr (same<T, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(r) : "f"(high), "f"(low));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(r) : "f"(high), "f"(low));
  return r;
}
template <class T> PT_DEVICE unsigned fp8x2_to_halves(u16 pair) {
  unsigned r;
  if constexpr (same<T, e4m3>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(pair));
  else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(r) : "h"(pair));
  return r;
}

// a * b + c on the bits of halves, or from sm_80 on of bfloat16s, rounded once.
template <class T> PT_DEVICE u16 narrow_fma(u16 a, u16 b, u16 c) {
  u16 r;
  if constexpr (same<T, half>) asm("fma.rn.f16 %0, %1, %2, %3;" : "=h"(r) : "h"(a), "h"(b), "h"(c));
  else asm("fma.rn.bf16 %0, %1, %2, %3;" : "=h"(r) : "h"(a), "h"(b), "h"(c));
  return r;
}

// Unlike the C library's, these skip signalling NaN too, and put -0 below 0.
PT_DEVICE float max_or_other(float a, float b) { return fmaxf(a, b); }
PT_DEVICE float min_or_other(float a, float b) { return fminf(a, b); }

#if __CUDA_ARCH__ >= 800  // software.cuh has these for sm_75
PT_DEVICE u16 float_to_bfloat16(float x) { u16 r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }

// More operators on those bits. The extrema skip NaN, as those of floats do, unless their names say otherwise.
#define PT_NARROW(name, instruction, operands) \
  template <class T> PT_DEVICE u16 narrow_##name(u16 a, u16 b = 0) { \
    u16 r; \
    if constexpr (same<T, half>) asm(instruction ".f16 " operands : "=h"(r) : "h"(a), "h"(b)); \
    else asm(instruction ".bf16 " operands : "=h"(r) : "h"(a), "h"(b)); \
    return r; \
  }
PT_NARROW(abs, "abs", "%0, %1;")
PT_NARROW(max, "max", "%0, %1, %2;")
PT_NARROW(min, "min", "%0, %1, %2;")
PT_NARROW(max_nan, "max.NaN", "%0, %1, %2;")
PT_NARROW(min_nan, "min.NaN", "%0, %1, %2;")
#undef PT_NARROW

// The maximum and minimum, or NaN if either operand is.
PT_DEVICE float max_or_nan(float a, float b) {
  float r;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
  return r;
}
PT_DEVICE float min_or_nan(float a, float b) {
  float r;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
  return r;
}
#endif

// Truncates and saturates; NaN gives 0.
PT_DEVICE int float_to_int(float x) { return __float2int_rz(x); }

// 1 / x, correctly rounded for 2^-100 < |x| < 2^100. These are the instructions of ptxas's own reciprocal,
// without its branch to a subroutine for the rest of the range, which is slow to compile.
PT_DEVICE float moderate_reciprocal(float x) {
  float r;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
  return fmaf(r, fmaf(-x, r, 1.0f), r);
}

PT_DEVICE int count_ones(u64 x) { return __popcll(x); }
PT_DEVICE int count_leading_zeros(u64 x) { return __clzll(x); }

// ------------------------------------------------------------------ vector accesses

namespace detail {
template <int Bytes> struct Word : UnsignedOfSize<Bytes> {};
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };
template <class T, int N> struct Pack { T at[N]; };
PT_DEVICE unsigned shared_address(const void* p) { return (unsigned)__cvta_generic_to_shared(p); }

// An access that `Streams` is to global memory, and the caches drop its lines first. Such a load is of a tensor that
// nothing writes. Narrow accesses take no hint.
template <bool Streams, class W> PT_DEVICE W read_word(const W* from) {
  W word;
  if constexpr (Streams && sizeof(W) == 16)
    asm("ld.global.cs.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w) : "l"(from));
  else if constexpr (Streams && sizeof(W) == 8)
    asm("ld.global.cs.nc.v2.u32 {%0, %1}, [%2];" : "=r"(word.x), "=r"(word.y) : "l"(from));
  else word = *from;
  return word;
}

template <bool Streams, class W> PT_DEVICE void write_word(W* to, W word) {
  if constexpr (Streams && sizeof(W) == 16)
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
                 ::"l"(to), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w) : "memory");
  else if constexpr (Streams && sizeof(W) == 8)
    asm volatile("st.global.cs.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(word.x), "r"(word.y) : "memory");
  else *to = word;
}
}  // namespace detail

// N elements between memory and registers in one access of at most 16 bytes, aligned to its size.
template <int N, bool Streams = false, class T, class Source> PT_DEVICE void load(ptr<T> to, ptr<Source> from) {
  using Word = typename detail::Word<N * sizeof(T)>::type;
  auto pack = bit_cast<detail::Pack<T, N>>(detail::read_word<Streams>((const Word*)from));
#pragma unroll
  for (int i = 0; i < N; ++i) to[i] = pack.at[i];
}

template <int N, bool Streams = false, class T> PT_DEVICE void store(ptr<T> to, ptr<T> from) {
  using Word = typename detail::Word<N * sizeof(T)>::type;
  detail::Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = from[i];
  detail::write_word<Streams>((Word*)to, bit_cast<Word>(pack));
}

// One access, aligned to its size, as any type. Unless it is `Used`, the emulator lets it read what was never written.
template <class To, bool Used, bool Streams = false, class Source> PT_DEVICE To read_as(ptr<Source> from) {
  return bit_cast<To>(detail::read_word<Streams>((const typename detail::Word<sizeof(To)>::type*)from));
}
template <int Bytes, class T> PT_DEVICE int misalignment(ptr<T> p) { return (unsigned)(u64)p % Bytes; }
PT_DEVICE unsigned funnel_right(unsigned low, unsigned high, unsigned bits) { return __funnelshift_r(low, high, bits); }

// Only the emulator knows which of some elements were never written, and can pass that on to registers.
template <int N, bool Used, class T> PT_DEVICE unsigned unwritten(ptr<T>, int /*skip*/, int /*valid*/) { return 0; }
template <int N, class T> PT_DEVICE void forget(ptr<T>, unsigned /*unwritten*/) {}

template <class T> PT_DEVICE void prefetch(ptr<T> line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

namespace detail {
// An `Eviction` is 0 for the usual, 1 for lines that L2 drops first, and 2 for those that it drops last.
template <int Eviction> PT_DEVICE u64 cache_policy() {
  u64 policy = 0;
  if constexpr (Eviction == 1) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  if constexpr (Eviction == 2) asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  return policy;
}
// An address that cannot be split into a thread's register and a uniform one. ptxas 13.0 makes an illegal
// instruction of a cp.async that has both such an address and a cache policy.
PT_DEVICE unsigned unsplit(unsigned address) {
  unsigned own_lane;
  asm("mov.u32 %0, %%lanemask_eq;" : "=r"(own_lane));
  return address ^ (own_lane == 0);
}
}  // namespace detail

// Start copying N elements (4, 8 or 16 bytes, aligned) from global to shared memory. `valid` is a bool
// for all or none, or the number of elements to read; the rest are written as zeros, and need not exist.
template <int N, int Eviction = 0, class T, class Source, class Valid = bool>
PT_DEVICE void cp_async(ptr<T> to, ptr<Source> from, Valid valid = true) {
  constexpr int bytes = N * sizeof(T);
  const unsigned address = Eviction ? detail::unsplit(detail::shared_address(to)) : detail::shared_address(to);
#define PT_CP_ASYNC(level, hint, ...) \
  if constexpr (same<Valid, bool>) \
    asm volatile("{ .reg .pred skip; setp.eq.s32 skip, %2, 0; cp.async." level " [%0], [%1], %3, skip" hint "; }" \
        ::"r"(address), "l"(from), "r"((int)valid), __VA_ARGS__ : "memory"); \
  else \
    asm volatile("cp.async." level " [%0], [%1], %3, %2" hint ";" \
        ::"r"(address), "l"(from), "r"(valid * (int)sizeof(T)), __VA_ARGS__ : "memory")
#define PT_AT_LEVEL(level) \
  if constexpr (Eviction == 0) { PT_CP_ASYNC(level, "", "n"(bytes)); } \
  else { PT_CP_ASYNC(level ".L2::cache_hint", ", %4", "n"(bytes), "l"(detail::cache_policy<Eviction>())); }
  if constexpr (bytes == 16) { PT_AT_LEVEL("cg.shared.global") } else { PT_AT_LEVEL("ca.shared.global") }
#undef PT_AT_LEVEL
#undef PT_CP_ASYNC
}

// Close this thread's group of copies; wait until at most `Pending` of its groups are in flight.
PT_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> PT_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// ------------------------------------------------------------------ warps

namespace detail {
template <class T, class Move> PT_DEVICE T by_words(T value, Move move) {
  if constexpr (sizeof(T) == 8) {
    uint2 words = bit_cast<uint2>(value);
    return bit_cast<T>(uint2{move(words.x), move(words.y)});
  } else {
    using Bits = Unsigned<T>;
    return bit_cast<T>((Bits)move((unsigned)bit_cast<Bits>(value)));
  }
}
}  // namespace detail

#define PT_SHUFFLE(name, builtin) \
  template <class T> PT_DEVICE T name(unsigned mask, T value, int operand, int width) { \
    return detail::by_words(value, [=](unsigned word) { return builtin(mask, word, operand, width); }); \
  }
PT_SHUFFLE(shuffle, __shfl_sync)
PT_SHUFFLE(shuffle_xor, __shfl_xor_sync)
PT_SHUFFLE(shuffle_up, __shfl_up_sync)
PT_SHUFFLE(shuffle_down, __shfl_down_sync)
#undef PT_SHUFFLE

PT_DEVICE unsigned ballot(unsigned mask, bool predicate) { return __ballot_sync(mask, predicate); }

// The lanes whose value has the same bits as this one's.
template <class T> PT_DEVICE unsigned match_any(unsigned mask, T value) {
  if constexpr (sizeof(T) == 8) return __match_any_sync(mask, bit_cast<u64>(value));
  else return __match_any_sync(mask, (unsigned)bit_cast<Unsigned<T>>(value));
}

template <class Mask = unsigned> PT_DEVICE void sync_warp(Mask mask = ~0u) { __syncwarp(mask); }

// ------------------------------------------------------------------ atomics (16 bits and up, device scope)

PT_DEVICE void fence_block() { asm volatile("fence.sc.cta;" ::: "memory"); }
PT_DEVICE void fence_device() { asm volatile("fence.sc.gpu;" ::: "memory"); }
PT_DEVICE void fence_system() { asm volatile("fence.sc.sys;" ::: "memory"); }

namespace detail {
template <Order order> PT_DEVICE void fence_before() {
  if constexpr (order == seq_cst) asm volatile("fence.sc.gpu;" ::: "memory");
  if constexpr (order == release || order == acq_rel) asm volatile("fence.acq_rel.gpu;" ::: "memory");
}
template <Order order> PT_DEVICE void fence_after() {
  if constexpr (order != relaxed && order != release) asm volatile("fence.acq_rel.gpu;" ::: "memory");
}
template <Order order, class Access> PT_DEVICE auto ordered(Access access) {
  fence_before<order>();
  auto old = access();
  fence_after<order>();
  return old;
}

template <class T, class Update> PT_DEVICE T by_compare_and_swap(T* p, Update update) {
  using Bits = Unsigned<T>;
  Bits seen = *(volatile Bits*)p, expected;
  do {
    expected = seen;
    seen = atomicCAS((Bits*)p, expected, bit_cast<Bits>(T(update(bit_cast<T>(expected)))));
  } while (seen != expected);
  return bit_cast<T>(seen);
}

template <class T> PT_DEVICE T add_to(T* p, T value) {
  if constexpr (same<T, half>) {
    u16 old;
    asm volatile("atom.add.noftz.f16 %0, [%1], %2;" : "=h"(old) : "l"(p), "h"(bit_cast<u16>(value)) : "memory");
    return bit_cast<T>(old);
#if __CUDA_ARCH__ >= 900
  } else if constexpr (same<T, bfloat16>) {
    u16 old;
    asm volatile("atom.add.noftz.bf16 %0, [%1], %2;" : "=h"(old) : "l"(p), "h"(bit_cast<u16>(value)) : "memory");
    return bit_cast<T>(old);
#endif
  } else if constexpr (sizeof(T) == 2) {
    return by_compare_and_swap(p, [=](T old) { return old + value; });
  } else if constexpr (is_integer<T>) {
    return (T)atomicAdd((Unsigned<T>*)p, (Unsigned<T>)value);
  } else {
    return atomicAdd(p, value);
  }
}
}  // namespace detail

template <Order order, class T> PT_DEVICE T atomic_add(ptr<T> p, T value) {
  return detail::ordered<order>([=] { return detail::add_to(p, value); });
}

// Add N registers to global elements aligned to their total size: relaxed, and indivisible element by element.
// All but a pair of halves needs sm_90.
template <int N, class T> PT_DEVICE void accumulate(ptr<T> to, ptr<T> from) {
  if constexpr (sizeof(T) == 2) {
    auto pair = [=](int i) { return bit_cast<unsigned>(detail::Pack<T, 2>{{from[2 * i], from[2 * i + 1]}}); };
#define PT_ADD(count, vector, words, ...) \
  if constexpr (N == count && same<T, half>) \
    asm volatile("red.global.add.noftz" vector ".f16x2 [%0], " words ";" ::"l"(to), __VA_ARGS__ : "memory"); \
  else if constexpr (N == count) \
    asm volatile("red.global.add.noftz" vector ".bf16x2 [%0], " words ";" ::"l"(to), __VA_ARGS__ : "memory")
    PT_ADD(2, "", "%1", "r"(pair(0)));
    PT_ADD(4, ".v2", "{%1, %2}", "r"(pair(0)), "r"(pair(1)));
    PT_ADD(8, ".v4", "{%1, %2, %3, %4}", "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3)));
#undef PT_ADD
  } else if constexpr (N == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(from[0]), "f"(from[1]) : "memory");
  } else {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
        ::"l"(to), "f"(from[0]), "f"(from[1]), "f"(from[2]), "f"(from[3]) : "memory");
  }
}

// Like pt::max and pt::min, these skip NaN.
template <Order order, class T> PT_DEVICE T atomic_max(ptr<T> p, T value) {
  return detail::ordered<order>([=] {
    if constexpr (is_integer<T> && sizeof(T) >= 4) return atomicMax(p, value);
    else return detail::by_compare_and_swap(p, [=](T old) { return value > old || old != old ? value : old; });
  });
}

template <Order order, class T> PT_DEVICE T atomic_min(ptr<T> p, T value) {
  return detail::ordered<order>([=] {
    if constexpr (is_integer<T> && sizeof(T) >= 4) return atomicMin(p, value);
    else return detail::by_compare_and_swap(p, [=](T old) { return value < old || old != old ? value : old; });
  });
}

#define PT_BITWISE(name, builtin) \
  template <Order order, class T> PT_DEVICE T name(ptr<T> p, T value) { \
    return detail::ordered<order>([=] { return (T)builtin((Unsigned<T>*)p, (Unsigned<T>)value); }); \
  }
PT_BITWISE(atomic_bitand, atomicAnd)  // 32 bits and up
PT_BITWISE(atomic_bitor, atomicOr)
PT_BITWISE(atomic_bitxor, atomicXor)
#undef PT_BITWISE

template <Order order, class T> PT_DEVICE T atomic_exch(ptr<T> p, T value) {
  return detail::ordered<order>([=] {
    if constexpr (sizeof(T) == 2) return detail::by_compare_and_swap(p, [=](T) { return value; });
    else return bit_cast<T>(atomicExch((Unsigned<T>*)p, bit_cast<Unsigned<T>>(value)));
  });
}

template <Order order, class T> PT_DEVICE T atomic_cas(ptr<T> p, T value, T expected) {
  using Bits = Unsigned<T>;
  return detail::ordered<order>(
      [=] { return bit_cast<T>(atomicCAS((Bits*)p, bit_cast<Bits>(expected), bit_cast<Bits>(value))); });
}

template <Order order, class T> PT_DEVICE T atomic_load(ptr<T> p) {
  if constexpr (order == acquire && sizeof(T) >= 4) {  // a fence after it would wait for the thread's stores too
    Unsigned<T> bits;
    if constexpr (sizeof(T) == 4) asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(bits) : "l"(p) : "memory");
    else asm volatile("ld.acquire.gpu.b64 %0, [%1];" : "=l"(bits) : "l"(p) : "memory");
    return bit_cast<T>(bits);
  } else {
    return detail::ordered<order>([=] { return bit_cast<T, Unsigned<T>>(*(volatile Unsigned<T>*)p); });
  }
}

template <Order order, class T> PT_DEVICE void atomic_store(ptr<T> p, T value) {
  detail::fence_before<order>();
  *(volatile Unsigned<T>*)p = bit_cast<Unsigned<T>>(value);
}

// ------------------------------------------------------------------ tensor cores

// ldmatrix: `Count` (1, 2 or 4) matrices of 8 rows by 16 bytes, one word of each to every lane.
// Lane 8q + r points at row r of matrix q.
template <int Count, bool Transposed, class T> PT_DEVICE void ldmatrix(ptr<unsigned> to, ptr<T> row) {
  unsigned at = detail::shared_address(row);
#define PT_LDMATRIX(count, words, ...) \
  if constexpr (Count == count && Transposed) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x" #count ".trans.shared.b16 " words : __VA_ARGS__ : "r"(at) : "memory"); \
  else if constexpr (Count == count) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x" #count ".shared.b16 " words : __VA_ARGS__ : "r"(at) : "memory")
  PT_LDMATRIX(1, "{%0}, [%1];", "=r"(to[0]));
  PT_LDMATRIX(2, "{%0, %1}, [%2];", "=r"(to[0]), "=r"(to[1]));
  PT_LDMATRIX(4, "{%0, %1, %2, %3}, [%4];", "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]));
#undef PT_LDMATRIX
}

// Four bytes of registers as one operand word, low element first.
template <class T> PT_DEVICE unsigned pack_word(ptr<T> from) { return *(const unsigned*)from; }

namespace detail {
// Four 8-bit floats as two pairs of halves.
template <class T> PT_DEVICE void widen(unsigned word, unsigned& low, unsigned& high) {
  low = fp8x2_to_halves<T>((u16)word);
  high = fp8x2_to_halves<T>((u16)(word >> 16));
}
}  // namespace detail

// c[0..3] += a[0..3] x b[0..1]: a 16 x 8 tile over 32 bytes of K, from sm_80 on. Operands of type float are tf32;
// 8-bit integers accumulate in int, and everything else in float.
template <class A, class B, class C> PT_DEVICE void mma(ptr<C> c, ptr<unsigned> a, ptr<unsigned> b) {
#define PT_MMA(TypeA, TypeB, shape, types, constraint) \
  if constexpr (same<A, TypeA> && same<B, TypeB>) \
    asm volatile("mma.sync.aligned." shape ".row.col." types \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : constraint(c[0]), constraint(c[1]), constraint(c[2]), constraint(c[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  PT_MMA(half, half, "m16n8k16", "f32.f16.f16.f32", "+f");
  PT_MMA(bfloat16, bfloat16, "m16n8k16", "f32.bf16.bf16.f32", "+f");
  PT_MMA(float, float, "m16n8k8", "f32.tf32.tf32.f32", "+f");
  PT_MMA(i8, i8, "m16n8k32", "s32.s8.s8.s32", "+r");
  PT_MMA(i8, u8, "m16n8k32", "s32.s8.u8.s32", "+r");
  PT_MMA(u8, i8, "m16n8k32", "s32.u8.s8.s32", "+r");
  PT_MMA(u8, u8, "m16n8k32", "s32.u8.u8.s32", "+r");
#if PT_HARDWARE >= 900 && PT_HARDWARE < 1200
  // These GPUs have no fp8 mma.sync. ptxas 13.0 would widen the operands itself, and gets constant ones wrong.
  if constexpr (sizeof(A) == 1 && !is_integer<A>) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      unsigned wide_a[4], wide_b[2];
      detail::widen<A>(a[2 * k], wide_a[0], wide_a[2]);
      detail::widen<A>(a[2 * k + 1], wide_a[1], wide_a[3]);
      detail::widen<B>(b[k], wide_b[0], wide_b[1]);
      mma<half, half, C>(c, wide_a, wide_b);
    }
  }
#else
  PT_MMA(e4m3, e4m3, "m16n8k32", "f32.e4m3.e4m3.f32", "+f");
  PT_MMA(e4m3, e5m2, "m16n8k32", "f32.e4m3.e5m2.f32", "+f");
  PT_MMA(e5m2, e4m3, "m16n8k32", "f32.e5m2.e4m3.f32", "+f");
  PT_MMA(e5m2, e5m2, "m16n8k32", "f32.e5m2.e5m2.f32", "+f");
#endif
#undef PT_MMA
}

}  // namespace pt
