// st.async: one value for another block of the cluster. host/send.cuh is this file's CPU twin.
#pragma once
#include <primitives.cuh>

namespace pt {

// Write 4 or 8 bytes to the same place in block `rank`, whose `barrier` counts them when they have landed.
template <class T> PT_DEVICE void send_to_block(ptr<T> to, T value, ptr<u64> barrier, int rank) {
#define PT_SEND(type, constraint) \
  asm volatile( \
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3; " \
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." type " [to], %1, [barrier]; }" \
      ::"r"(detail::shared_address(to)), constraint(bit_cast<Unsigned<T>>(value)), \
      "r"(detail::shared_address(barrier)), "r"(rank) : "memory")
  if constexpr (sizeof(T) == 8) PT_SEND("b64", "l");
  else PT_SEND("b32", "r");
#undef PT_SEND
}

}  // namespace pt
