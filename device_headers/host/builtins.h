// The keywords and math functions that NVRTC knows without being told.
#pragma once

#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)  // the request says it too
#define __grid_constant__
#define __restrict__  // pt::ptr is a class here

#pragma GCC visibility push(default)
#define PT_UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
#define PT_BINARY(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
PT_UNARY(exp) PT_UNARY(exp2) PT_UNARY(expm1) PT_UNARY(log) PT_UNARY(log2) PT_UNARY(log10) PT_UNARY(log1p)
PT_UNARY(sqrt) PT_UNARY(floor) PT_UNARY(ceil) PT_UNARY(trunc) PT_UNARY(rint) PT_UNARY(fabs) PT_UNARY(erf)
PT_UNARY(sin) PT_UNARY(cos) PT_UNARY(tan) PT_UNARY(sinh) PT_UNARY(cosh) PT_UNARY(tanh)
PT_UNARY(asin) PT_UNARY(acos) PT_UNARY(atan) PT_UNARY(asinh) PT_UNARY(acosh) PT_UNARY(atanh)
PT_BINARY(pow) PT_BINARY(atan2) PT_BINARY(fmod) PT_BINARY(copysign) PT_BINARY(fmax) PT_BINARY(fmin)
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
#undef PT_UNARY
#undef PT_BINARY
#pragma GCC visibility pop

// Not every C library has these.
static inline double exp10(double x) { return pow(10.0, x); }
static inline float exp10f(float x) { return (float)exp10(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline float rsqrtf(float x) { return (float)rsqrt(x); }
