// The CPU twin of ../send.cuh.
#pragma once
#include <primitives.cuh>

namespace pt {

template <class T> PT_DEVICE void send_to_block(ptr<T> to, T value, ptr<u64> barrier, int rank, PT_CALLER) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  PT_MARKED(send_to_block(to.area, to.at, &value, sizeof(T), barrier.area, barrier.at, rank));
}

}  // namespace pt
