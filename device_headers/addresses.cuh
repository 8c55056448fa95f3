// The memory of a tensor that is made at an address. host/addresses.cuh is this file's CPU twin.
#pragma once
#include <primitives.cuh>

namespace pt {

// Through this conversion the optimiser knows that it is global memory, and makes no generic accesses.
template <class T, int Alignment> PT_DEVICE ptr<T> at(i64 address) { return (T*)__cvta_global_to_generic(address); }

}  // namespace pt
