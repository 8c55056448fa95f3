// The hardware's part in printing, and in ending a launch that has failed an assertion. Its CPU twin is in host/.
#pragma once
#include <primitives.cuh>

#define PT_OUT_OF_LINE __device__ __noinline__

namespace pt {

// The old value of a counter.
PT_DEVICE u64 take(u64* counter, u64 count) { return atomicAdd(counter, count); }

PT_DEVICE void publish_to_host() { __threadfence_system(); }

// End this thread alone. Barriers and shuffles do not wait for it, and the context lives on.
PT_DEVICE void stop_thread() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  asm volatile("exit;" ::: "memory");
}

// End the launch, and with it the context.
PT_DEVICE void stop_launch() { __trap(); }

// The block's barrier. It tells whether some of its threads have ended.
template <int Threads> PT_DEVICE bool sync_misses() { return __syncthreads_count(1) != Threads; }

}  // namespace pt
