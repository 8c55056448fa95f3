// redux.sync: the reduction of a 32-bit integer over a whole warp, from sm_80 on.
// host/redux.cuh is this file's CPU twin.
#pragma once
#include <primitives.cuh>

namespace pt {

#define PT_REDUX(name, Operand, builtin) \
  template <class T> PT_DEVICE T name(T value) { return (T)builtin(0xffffffffu, (Operand)value); }
PT_REDUX(redux_add, T, __reduce_add_sync)
PT_REDUX(redux_greatest, T, __reduce_max_sync)
PT_REDUX(redux_least, T, __reduce_min_sync)
PT_REDUX(redux_bitand, unsigned, __reduce_and_sync)
PT_REDUX(redux_bitor, unsigned, __reduce_or_sync)
PT_REDUX(redux_bitxor, unsigned, __reduce_xor_sync)
#undef PT_REDUX

}  // namespace pt
