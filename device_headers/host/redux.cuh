// The CPU twin of ../redux.cuh.
#pragma once
#include <primitives.cuh>

namespace pt {

#define PT_REDUX(name, combined) \
  template <class T> PT_DEVICE T name(T a) { \
    static_assert(is_integer<T> && sizeof(T) == 4 && __CUDA_ARCH__ >= 800); \
    for (int bit = 1; bit < 32; bit *= 2) { \
      const T b = shuffle_xor<T>(0xffffffffu, a, bit, 32); \
      a = (T)(combined); \
    } \
    return a; \
  }
PT_REDUX(redux_add, (unsigned)a + (unsigned)b)
PT_REDUX(redux_greatest, a > b ? a : b)
PT_REDUX(redux_least, a < b ? a : b)
PT_REDUX(redux_bitand, a & b)
PT_REDUX(redux_bitor, a | b)
PT_REDUX(redux_bitxor, a ^ b)
#undef PT_REDUX

}  // namespace pt
