// What translated inline PTX asks of the machine. ptx_machine.h has the other side.
#pragma once
#include <types.cuh>

#pragma GCC visibility push(default)
namespace pt::ptx {

struct Float {
  int exponent, mantissa;
  bool has_infinity;
};
constexpr Float f64{11, 52, true}, f32{8, 23, true}, tf32{8, 10, true}, f16{5, 10, true}, bf16{8, 7, true};
constexpr Float e5m2{5, 2, true}, e4m3{4, 3, false};

enum Rounding { rn, rz, rm, rp, rna };
enum Flags { ftz = 1, sat = 2, relu = 4, satfinite = 8 };

double decode(Float format, u64 bits, int flags = 0);
u64 encode(Float format, double value, Rounding rounding = rn, int flags = 0);

// The result of "+", "*", "/", "s" (a square root) or "f" (an FMA), such that `encode` then rounds it as if once.
double compute(char operation, Float format, Rounding rounding, double a, double b = 0, double c = 0);
double whole(double value, Rounding rounding);

// Where the block's shared memory starts: instructions name it by 32-bit offsets from there.
char* shared_window();
bool is_shared(const void* address);
// An atomic access to memory of any kind stands between these two.
void begin_atomic(void* address, int bytes, bool reads, bool writes, Order order);
void end_atomic(void* address, bool changed);

}  // namespace pt::ptx
#pragma GCC visibility pop

namespace pt::ptx {

// The same, on float and double.
template <class T> constexpr Float format = same<T, float> ? f32 : f64;
template <class T> T rounded(double x, Rounding mode) { return decode(format<T>, encode(format<T>, x, mode)); }
template <class T> T computed(char operation, Rounding mode, T a, T b = 0, T c = 0) {
  return rounded<T>(compute(operation, format<T>, mode, a, b, c), mode);
}

}  // namespace pt::ptx
