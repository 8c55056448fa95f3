// One warp runs each kernel, on a GPU for the recording and on the emulator for the test.
#include <scalar.cuh>

#define PROBE(name) extern "C" __global__ void name(pt::ptr<const unsigned> in, pt::ptr<unsigned> out)

template <int Count, bool Transposed> PT_DEVICE void probe_ldmatrix(pt::ptr<const unsigned> in, pt::ptr<unsigned> out) {
  const int lane = pt::thread_index();
  const pt::ptr<unsigned> tile = pt::shared<unsigned>(0, 128);
  pt::regs<unsigned, Count> words;
  for (int i = 0; i < 4; ++i) tile[i * 32 + lane] = in[i * 32 + lane];
  pt::sync();
  pt::ldmatrix<Count, Transposed>(words + 0, tile + (lane * 5 + 3) % 32 * 4);
  for (int i = 0; i < Count; ++i) out[lane * Count + i] = words[i];
}

PROBE(ldmatrix_x1) { probe_ldmatrix<1, false>(in, out); }
PROBE(ldmatrix_x2) { probe_ldmatrix<2, false>(in, out); }
PROBE(ldmatrix_x4) { probe_ldmatrix<4, false>(in, out); }
PROBE(ldmatrix_x1_trans) { probe_ldmatrix<1, true>(in, out); }
PROBE(ldmatrix_x2_trans) { probe_ldmatrix<2, true>(in, out); }
PROBE(ldmatrix_x4_trans) { probe_ldmatrix<4, true>(in, out); }

// `in` holds the words of A, then B, then C, lane by lane.
template <class A, class B, class C> PT_DEVICE void probe_mma(pt::ptr<const unsigned> in, pt::ptr<unsigned> out) {
  const int lane = pt::thread_index();
  pt::regs<unsigned, 4> a;
  pt::regs<unsigned, 2> b;
  pt::regs<C, 4> c;
  pt::load<4>(a + 0, in + lane * 4);
  pt::load<2>(b + 0, in + (128 + lane * 2));
  for (int i = 0; i < 4; ++i) c[i] = pt::bit_cast<C, unsigned>(in[192 + lane * 4 + i]);
  pt::mma<A, B>(c + 0, a + 0, b + 0);
  for (int i = 0; i < 4; ++i) out[lane * 4 + i] = pt::bit_cast<unsigned, C>(c[i]);
}

PROBE(mma_f16_f16) { probe_mma<pt::half, pt::half, float>(in, out); }
PROBE(mma_bf16_bf16) { probe_mma<pt::bfloat16, pt::bfloat16, float>(in, out); }
PROBE(mma_tf32_tf32) { probe_mma<float, float, float>(in, out); }
PROBE(mma_s8_s8) { probe_mma<pt::i8, pt::i8, int>(in, out); }
PROBE(mma_s8_u8) { probe_mma<pt::i8, pt::u8, int>(in, out); }
PROBE(mma_u8_s8) { probe_mma<pt::u8, pt::i8, int>(in, out); }
PROBE(mma_u8_u8) { probe_mma<pt::u8, pt::u8, int>(in, out); }
PROBE(mma_e4m3_e4m3) { probe_mma<pt::e4m3, pt::e4m3, float>(in, out); }
PROBE(mma_e4m3_e5m2) { probe_mma<pt::e4m3, pt::e5m2, float>(in, out); }
PROBE(mma_e5m2_e4m3) { probe_mma<pt::e5m2, pt::e4m3, float>(in, out); }
PROBE(mma_e5m2_e5m2) { probe_mma<pt::e5m2, pt::e5m2, float>(in, out); }

// Each lane copies N words over ones, reading only some of them.
template <int N> PT_DEVICE void probe_copy_async(pt::ptr<const unsigned> in, pt::ptr<unsigned> out) {
  const int lane = pt::thread_index();
  const pt::ptr<unsigned> tile = pt::shared<unsigned>(0, 32 * N);
  for (int i = 0; i < N; ++i) tile[lane * N + i] = 0xffffffffu;
  pt::cp_async<N>(tile + lane * N, in + lane * N, lane % (N + 1));
  pt::cp_async_commit();
  pt::cp_async_wait<0>();
  for (int i = 0; i < N; ++i) out[lane * N + i] = tile[lane * N + i];
}

PROBE(copy_async_4) { probe_copy_async<1>(in, out); }
PROBE(copy_async_8) { probe_copy_async<2>(in, out); }
PROBE(copy_async_16) { probe_copy_async<4>(in, out); }

extern "C" __global__ void copy_async_bytes(pt::ptr<const pt::u8> in, pt::ptr<pt::u8> out) {
  const int lane = pt::thread_index();
  const pt::ptr<pt::u8> tile = pt::shared<pt::u8>(0, 512);
  for (int i = 0; i < 16; ++i) tile[lane * 16 + i] = 0xff;
  pt::cp_async<16>(tile + lane * 16, in + lane * 16, lane % 17);
  pt::cp_async_commit();
  pt::cp_async_wait<0>();
  for (int i = 0; i < 16; ++i) out[lane * 16 + i] = tile[lane * 16 + i];
}

PROBE(narrow_floats) {
  const int lane = pt::thread_index();
  const float x = pt::bit_cast<float, unsigned>(in[lane]);
  out[lane * 3] = pt::float_to_half(x) | (unsigned)pt::float_to_bfloat16(x) << 16;
  out[lane * 3 + 1] = pt::bit_cast<unsigned, float>(pt::half_to_float(pt::float_to_half(x)));
  out[lane * 3 + 2] = pt::float_to_int(x);
}

// Each byte is the lane that a value came from, at widths 32, 16, 8 and 2. Every lane has its own operand.
#define PROBE_SHUFFLE(name) \
  PROBE(name) { \
    const unsigned lane = pt::thread_index(); \
    for (int round = 0; round < 4; ++round) { \
      unsigned sources = 0; \
      for (int i = 0; i < 4; ++i) \
        sources |= pt::name<unsigned>(0xffffffffu, lane, (int)in[round * 32 + lane], i < 3 ? 32 >> i : 2) << 8 * i; \
      out[round * 32 + lane] = sources; \
    } \
  }
PROBE_SHUFFLE(shuffle)
PROBE_SHUFFLE(shuffle_xor)
PROBE_SHUFFLE(shuffle_up)
PROBE_SHUFFLE(shuffle_down)

PROBE(ballot) {
  const int lane = pt::thread_index();
  out[lane] = pt::ballot(0xffffffffu, in[lane] >> 9 & 1);
  if (lane < 12) out[32 + lane] = pt::ballot(0xfffu, in[lane] >> 5 & 1);
}
