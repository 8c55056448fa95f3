// The machine's part of ptx.h: floats of any format under any rounding, and the memory that raw addresses reach.
#pragma once
#include <cfenv>
#include <cmath>

#include "floats.h"
#include "indirect.h"
#include "ptx_interface.h"

namespace pt::ptx {

double decode(Float format, u64 bits, int flags) {
  const auto [e, m, has_infinity] = format;
  const u64 fraction = bits & ((1ull << m) - 1), exponent = bits >> m & ((1 << e) - 1);
  const int bias = (1 << (e - 1)) - 1;
  const u64 steps = exponent ? fraction + (1ull << m) : flags & ftz ? 0 : fraction;
  double size = std::ldexp(steps, (exponent ? (int)exponent : 1) - bias - m);
  if (exponent == (1u << e) - 1 && (has_infinity || fraction == (1u << m) - 1)) size = fraction ? NAN : INFINITY;
  return bits >> (e + m) & 1 ? -size : size;
}

double whole(double value, Rounding rounding) {
  if (rounding == rn || rounding == rna) return rounding == rn ? std::nearbyint(value) : std::round(value);
  return rounding == rz ? std::trunc(value) : rounding == rm ? std::floor(value) : std::ceil(value);
}

// Count the steps of the value's own binade, and add those of the binades below it.
u64 encode(Float format, double value, Rounding rounding, int flags) {
  const auto [e, m, has_infinity] = format;
  const u64 sign_bit = 1ull << (e + m), largest = sign_bit - (has_infinity ? 1ull << m : 1) - 1;
  if (flags & sat) value = value > 1 ? 1 : value > 0 ? value : 0;
  if (value != value) return sign_bit - 1;
  if (flags & relu && value <= 0) value = 0;
  const bool is_negative = std::signbit(value), is_finite = std::isfinite(value);
  const int least = 2 - (1 << (e - 1)), exponent = value && is_finite ? std::max(std::ilogb(value), least) : least;
  u64 code = largest + 1;
  if (is_finite && exponent < 1 << e)
    code = ((u64)(exponent - least) << m) + (u64)std::fabs(whole(std::ldexp(value, m - exponent), rounding));
  const bool is_inward = is_finite && (rounding == rz || rounding == (is_negative ? rp : rm));
  if (code > largest) code = flags & satfinite || is_inward ? largest : largest + 1;
  return (flags & ftz && code >> m == 0 ? 0 : code) | (is_negative ? sign_bit : 0);
}

// Rounding twice in one direction is harmless. For the nearest, an inexact result is first made odd.
double compute(char operation, Float format, Rounding rounding, double a, double b, double c) {
  const bool to_odd = (rounding == rn || rounding == rna) && format.mantissa < 52;
  const volatile double x = a, y = b, z = c;
  const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD, FE_TONEAREST};
  std::fesetround(modes[to_odd ? rz : rounding]);
  std::feclearexcept(FE_INEXACT);
  const volatile double result = operation == '+'   ? x + y
                                 : operation == '*' ? x * y
                                 : operation == '/' ? x / y
                                 : operation == 's' ? std::sqrt(x)
                                                    : std::fma(x, y, z);
  const bool is_inexact = std::fetestexcept(FE_INEXACT);
  std::fesetround(FE_TONEAREST);
  return host::bits_as<double>(host::bits_as<u64, double>(result) | (to_odd && is_inexact));
}

char* shared_window() { return host::shared_pool + host::self->block->rank * host::max_shared_bytes; }

bool is_shared(const void* address) { return (size_t)address - (size_t)host::shared_pool < sizeof host::shared_pool; }

// Which tile a raw address is in is not known, so shared memory goes unchecked. A thread that polls it still gives way.
void begin_atomic(void* address, int bytes, bool reads, bool writes, Order order) {
  char* const at = (char*)address;
  if (!is_shared(at)) host::begin_atomic(host::indirect_area(at, at, 1), at, bytes, reads, writes, order);
}

void end_atomic(void* address, bool changed) {
  static host::Tile somewhere = [] {
    host::Tile tile = {};
    (host::Area&)tile = {host::shared_pool, sizeof host::shared_pool, host::Scope::shared};
    tile.name = "shared memory";
    return tile;
  }();
  char* const at = (char*)address;
  host::end_atomic(is_shared(at) ? &somewhere : host::indirect_area(at, at, 1), at, changed);
}

}  // namespace pt::ptx
