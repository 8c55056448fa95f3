// Conversions of a vector's lanes two at a time. Each gives the bits that converting them one by one does.
#pragma once
#include <scalar.cuh>

namespace pt {

// N floats to 8-bit floats, from sm_89 on.
template <int N, class T> PT_DEVICE void narrow_all(ptr<T> to, ptr<float> from) {
  constexpr int group = N < 4 ? N : 4;
#pragma unroll
  for (int i = 0; i < N; i += group) {
    unsigned word = saturate_to_fp8x2<T>(from[i], from[i + 1]);
    if constexpr (group == 4) word = join_halves((u16)word, saturate_to_fp8x2<T>(from[i + 2], from[i + 3]));
#pragma unroll
    for (int j = 0; j < group; ++j) to[i + j] = bit_cast<T>((u8)(word >> 8 * j));
  }
}

// N 8-bit floats to halves, which hold them all. From sm_89 on.
template <int N, class T> PT_DEVICE void widen_all(ptr<half> to, ptr<T> from) {
  constexpr int group = N < 4 ? N : 4;
#pragma unroll
  for (int i = 0; i < N; i += group) {
    struct { T at[4]; } bytes = {};
#pragma unroll
    for (int j = 0; j < group; ++j) bytes.at[j] = from[i + j];
    u16 pairs[2];
    split_halves(bit_cast<unsigned>(bytes), pairs[0], pairs[1]);
#pragma unroll
    for (int j = 0; j < group; j += 2) {
      u16 low, high;
      split_halves(fp8x2_to_halves<T>(pairs[j / 2]), low, high);
      to[i + j] = bit_cast<half>(low);
      to[i + j + 1] = bit_cast<half>(high);
    }
  }
}

// The extremum of N halves or bfloat16s. The even lanes and the odd ones go side by side, so that ptxas pairs them.
template <int N, class T, class Op> PT_DEVICE T extremum(ptr<T> values, Op op) {
  T even = values[0], odd = values[1];
#pragma unroll
  for (int i = 2; i < N; i += 2) even = op(even, values[i]), odd = op(odd, values[i + 1]);
  return op(even, odd);
}

}  // namespace pt
