/* Floats of every type are held in double, and rounded to their own type after each operation. */

typedef struct pt_format {
    int exponent_bits, mantissa_bits;
    double largest;
} pt_format;

PT_DATA pt_format pt_float32 = {8, 23, 3.4028234663852886e38}, pt_bfloat16 = {8, 7, 3.3895313892515355e38};
PT_DATA pt_format pt_float16 = {5, 10, 65504}, pt_float8_e5m2 = {5, 2, 57344}, pt_float8_e4m3fn = {4, 3, 448};
PT_DATA pt_format pt_float64 = {11, 52, 1.7976931348623157e308};

PT_HELPER int pt_format_bits(pt_format format) { return 1 + format.exponent_bits + format.mantissa_bits; }

/* The exponent of the last place of subnormal numbers, and of a given number. */
PT_HELPER int pt_least_place(pt_format format) { return 2 - (1 << (format.exponent_bits - 1)) - format.mantissa_bits; }

PT_HELPER int pt_last_place(pt_format format, double x) {
    const int least = pt_least_place(format), own = x != 0 ? ilogb(x) - format.mantissa_bits : least;
    return own > least ? own : least;
}

/* To nearest even. Floats of 8 bits saturate. */
PT_HELPER double pt_round(pt_format format, double x) {
    if (isfinite(x)) {
        const int place = pt_last_place(format, x);
        x = ldexp(nearbyint(ldexp(x, -place)), place);
    }
    if (!(fabs(x) > format.largest)) return x;
    return copysign(pt_format_bits(format) == 8 ? format.largest : (double)INFINITY, x);
}

PT_HELPER uint64_t pt_to_bits(pt_format format, double x) {
    const int bits = pt_format_bits(format), low = format.mantissa_bits;
    const uint64_t sign = (uint64_t)(signbit(x) != 0) << (bits - 1), top = (((uint64_t)1 << format.exponent_bits) - 1)
                                                                           << low;
    if (isnan(x)) return sign | top | (format.exponent_bits == 4 ? 7 : (uint64_t)1 << (low - 1));
    if (isinf(x)) return sign | top;
    const int place = pt_last_place(format, x);
    return sign | (((uint64_t)(place - pt_least_place(format)) << low) + (uint64_t)ldexp(fabs(x), -place));
}

PT_HELPER double pt_from_bits(pt_format format, int64_t bits) {
    const int low = format.mantissa_bits, top = (1 << format.exponent_bits) - 1, exponent = (int)(bits >> low & top);
    const int64_t one = (int64_t)1 << low, mantissa = bits & (one - 1);
    double size =
        ldexp((double)(mantissa + (exponent ? one : 0)), pt_least_place(format) + (exponent ? exponent - 1 : 0));
    if (exponent == top && (format.exponent_bits != 4 || mantissa == 7))
        size = mantissa ? (double)NAN : (double)INFINITY;
    return copysign(size, bits >> (pt_format_bits(format) - 1) & 1 ? -1.0 : 1.0);
}

PT_HELPER double pt_from_integer(pt_format format, int type, int64_t a) {
    const int is_negative = type < 0 && a < 0;
    uint64_t size = is_negative ? 0 - (uint64_t)a : (uint64_t)a;
    if (size >> 53 && format.mantissa_bits < 52 && size & 0xFFF)
        size = (size & ~(uint64_t)0xFFF) | 0x800; /* one rounding */
    return pt_round(format, is_negative ? -(double)size : (double)size);
}

/* By truncation, saturating, with NaN as 0. */
PT_HELPER int64_t pt_to_integer(int type, double x) {
    const int bits = pt_width(type) - (type < 0);
    const uint64_t most = ~(uint64_t)0 >> (64 - bits);
    if (isnan(x) || (type > 0 && x < 0)) return 0;
    if (fabs(x) >= ldexp(1, bits)) return (int64_t)(x < 0 ? ~most : most);
    return type < 0 ? (int64_t)x : (int64_t)(uint64_t)x;
}

PT_HELPER double pt_float_mod(double a, double b) {
    const double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

PT_HELPER double pt_float_floordiv(pt_format format, double a, double b) {
    if (b == 0) return a / b;
    const double rest = fmod(a, b), nearly = pt_round(format, pt_round(format, a - rest) / b);
    const double quotient = rest != 0 && (rest < 0) != (b < 0) ? pt_round(format, nearly - 1) : nearly;
    return quotient == 0 ? copysign(0, a / b) : floor(quotient) + (quotient - floor(quotient) > 0.5);
}
