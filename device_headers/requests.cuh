// Loads of vectors that may not be whole, or not aligned. A request fills words, and `unpack` later takes them apart.
// Between the two nothing waits for the load, and a guard chooses between words, not between their elements.
//
// The words are those of the vector. A shifted request adds as many more, and the bytes to shift by. One that peeks
// may load elements that the program will not use. It adds a word in which the emulator notes the unwritten ones.
#pragma once
#include <scalar.cuh>

namespace pt {

namespace detail {
template <class T, int N> struct Array { T at[N]; };

// The elements from `skip` up to `valid`, one by one, and `fill` for the others.
template <int N, bool Peeks, class Words, class T, class Source>
PT_DEVICE Words read_some(ptr<Source> from, int skip, int valid, T fill) {
  Array<T, N> elements;
#pragma unroll
  for (int i = 0; i < N; ++i) elements.at[i] = skip <= i && i < valid ? read_as<T, !Peeks>(from + i) : fill;
  return bit_cast<Words>(elements);
}
}  // namespace detail

// N aligned elements. `valid` is a bool for all or none, or any number: those after it are `fill`, and need not exist.
template <int N, bool Peeks, bool Streams = false, class Word, class Source, class Valid, class T>
PT_DEVICE void request(ptr<Word> words, ptr<Source> from, Valid valid, T fill) {
  constexpr int count = N * sizeof(T) / sizeof(Word);
  using Words = detail::Array<Word, count>;
  const int length = same<Valid, bool> ? N * valid : valid, part = same<Valid, bool> ? 0 : length < N ? length : N - 1;
  Words got;
  if (length >= N) got = read_as<Words, !Peeks, Streams>(from);
  else got = detail::read_some<N, Peeks, Words>(from, 0, part, fill);
#pragma unroll
  for (int i = 0; i < count; ++i) words[i] = got.at[i];
  if constexpr (Peeks) words[count] = (Word)unwritten<N, false>(from, 0, length);
}

// N elements, `skew` past an aligned address; -1 leaves that to the pointer, which is then no longer read-only to NVRTC.
// If they are all valid, and the aligned vectors round them lie `inside` the tensor, it loads those two.
template <int N, bool Peeks, class Source, class T>
PT_DEVICE void request_shifted(ptr<unsigned> words, ptr<Source> from, int skip, int valid, bool inside, int skew,
                               T fill) {
  constexpr int count = N * sizeof(T) / 4;
  using Words = detail::Array<unsigned, count>;
  Words low, high = {};
  int shift = 0;
  if (inside && skip <= 0 && valid >= N) {
    if (skew < 0) skew = misalignment<N * sizeof(T)>(from) / sizeof(T);
    shift = skew * sizeof(T);
    const ptr<Source> below = from + -skew;
    low = read_as<Words, false>(below);
    if (skew) high = read_as<Words, false>(below + N);
  } else {
    low = detail::read_some<N, Peeks, Words>(from, skip, valid, fill);
  }
#pragma unroll
  for (int i = 0; i < count; ++i) words[i] = low.at[i], words[count + i] = high.at[i];
  words[2 * count] = shift;
  const unsigned missing = unwritten<N, !Peeks>(from, skip, valid);
  if constexpr (Peeks) words[2 * count + 1] = missing;
}

template <int N, bool Peeks, bool Shifted, class T, class Word> PT_DEVICE void unpack(ptr<T> to, ptr<Word> words) {
  constexpr int count = N * sizeof(T) / sizeof(Word), held = Shifted ? 2 * count : count;
  Word all[held];
#pragma unroll
  for (int i = 0; i < held; ++i) all[i] = words[i];
  if constexpr (Shifted) {
    const unsigned shift = words[held];
#pragma unroll
    for (int step = count / 2; step; step /= 2)
#pragma unroll
      for (int i = 0; i < count + step; ++i) all[i] = shift & 4 * step ? all[i + step] : all[i];
#pragma unroll
    for (int i = 0; i < count; ++i) all[i] = funnel_right(all[i], all[i + 1], 8 * shift);
  }
  detail::Array<Word, count> vector;
#pragma unroll
  for (int i = 0; i < count; ++i) vector.at[i] = all[i];
  const auto elements = bit_cast<detail::Array<T, N>>(vector);
#pragma unroll
  for (int i = 0; i < N; ++i) to[i] = elements.at[i];
  if constexpr (Peeks) forget<N>(to, (Word)words[held + Shifted]);
}

}  // namespace pt
