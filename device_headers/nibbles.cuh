// A store to half a byte. host/nibbles.cuh is this file's CPU twin.
#pragma once
#include <scalar.cuh>

namespace pt {

// Atomics take whole words. Each of these two moves bits only towards the value, so threads that store the same one
// can interleave freely, and the word's other bits are never disturbed.
PT_DEVICE void store_nibble(ptr<u8> byte, u8 which, u8 value) {
  const unsigned within = (u64)byte & 3, shift = 8 * within + 4 * which;
  unsigned* word = (unsigned*)(byte - within);
  atomicAnd(word, ~((15u ^ value) << shift));
  atomicOr(word, (unsigned)value << shift);
}

// A byte whose other half may be changing.
PT_DEVICE u8 load_nibbles(ptr<u8> byte) { return *(volatile u8*)byte; }

}  // namespace pt
