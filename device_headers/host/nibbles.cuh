// The CPU twin of ../nibbles.cuh.
#pragma once
#include <scalar.cuh>

namespace pt {

// The other half is not read, so it need not have been written.
PT_DEVICE void store_nibble(ptr<u8> byte, u8 which, u8 value) {
  host::begin_atomic(byte.area, byte.at, 1, false, true, relaxed);
  *byte.at = with_nibble(*byte.at, which, value);
  host::end_atomic(byte.area, byte.at, true);
}

PT_DEVICE u8 load_nibbles(ptr<u8> byte) {
  host::begin_atomic(byte.area, byte.at, 1, true, false, relaxed);
  return *byte.at;
}

}  // namespace pt
