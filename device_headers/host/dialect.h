// The part of CUDA C beyond C++ that the user's own device functions have on the emulator.
#pragma once

#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __constant__
#define __align__(bytes) alignas(bytes)
#define __syncthreads() pt::sync()
#define memcpy __builtin_memcpy
using size_t = decltype(sizeof 0);

#define PT_VECTORS(name, T) \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; } \
  inline T min(T a, T b) { return pt::min(a, b); } \
  inline T max(T a, T b) { return pt::max(a, b); }
PT_VECTORS(char, pt::i8)
PT_VECTORS(uchar, pt::u8)
PT_VECTORS(short, pt::i16)
PT_VECTORS(ushort, pt::u16)
PT_VECTORS(int, int)
PT_VECTORS(uint, unsigned)
PT_VECTORS(float, float)
#undef PT_VECTORS

struct uint3 {
  unsigned x, y, z;
};
#define threadIdx (uint3{(unsigned)pt::thread_index(), 0, 0})
#define blockIdx (uint3{(unsigned)pt::block_x(), (unsigned)pt::block_y(), (unsigned)pt::block_z()})
#define gridDim (uint3{pt::host::grid()[0], pt::host::grid()[1], pt::host::grid()[2]})

inline int __float_as_int(float x) { return pt::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return pt::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return pt::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return pt::bit_cast<float>(x); }
inline int __popc(unsigned x) { return pt::popcount(x); }
inline int __clz(int x) { return pt::clz(x); }
template <class T> T __ldg(const T* p) { return *p; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (((pt::u64)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

#define PT_SHUFFLE(name, twin) \
  template <class T> T name(unsigned mask, T value, int operand, int width = 32, PT_CALLER) { \
    return pt::twin<T>(mask, value, operand, width, file, line); \
  }
PT_SHUFFLE(__shfl_sync, shuffle)
PT_SHUFFLE(__shfl_xor_sync, shuffle_xor)
PT_SHUFFLE(__shfl_up_sync, shuffle_up)
PT_SHUFFLE(__shfl_down_sync, shuffle_down)
#undef PT_SHUFFLE
