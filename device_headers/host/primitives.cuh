// The CPU twin of ../primitives.cuh: the same functions, on a machine that checks every access.
#pragma once
#include "builtins.h"
#include "interface.h"

#define PT_DEVICE inline

namespace pt {

// ------------------------------------------------------------------ threads and storage

namespace host {

// An element that has been named, but not yet read or written. A narrow float also converts to float.
template <class T, bool = is_narrow_float<T>> struct Element {
  using Value = T;
  Area* area;
  char* at;
  operator T() const { return *(const T*)read(area, at, sizeof(T)); }
  void operator=(T value) const { write(area, at, sizeof(T), &value); }
  void operator=(const Element& other) const { *this = other.operator T(); }
};

template <class T> struct Element<T, true> {
  Area* area;
  char* at;
  operator T() const { return *(const T*)read(area, at, sizeof(T)); }
  operator float() const { return operator T(); }
  void operator=(T value) const { write(area, at, sizeof(T), &value); }
  void operator=(const Element& other) const { *this = other.operator T(); }
};

}  // namespace host

template <class T> struct ptr {
  host::Area* area;
  char* at;
  ptr operator+(host::Index i) const { return {area, at + i.value * (i64)sizeof(T)}; }
  host::Element<T> operator[](host::Index i) const { return {area, at + i.value * (i64)sizeof(T)}; }
};

template <class T> struct ptr<const T> {
  host::Area* area;
  char* at;
  ptr operator+(host::Index i) const { return {area, at + i.value * (i64)sizeof(T)}; }
  T operator[](host::Index i) const { return *(const T*)host::read(area, at + i.value * (i64)sizeof(T), sizeof(T)); }
};

// In a member's initialiser, __builtin_FILE() is the user's file after `= {}`, and this one otherwise.
template <class T, int N> struct regs {
  T values[N];
  u8 flags[N];
  host::Area area = host::register_area(values, flags, N, sizeof(T), __builtin_FILE());
  ptr<T> operator+(host::Index i) { return {&area, area.begin + i.value * (i64)sizeof(T)}; }
  host::Element<T> operator[](host::Index i) { return {&area, area.begin + i.value * (i64)sizeof(T)}; }
};

template <int Threads = 1024> PT_DEVICE int thread_index() { return host::position().thread; }
PT_DEVICE int wide_abs(int a) { return a < 0 ? -a : a; }
PT_DEVICE int block_x() { return host::position().x; }
PT_DEVICE int block_y() { return host::position().y; }
PT_DEVICE int block_z() { return host::position().z; }

template <class T> PT_DEVICE ptr<T> shared(int offset, int count, PT_CALLER) {
  host::Area* area = host::shared_area(offset, count * (i64)sizeof(T), file, line);
  return {area, area->begin};
}

// The macro tells apart barriers that come from one Python line.
PT_DEVICE void numbered_sync(int id, PT_CALLER) { PT_MARKED(barrier(id)); }
#define sync() numbered_sync(__COUNTER__)

template <int Id, int Threads> PT_DEVICE void sync_named(PT_CALLER) {
  static_assert(1 <= Id && Id <= 15 && Threads > 0 && Threads % 32 == 0);
  PT_MARKED(sync_named(Id, Threads));
}

PT_DEVICE void arrive_named(int id, int threads, PT_CALLER) { PT_MARKED(arrive_named(id, threads, false)); }
PT_DEVICE void wait_named(int id, int threads, PT_CALLER) { PT_MARKED(arrive_named(id, threads, true)); }

PT_DEVICE void await_blocks(PT_CALLER) { PT_MARKED(await_blocks()); }

using host::print;

PT_DEVICE void fail(const char* message, PT_CALLER) { PT_MARKED(fail(message)); }

// ------------------------------------------------------------------ scalars

template <class To, class From> PT_DEVICE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof(To));
  return result;
}

using host::float_to_half;
using host::half_to_float;

PT_DEVICE unsigned join_halves(u16 low, u16 high) { return low | (unsigned)high << 16; }
PT_DEVICE void split_halves(unsigned word, u16& low, u16& high) { low = (u16)word, high = (u16)(word >> 16); }
PT_DEVICE unsigned and_xor(unsigned a, unsigned b, unsigned c) { return (a & b) ^ c; }

// From the formats' definitions: count the steps of x's own binade, and add those of the binades below it.
template <class T> PT_DEVICE u8 saturate_to_fp8(float x) {
  constexpr int mantissa = same<T, e4m3> ? 3 : 2, least = same<T, e4m3> ? -6 : -14;
  if (x != x) return 0x7f;
  const float size = __builtin_fminf(__builtin_fabsf(x), same<T, e4m3> ? 448.0f : 57344.0f);
  const int own = (int)(bit_cast<unsigned>(size) >> 23) - 127, exponent = own > least ? own : least;
  const int steps = (int)__builtin_rintf(__builtin_ldexpf(size, mantissa - exponent));
  return (u8)(((exponent - least) << mantissa) + steps + (bit_cast<unsigned>(x) >> 31 << 7));
}

template <class T> PT_DEVICE u16 saturate_to_fp8x2(float low, float high) {
  return (u16)(saturate_to_fp8<T>(low) | saturate_to_fp8<T>(high) << 8);
}

template <class T> PT_DEVICE unsigned fp8x2_to_halves(u16 pair) {
  auto widened = [](int code) -> u16 {
    if (same<T, e5m2>) return (code & 0x7f) > 0x7c ? 0x7fff : code << 8;
    const int exponent = code >> 3 & 15, steps = (code & 7) + (exponent ? 8 : 0);
    const u16 size = float_to_half(__builtin_ldexpf(steps, (exponent ? exponent : 1) - 10));
    return (code & 0x7f) == 0x7f ? 0x7fff : size | (code & 0x80) << 8;
  };
  return join_halves(widened(pair & 0xff), widened(pair >> 8));
}

template <class T> PT_DEVICE float narrow_to_float(u16 x) {
  return same<T, half> ? half_to_float(x) : bit_cast<float>((unsigned)x << 16);
}

// Rounding twice does no harm for a lone product or a lone sum, which is all that this is used for.
template <class T> PT_DEVICE u16 narrow_fma(u16 a, u16 b, u16 c) {
  static_assert(same<T, half> || __CUDA_ARCH__ >= 800, "arithmetic on bfloat16 needs sm_80");
  const auto wide = narrow_to_float<T>;
  return (same<T, half> ? float_to_half : host::float_to_bfloat16)(wide(a) * wide(b) + wide(c));
}

PT_DEVICE int float_to_int(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : (int)x;
}

PT_DEVICE float moderate_reciprocal(float x) { return 1.0f / x; }

PT_DEVICE float max_or_other(float a, float b) { return a > b || b != b || (a == b && __builtin_signbit(b)) ? a : b; }
PT_DEVICE float min_or_other(float a, float b) { return a < b || b != b || (a == b && __builtin_signbit(a)) ? a : b; }

#if __CUDA_ARCH__ >= 800
using host::float_to_bfloat16;

PT_DEVICE float max_or_nan(float a, float b) { return a > b || a != a || (a == b && __builtin_signbit(b)) ? a : b; }
PT_DEVICE float min_or_nan(float a, float b) { return a < b || a != a || (a == b && __builtin_signbit(a)) ? a : b; }

template <class T> PT_DEVICE u16 narrow_abs(u16 a) { return a & 0x7fff; }
#define PT_NARROW(name, function, skips_nan) \
  template <class T> PT_DEVICE u16 narrow_##name(u16 a, u16 b) { \
    const float x = narrow_to_float<T>(a), y = narrow_to_float<T>(b); \
    if (x != x || y != y) return skips_nan && x == x ? a : skips_nan && y == y ? b : 0x7fff; \
    return bit_cast<unsigned>(function(x, y)) == bit_cast<unsigned>(x) ? a : b; \
  }
PT_NARROW(max, max_or_nan, true) PT_NARROW(max_nan, max_or_nan, false)
PT_NARROW(min, min_or_nan, true) PT_NARROW(min_nan, min_or_nan, false)
#undef PT_NARROW
#endif

PT_DEVICE int count_ones(u64 x) { return x ? (int)(x & 1) + count_ones(x >> 1) : 0; }  // the built-in needs libgcc
PT_DEVICE int count_leading_zeros(u64 x) { return x ? __builtin_clzll(x) : 64; }

// ------------------------------------------------------------------ vector accesses

template <int N, bool Streams = false, class T, class Source> PT_DEVICE void load(ptr<T> to, ptr<Source> from) {
  static_assert(N * sizeof(T) <= 16 && (N & (N - 1)) == 0 && sizeof(T) == sizeof(Source));
  host::move(to.area, to.at, from.area, from.at, N * sizeof(T));
}

template <int N, bool Streams = false, class T> PT_DEVICE void store(ptr<T> to, ptr<T> from) { load<N>(to, from); }

template <int Bytes, class T> PT_DEVICE int misalignment(ptr<T> p) { return (u64)p.at % Bytes; }

// What is not `Used` is written by no other thread, so only its address can be at fault.
template <class To, bool Used, bool Streams = false, class Source> PT_DEVICE To read_as(ptr<Source> from) {
  const i64 at = from.at - from.area->begin;
  if (Used || at < 0 || at + (i64)sizeof(To) > from.area->bytes || misalignment<sizeof(To)>(from))
    host::read(from.area, from.at, sizeof(To));
  To result;
  __builtin_memcpy(&result, from.at, sizeof(To));
  return result;
}

PT_DEVICE unsigned funnel_right(unsigned low, unsigned high, unsigned bits) {
  return (unsigned)(((u64)high << 32 | low) >> bits % 32);
}

template <int N, bool Used, class T> PT_DEVICE unsigned unwritten(ptr<T> from, int skip, int valid) {
  unsigned lanes = 0;
  for (int i = skip > 0 ? skip : 0; from.area->flags && i < N && i < valid; ++i) {
    if (Used) read_as<Unsigned<T>, true>(from + i);
    lanes |= !from.area->flags[(from + i).at - from.area->begin] << i;
  }
  return lanes;
}

template <int N, class T> PT_DEVICE void forget(ptr<T> registers, unsigned unwritten) {
  for (int i = 0; i < N; ++i)
    if (unwritten >> i & 1) registers.area->flags[(registers.at - registers.area->begin) / sizeof(T) + i] = 0;
}

// It reads nothing, but its address must be the tensor's.
template <class T> PT_DEVICE void prefetch(ptr<T> line) {
  if ((u64)(line.at - line.area->begin) >= (u64)line.area->bytes) host::read(line.area, line.at, sizeof(T));
}

template <int N, int Eviction = 0, class T, class Source, class Valid = bool>
PT_DEVICE void cp_async(ptr<T> to, ptr<Source> from, Valid valid = true) {
  static_assert(!same<T, T> || __CUDA_ARCH__ >= 800, "cp.async needs sm_80");
  static_assert(N * sizeof(T) == 4 || N * sizeof(T) == 8 || N * sizeof(T) == 16);
  const i64 valid_bytes = (same<Valid, bool> ? N : 1) * valid * (i64)sizeof(T);
  host::cp_async(to.area, to.at, from.area, from.at, N * sizeof(T), valid_bytes);
}

using host::cp_async_commit;

template <int Pending> PT_DEVICE void cp_async_wait(PT_CALLER) { PT_MARKED(cp_async_wait(Pending)); }

// ------------------------------------------------------------------ warps

#define PT_SHUFFLE(name) \
  template <class T> PT_DEVICE T name(unsigned mask, T value, int operand, int width, PT_CALLER) { \
    u64 bits = host::exchange(host::WarpOp::name, mask, bit_cast<Unsigned<T>>(value), operand, width, file, line); \
    return bit_cast<T>((Unsigned<T>)(same<T, bool> ? bits & 1 : bits)); \
  }
PT_SHUFFLE(shuffle)
PT_SHUFFLE(shuffle_xor)
PT_SHUFFLE(shuffle_up)
PT_SHUFFLE(shuffle_down)
#undef PT_SHUFFLE

PT_DEVICE unsigned ballot(unsigned mask, bool predicate, PT_CALLER) {
  return (unsigned)host::exchange(host::WarpOp::ballot, mask, predicate, 0, 32, file, line);
}

template <class T> PT_DEVICE unsigned match_any(unsigned mask, T value, PT_CALLER) {
  return PT_MARKED(match_any(mask, bit_cast<Unsigned<T>>(value)));
}

template <class Mask = unsigned> PT_DEVICE void sync_warp(Mask mask = ~0u, PT_CALLER) { PT_MARKED(sync_lanes(mask)); }

// ------------------------------------------------------------------ atomics

PT_DEVICE void fence_block() { host::fence(true); }
PT_DEVICE void fence_device() { host::fence(false); }
PT_DEVICE void fence_system() { host::fence(false); }

namespace host {
template <class T, class Update> T atomic(ptr<T> p, bool reads, bool writes, Order order, Update update) {
  static_assert(sizeof(T) >= 2);
  begin_atomic(p.area, p.at, sizeof(T), reads, writes, order);
  note_for_fences(p.at, reads, writes);
  const T old = *(T*)p.at, next = update(old);
  if (writes) *(T*)p.at = next;
  end_atomic(p.area, p.at, bit_cast<Unsigned<T>>(old) != bit_cast<Unsigned<T>>(next));
  return old;
}
}  // namespace host

template <Order order, class T> PT_DEVICE T atomic_add(ptr<T> p, T value) {
  return host::atomic(p, true, true, order, [=](T old) { return T(old + value); });
}
template <int N, class T> PT_DEVICE void accumulate(ptr<T> to, ptr<T> from) {
  static_assert(N > 1 && N * sizeof(T) <= 16 && (same<T, float> || same<T, half> || same<T, bfloat16>));
  static_assert((same<T, half> && N == 2) || __CUDA_ARCH__ >= 900, "only pairs of halves can be added before sm_90");
  T values[N];
  for (int i = 0; i < N; ++i) values[i] = from[i];
  host::begin_atomic(to.area, to.at, N * sizeof(T), true, true, relaxed);
  for (int i = 0; i < N; ++i) ((T*)to.at)[i] = T(((T*)to.at)[i] + values[i]);
  host::end_atomic(to.area, to.at, true);
}
template <Order order, class T> PT_DEVICE T atomic_max(ptr<T> p, T value) {
  return host::atomic(p, true, true, order, [=](T old) { return value > old || old != old ? value : old; });
}
template <Order order, class T> PT_DEVICE T atomic_min(ptr<T> p, T value) {
  return host::atomic(p, true, true, order, [=](T old) { return value < old || old != old ? value : old; });
}
#define PT_BITWISE(name, op) \
  template <Order order, class T> PT_DEVICE T name(ptr<T> p, T value) { \
    static_assert(sizeof(T) >= 4); \
    return host::atomic(p, true, true, order, [=](T old) { return T(old op value); }); \
  }
PT_BITWISE(atomic_bitand, &)
PT_BITWISE(atomic_bitor, |)
PT_BITWISE(atomic_bitxor, ^)
#undef PT_BITWISE
template <Order order, class T> PT_DEVICE T atomic_exch(ptr<T> p, T value) {
  return host::atomic(p, true, true, order, [=](T) { return value; });
}
template <Order order, class T> PT_DEVICE T atomic_cas(ptr<T> p, T value, T expected) {
  const auto bits = bit_cast<Unsigned<T>, T>;
  return host::atomic(p, true, true, order, [=](T old) { return bits(old) == bits(expected) ? value : old; });
}
template <Order order, class T> PT_DEVICE T atomic_load(ptr<T> p) {
  return host::atomic(p, true, false, order, [](T old) { return old; });
}
template <Order order, class T> PT_DEVICE void atomic_store(ptr<T> p, T value) {
  host::atomic(p, false, true, order, [=](T) { return value; });
}

// ------------------------------------------------------------------ tensor cores

template <int Count, bool Transposed, class T> PT_DEVICE void ldmatrix(ptr<unsigned> to, ptr<T> row) {
  static_assert(Count == 1 || Count == 2 || Count == 4);
  host::ldmatrix(to.area, to.at, row.area, row.at, Count, Transposed);
}

template <class T> PT_DEVICE unsigned pack_word(ptr<T> from) {
  unsigned word;
  for (unsigned i = 0; i < 4; i += sizeof(T))
    __builtin_memcpy((char*)&word + i, host::read(from.area, from.at + i, sizeof(T)), sizeof(T));
  return word;
}

namespace host {
template <class T>
constexpr Format format = same<T, half>       ? Format::f16
                          : same<T, bfloat16> ? Format::bf16
                          : same<T, float>    ? Format::tf32
                          : same<T, i8>       ? Format::s8
                          : same<T, u8>       ? Format::u8
                          : same<T, e4m3>     ? Format::e4m3
                                              : Format::e5m2;

template <class A, class B> constexpr bool are_bytes = sizeof(A) == 1 && sizeof(B) == 1;
template <class A, class B> constexpr bool are_int8 = are_bytes<A, B> && is_integer<A> && is_integer<B>;
template <class A, class B> constexpr bool are_fp8 = are_bytes<A, B> && is_narrow_float<A> && is_narrow_float<B>;

// Whether tensor cores multiply A by B into C.
template <class A, class B, class C>
constexpr bool multiplies =
    are_int8<A, B> ? same<C, int>
                   : same<C, float> && (are_fp8<A, B> || (same<A, B> && (is_narrow_float<A> || same<A, float>)));
}  // namespace host

template <class A, class B, class C> PT_DEVICE void mma(ptr<C> c, ptr<unsigned> a, ptr<unsigned> b) {
  static_assert(host::multiplies<A, B, C> && __CUDA_ARCH__ >= 800);
  static_assert(!host::are_fp8<A, B> || __CUDA_ARCH__ >= 890, "8-bit float operands need sm_89");
  host::mma(host::format<A>, host::format<B>, c.area, c.at, a.area, a.at, b.area, b.at);
}

// ------------------------------------------------------------------ launching

namespace host {

template <class T> struct Parameter {
  static T from(void* slot) { return *(T*)slot; }
};
template <class T> struct Parameter<ptr<T>> {
  static ptr<T> from(void* slot) { return {parameter_area(*(char**)slot, !same<T, const T>), *(char**)slot}; }
};

template <class... Ts> struct Signature {
  template <class... Done> static void call(void (*kernel)(Done...), void**, Done... done) { kernel(done...); }
};
template <class T, class... Ts> struct Signature<T, Ts...> {
  template <class Kernel, class... Done> static void call(Kernel kernel, void** slots, Done... done) {
    Signature<Ts...>::call(kernel, slots + 1, done..., Parameter<T>::from(*slots));
  }
};

// Call a kernel as the driver would: its own signature says what each slot of `kernelParams` points at.
template <class... Ts> void enter(void (*kernel)(Ts...), void** slots) { Signature<Ts...>::call(kernel, slots); }

}  // namespace host
}  // namespace pt
