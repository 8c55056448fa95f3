// The CPU twin of ../matrices.cuh.
#pragma once
#include <primitives.cuh>

namespace pt {

template <int N, class T> PT_DEVICE void copy_words(ptr<T> to, ptr<T> from) {
  for (int i = 0; i < N; ++i) to[i] = from[i];
}

template <int Count, bool Transposed, class R, class T>
PT_DEVICE void load_matrices(ptr<R> to, ptr<T> row, PT_CALLER) {
  static_assert(Count == 1 || Count == 2 || Count == 4);
  PT_MARKED(ldmatrix(to.area, to.at, row.area, row.at, Count, Transposed));
}

template <int Count, bool Transposed, class T, class R>
PT_DEVICE void store_matrices(ptr<T> row, ptr<R> from, PT_CALLER) {
  static_assert(Count == 1 || Count == 2 || Count == 4);
  PT_MARKED(stmatrix(row.area, row.at, from.area, from.at, Transposed, Count));
}

#define PT_DEFINE_MMA(name, A, B, C, M, K, Selector, Saturates, ...) \
  template <class S, class L, class R> \
  PT_DEVICE void name(pt::ptr<S> c, pt::ptr<L> a, pt::ptr<R> b, unsigned metadata = 0, PT_CALLER) { \
    using pt::host::Format; \
    pt::host::mark(file, line); \
    pt::host::mma({Format::A, Format::B, Format::C, M, K, Selector, Saturates}, c.area, c.at, a.area, a.at, b.area, \
                  b.at, metadata); \
  }

#define PT_DEFINE_SPARSE_WGMMA(name, N, A, B, D, Left, TurnedA, TurnedB, ...) \
  PT_DEVICE void name(pt::ptr<D> d, Left a, pt::u64 b, bool accumulate, unsigned metadata, PT_CALLER) { \
    using namespace pt::host; \
    static_assert(multiplies<A, B, D> && __CUDA_ARCH__ == 900); \
    mark(file, line); \
    wgmma(N, d.area, d.at, operand<A, TurnedA>(a), operand<B, TurnedB>(b), accumulate, &metadata); \
  }

}  // namespace pt
