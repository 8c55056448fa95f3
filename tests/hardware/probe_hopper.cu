// What sm_90 adds, on a GPU for the recording and on the emulator for the test. record_hopper.py appends the kernels.
#include <scalar.cuh>
#include <hopper.cuh>

using In = pt::ptr<const unsigned>;
using Out = pt::ptr<unsigned>;
constexpr int tile_words = 1024;

// A tile of ones, and an mbarrier that waits for one arrival.
PT_DEVICE void prepare(pt::ptr<unsigned> tile, pt::ptr<pt::u64> barrier) {
  for (int i = pt::thread_index(); i < tile_words; i += 32) tile[i] = 0xffffffffu;
  if (pt::thread_index() == 0) {
    pt::mbarrier_init(barrier, 1);
    pt::fence_mbarrier_init();
  }
  pt::fence_proxy_async();
}

// `out` is the tile as it lies in shared memory, after a box of `bytes` has been loaded `skip` bytes into it.
template <class... Int> PT_DEVICE void probe_load(const pt::TensorMap& map, Out out, int bytes, int skip, Int... at) {
  const pt::ptr<unsigned> tile = pt::shared<unsigned>(0, tile_words);
  const pt::ptr<pt::u64> barrier = pt::shared<pt::u64>(4 * tile_words, 1);
  prepare(tile, barrier);
  pt::sync();
  if (pt::thread_index() == 0) {
    pt::mbarrier_expect_tx(barrier, bytes);
    pt::tma_load(tile + skip / 4, map, barrier, at...);
    pt::mbarrier_arrive(barrier);
  }
  pt::mbarrier_wait(barrier, 0);
  for (int i = pt::thread_index(); i < (skip + bytes) / 4; i += 32) out[i] = tile[i];
}

// Each of two blocks loads a box of 512 bytes for both. Block 1 loads a third for block 0 alone.
PT_DEVICE void probe_multicast(const pt::TensorMap& map, Out out) {
  const int rank = pt::block_x();
  const pt::ptr<unsigned> tile = pt::shared<unsigned>(0, tile_words);
  const pt::ptr<pt::u64> barrier = pt::shared<pt::u64>(4 * tile_words, 1);
  prepare(tile, barrier);
  pt::sync_cluster();
  if (pt::thread_index() == 0) {
    pt::mbarrier_expect_tx(barrier, rank ? 1024 : 1536);
    pt::tma_load_multicast(tile + rank * 128, map, barrier, 3, 0, rank * 8);
    if (rank) pt::tma_load_multicast(tile + 256, map, barrier, 1, 16, 3);
    pt::mbarrier_arrive(barrier);
  }
  pt::mbarrier_wait(barrier, 0);
  for (int i = pt::thread_index(); i < 384; i += 32) out[rank * 384 + i] = tile[i];
  pt::sync_cluster();
}

// The map describes part of `out`.
template <class... Int> PT_DEVICE void probe_store(const pt::TensorMap& map, In in, Int... at) {
  const pt::ptr<unsigned> tile = pt::shared<unsigned>(0, tile_words);
  for (int i = pt::thread_index(); i < tile_words; i += 32) tile[i] = in[i];
  pt::fence_proxy_async();
  pt::sync();
  if (pt::thread_index() == 0) {
    pt::tma_store(map, tile, at...);
    pt::tma_store_commit();
    pt::tma_store_wait<true>();
  }
}

// Each lane copies N words over ones, or zeros in their place.
template <int N> PT_DEVICE void probe_copy_async_if(In in, Out out) {
  const int lane = pt::thread_index();
  const pt::ptr<unsigned> tile = pt::shared<unsigned>(0, 32 * N);
  for (int i = 0; i < N; ++i) tile[lane * N + i] = 0xffffffffu;
  pt::cp_async<N>(tile + lane * N, in + lane * N, lane % 3 != 1);
  pt::cp_async_commit();
  pt::cp_async_wait<0>();
  for (int i = 0; i < N; ++i) out[lane * N + i] = tile[lane * N + i];
}

PT_DEVICE void probe_stmatrix(In in, Out out) {
  const int lane = pt::thread_index();
  const pt::ptr<unsigned> tile = pt::shared<unsigned>(0, 128);
  pt::regs<unsigned, 4> words;
  pt::load<4>(words + 0, in + lane * 4);
  pt::stmatrix(tile + (lane * 5 + 3) % 32 * 4, words + 0);
  pt::sync_warp();
  for (int i = 0; i < 4; ++i) out[i * 32 + lane] = tile[i * 32 + lane];
}

// The descriptor of 32 bytes of K, the first or the second, in a tile that has `Rows` of M or N and lies in panels.
template <int Rows, int Span, bool Turned> PT_DEVICE pt::u64 describe(pt::ptr<unsigned> tile, int step) {
  if constexpr (Turned && Span) return pt::matrix_descriptor<32 * Span, 8 * Span, Span>(tile, step * 16 * Span);
  else if constexpr (Turned) return pt::matrix_descriptor<128, 16 * 32, 0>(tile, step * 256);
  else if constexpr (Span) return pt::matrix_descriptor<16, 8 * Span, Span>(tile, step * (Span == 32 ? Rows * 32 : 32));
  else return pt::matrix_descriptor<16 * Rows, 128, 0>(tile, step * 32 * Rows);
}

// A wgmma as a type, which a template can take.
#define STEP(name) struct name##_type { template <class... Ts> static PT_DEVICE void run(Ts... all) { name(all...); } };

// Two chained wgmmas. `in` holds 8 KiB of A, then 16 KiB of B. Each thread writes a hash of its part of D.
template <int N, class D, int Span, bool InRegisters, bool TurnedA, bool TurnedB, class Step>
PT_DEVICE void probe_wgmma(In in, Out out) {
  const int thread = pt::thread_index();
  const pt::ptr<unsigned> a = pt::shared<unsigned>(0, 2048), b = pt::shared<unsigned>(8192, 4096);
  pt::regs<unsigned, 8> words;
  pt::regs<D, N / 2> d;
  for (int i = thread * 4; i < 6144; i += 512) {
    pt::load<4>(words + 0, in + i);
    pt::store<4>(i < 2048 ? a + i : b + (i - 2048), words + 0);
  }
  pt::load<4>(words + 0, in + thread * 8);
  pt::load<4>(words + 4, in + (thread * 8 + 4));
#pragma unroll
  for (int i = 0; i < N / 2; ++i) d[i] = (D)77;  // which the first wgmma must ignore
  pt::fence_proxy_async();
  pt::sync();
  pt::keep<8>(words + 0);
  pt::keep<N / 2>(d + 0);
  pt::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    const pt::u64 right = describe<N, Span, TurnedB>(b, step);
    if constexpr (InRegisters) Step::run(d + 0, words + 4 * step, right, step > 0);
    else Step::run(d + 0, describe<64, Span, TurnedA>(a, step), right, step > 0);
  }
  pt::wgmma_commit();
  pt::wgmma_wait<0>();
  pt::keep<N / 2>(d + 0);
  unsigned hash = 0;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) hash = (hash << 7 | hash >> 25) * 2654435761u + pt::bit_cast<unsigned, D>(d[i]);
  out[thread] = hash;
}
