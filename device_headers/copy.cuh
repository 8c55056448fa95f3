// Vector accesses at a tile's or a tensor's edge, clamped to the elements that exist.
#pragma once
#include <scalar.cuh>

namespace pt {

// cp_async of the vector in which a tensor's memory ends. compute-sanitizer checks all 16 bytes of a
// cp.async, whatever its source size, so this one goes element by element.
template <int N, class T, class Source> PT_DEVICE void cp_async_last(ptr<T> to, ptr<Source> from, int valid) {
#pragma unroll 1
  for (int i = 0; i < N; ++i) {
    if constexpr (sizeof(T) >= 4) cp_async<1>(to + i, from + i, i < valid);
    else if (i < valid) to[i] = from[i];
    else to[i] = T();
  }
}

// Store the first `valid` of N elements.
template <int N, bool Streams = false, class T> PT_DEVICE void store_first(ptr<T> to, ptr<T> from, int valid) {
  if (valid >= N) return store<N, Streams>(to, from);
#pragma unroll
  for (int i = 0; i < N - 1; ++i)
    if (i < valid) to[i] = from[i];
}

// Add the first `valid` of N elements.
template <int N, class T> PT_DEVICE void accumulate_first(ptr<T> to, ptr<T> from, int valid) {
  if (valid >= N) return accumulate<N>(to, from);
#pragma unroll
  for (int i = 0; i < N - 1; ++i)
    if (i < valid) atomic_add<relaxed, T>(to + i, from[i]);
}

}  // namespace pt
