// Warp-level matrix instructions on register arrays of any type, whose bytes they take as they lie.
// host/matrices.cuh is this file's CPU twin.
#pragma once
#include <primitives.cuh>

namespace pt {
namespace detail {

// The optimiser cuts an integer access into the array's own elements, and would repack them in each trip of a loop.
// It keeps a float whole.
template <class Word> struct __attribute__((packed)) Whole { Word value; };
template <> struct __attribute__((packed)) Whole<unsigned> { float value; };

template <int N, class Word, class T> PT_DEVICE void to_words(Word* words, const T* from) {
#pragma unroll
  for (int i = 0; i < N; ++i) words[i] = bit_cast<Word>(((const Whole<Word>*)from)[i].value);
}

template <int N, class Word, class T> PT_DEVICE void from_words(T* to, const Word* words) {
#pragma unroll
  for (int i = 0; i < N; ++i) ((Whole<Word>*)to)[i].value = bit_cast<decltype(Whole<Word>::value)>(words[i]);
}

enum class Format { f16, bf16, tf32, s8, u8, e4m3, e5m2, s4, u4, f64 };

// ptxas cannot know that this is 0.
PT_DEVICE int unknown_zero() {
  unsigned bytes;
  asm("mov.u32 %0, %dynamic_smem_size;" : "=r"(bytes));
  return (int)bytes >> 31;
}

// ptxas makes a choice between 0 and the sums part of a float64 MMA, and then gives half of the sums wrong values.
template <int N, class Sum> PT_DEVICE void hide_clearing(Sum* sums) {
  if constexpr (sizeof(Sum) == 8) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = bit_cast<Sum>(bit_cast<u64>(sums[i]) ^ (unsigned)unknown_zero());
  }
}

// Where there is no fp8 mma.sync, ptxas 13.0 widens the operands itself, and gets constant ones wrong.
template <Format format, int N, class Word> PT_DEVICE void hide_constants(Word* words) {
#if PT_HARDWARE >= 900 && PT_HARDWARE < 1200
  if constexpr (format == Format::e4m3 || format == Format::e5m2) {
#pragma unroll
    for (int i = 0; i < N; ++i) words[i] ^= unknown_zero();
  }
#endif
}

}  // namespace detail

// N elements between registers, in words that the optimiser does not take apart.
template <int N, class T> PT_DEVICE void copy_words(ptr<T> to, ptr<T> from) {
  unsigned words[N * sizeof(T) / 4];
  detail::to_words<N * sizeof(T) / 4>(words, from);
  detail::from_words<N * sizeof(T) / 4>(to, words);
}

// `Count` (1, 2 or 4) matrices of 8 rows by 16 bytes, four bytes of each for every lane.
// Lane 8q + r points at row r of matrix q.
template <int Count, bool Transposed, class R, class T> PT_DEVICE void load_matrices(ptr<R> to, ptr<T> row) {
  unsigned words[Count];
  ldmatrix<Count, Transposed>(words, row);
  detail::from_words<Count>(to, words);
}

// The inverse. Before sm_90 there is no stmatrix, and each lane fetches the addresses of its own elements.
template <int Count, bool Transposed, class T, class R> PT_DEVICE void store_matrices(ptr<T> row, ptr<R> from) {
  unsigned words[Count];
  detail::to_words<Count>(words, from);
  const unsigned at = detail::shared_address(row);
#if __CUDA_ARCH__ >= 900
#define PT_STMATRIX(count, list, ...) \
  if constexpr (Count == count && Transposed) \
    asm volatile("stmatrix.sync.aligned.m8n8.x" #count ".trans.shared.b16 [%0], " list ::"r"(at), __VA_ARGS__ : "memory"); \
  else if constexpr (Count == count) \
    asm volatile("stmatrix.sync.aligned.m8n8.x" #count ".shared.b16 [%0], " list ::"r"(at), __VA_ARGS__ : "memory")
  PT_STMATRIX(1, "{%1};", "r"(words[0]));
  PT_STMATRIX(2, "{%1, %2};", "r"(words[0]), "r"(words[1]));
  PT_STMATRIX(4, "{%1, %2, %3, %4};", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
#undef PT_STMATRIX
#else
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
#pragma unroll
  for (int q = 0; q < Count; ++q) {
    if constexpr (Transposed) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        asm volatile("st.shared.b16 [%0], %1;"
            ::"r"(shuffle(~0u, at, 8 * q + 2 * t + half, 32) + 2 * g), "h"((u16)(words[q] >> 16 * half)) : "memory");
    } else {
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(shuffle(~0u, at, 8 * q + g, 32) + 4 * t), "r"(words[q]) : "memory");
    }
  }
#endif
}

// sums += left x right, for M rows by 8 columns over K. `Selector` is that of mma.sp, or -1 for mma.sync.
// The generated code spells out each instruction that it uses, on the arrays c, a and b.
#define PT_DEFINE_MMA(name, A, B, C, M, K, Selector, Saturates, Sum, Sums, Word, Lefts, Rights, ...) \
  template <class S, class L, class R> \
  PT_DEVICE void name(pt::ptr<S> sums, pt::ptr<L> left, pt::ptr<R> right, unsigned metadata = 0) { \
    Sum c[Sums]; \
    Word a[Lefts], b[Rights]; \
    pt::detail::to_words<Sums>(c, sums); \
    pt::detail::to_words<Lefts>(a, left); \
    pt::detail::to_words<Rights>(b, right); \
    pt::detail::hide_clearing<Sums>(c); \
    pt::detail::hide_constants<pt::detail::Format::A, Lefts>(a); \
    pt::detail::hide_constants<pt::detail::Format::B, Rights>(b); \
    asm volatile(__VA_ARGS__); \
    pt::detail::from_words<Sums>(sums, c); \
  }

// As PT_DEFINE_WGMMA of hopper.cuh, over 64 bytes of b. Each warp gives its metadata as for mma.sp with selector 0.
#define PT_DEFINE_SPARSE_WGMMA(name, N, A, B, D, Left, TurnedA, TurnedB, ...) \
  PT_DEVICE void name(pt::ptr<D> d, Left a, pt::u64 b, bool accumulate, unsigned metadata) { \
    asm volatile(__VA_ARGS__); \
  }

}  // namespace pt
