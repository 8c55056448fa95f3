// mma.sync and mma.sp, as the PTX ISA defines them. Lane 4g + t holds rows g and g + 8 of A and C, and column g of B.
#pragma once
#include "warps.h"

namespace pt::host {

// ------------------------------------------------------------------ operands

inline int bits_of(Format format) {
  switch (format) {
    case Format::s4: case Format::u4: return 4;
    case Format::s8: case Format::u8: case Format::e4m3: case Format::e5m2: return 8;
    case Format::f16: case Format::bf16: return 16;
    case Format::f64: return 64;
    default: return 32;
  }
}

inline int per_word(Format format) { return std::max(32 / bits_of(format), 1); }

// Element j of some registers, low bits first.
inline double element(Format format, const void* registers, int j) {
  const auto get = [&](auto value, int index) {
    memcpy(&value, (const char*)registers + index * sizeof value, sizeof value);
    return value;
  };
  switch (format) {
    case Format::f16: return half_to_float(get(u16(), j));
    case Format::bf16: return bits_as<float>((unsigned)get(u16(), j) << 16);
    case Format::tf32: return bits_as<float>(get(0u, j) & 0xffffe000);
    case Format::s8: return get(i8(), j);
    case Format::u8: return get(u8(), j);
    case Format::e4m3: return e4m3_to_float(get(u8(), j));
    case Format::e5m2: return half_to_float(get(u8(), j) << 8);
    case Format::s4: return ((get(u8(), j / 2) >> j % 2 * 4 & 15) ^ 8) - 8;
    case Format::u4: return get(u8(), j / 2) >> j % 2 * 4 & 15;
    case Format::f64: return get(0.0, j);
    case Format::f32: return get(0.0f, j);
    default: return get(0, j);
  }
}

inline void set_sum(Format format, char* registers, int j, double sum, bool saturates = false) {
  const auto put = [&](auto value) { memcpy(registers + j * sizeof value, &value, sizeof value); };
  switch (format) {
    case Format::f16: return put(float_to_half(sum));
    case Format::f32: return put((float)sum);
    case Format::f64: return put(sum);
    default: return put((int)(i64)(saturates ? std::min(std::max(sum, -0x1p31), 0x1p31 - 1) : sum));
  }
}

// The column of the dense matrix for a sparse A's element number `stored` of `row`, when a row stores `depth`.
// `word(lane)` is a lane's metadata. A lane has 8 groups of one row of bytes, or else 4 groups of each of its two rows.
template <class Word> int kept_column(Format format, int depth, int selector, int row, int stored, Word word) {
  const int bits = bits_of(format), kept = bits < 32 ? 2 : 1, group = stored / kept;
  const int first = row % 8 * 4 + selector * (depth / kept / 4);
  const unsigned nibble = 15 & (bits == 8 ? word(first + group / 8 * 2 + row / 8) >> group % 8 * 4
                                          : word(first + group / 4) >> (row / 8 * 4 + group % 4) * 4);
  if (kept == 2 ? nibble % 4 >= nibble / 4 : nibble != 0b0100 && nibble != 0b1110)
    fault(0, "bad metadata: %s gives a sparse matrix a group with the places %d and %d, which the hardware forbids",
          me(), nibble % 4, nibble / 4);
  return kept == 2 ? group * 4 + (nibble >> stored % 2 * 2 & 3) : group * 2 + (nibble >> 1 & 1);
}

// ------------------------------------------------------------------ the instructions

struct Factors {
  const Mma& form;
  char* c;
  const char *a, *b;
  unsigned metadata;
};

// The ISA leaves the rounding of the sum open.
void compute_mma(Thread* warp) {
  const auto of = [&](int lane) -> Factors& { return *(Factors*)warp[lane].offer.details; };
  const Mma& form = of(0).form;
  const bool sparse = form.selector >= 0;
  const int e = per_word(form.a), halves = form.m / 8, depth = sparse ? form.k / 2 : form.k;
  double a[16][64], b[64][8];
  for (int lane = 0; lane < warp_size; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int r = 0; r < halves * depth / (4 * e); ++r)
      for (int j = 0; j < e; ++j)
        a[g + 8 * (r % halves)][e * (t + 4 * (r / halves)) + j] = element(form.a, of(lane).a, r * e + j);
    for (int r = 0; r < form.k / (4 * e); ++r)
      for (int j = 0; j < e; ++j) b[e * (t + 4 * r) + j][g] = element(form.b, of(lane).b, r * e + j);
  }
  for (int m = 0; m < form.m; ++m) {
    double row[8] = {};
    for (int s = 0; s < depth; ++s) {
      const int k = sparse ? kept_column(form.a, depth, form.selector, m, s, [&](int l) { return of(l).metadata; }) : s;
      for (int n = 0; n < 8; ++n) row[n] += a[m][s] * b[k][n];
    }
    for (int n = 0; n < 8; ++n) {
      char* c = of(m % 8 * 4 + n / 2).c;
      const int j = m / 8 * 2 + n % 2;
      set_sum(form.c, c, j, element(form.c, c, j) + row[n], form.saturates);
    }
  }
}

void mma(const Mma& form, Area* c_area, char* c, Area* a_area, const char* a, Area* b_area, const char* b,
         unsigned metadata) {
  MachineCall call;
  const auto offer = [](Area* area, const char* at, Format format, int elements) {
    check_scope(area, Scope::registers, "an operand of mma");
    read_registers(area, at, elements / warp_size * bits_of(format) / 8);
  };
  offer(a_area, a, form.a, form.m * (form.selector < 0 ? form.k : form.k / 2));
  offer(b_area, b, form.b, form.k * 8);
  offer(c_area, c, form.c, form.m * 8);
  Factors factors = {form, c, a, b, metadata};
  self->offer.details = &factors;
  meet(WarpOp::mma, full_warp, self->site, 0, 0, warp_size);
}

// 16 rows over 32 bytes of K, into 32-bit sums.
void mma(Format a_format, Format b_format, Area* c_area, char* c, Area* a_area, const char* a, Area* b_area,
         const char* b) {
  const Format sums = a_format == Format::s8 || a_format == Format::u8 ? Format::s32 : Format::f32;
  mma({a_format, b_format, sums, 16, 8 * per_word(a_format), -1, false}, c_area, c, a_area, a, b_area, b, 0);
}

}  // namespace pt::host
