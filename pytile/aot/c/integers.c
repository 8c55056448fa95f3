/* Integers of every type are held in int64_t, and uint64 as its bits. Operations are total, as they are in kernels:
 * they wrap, division by zero gives 0, and long shifts run out. `overflow`, unless NULL, is set by one that wraps. */

#define PT_INT(bits) (-(bits))
#define PT_UINT(bits) (bits)

PT_HELPER int pt_width(int type) { return type < 0 ? -type : type; }

PT_HELPER int64_t pt_flag(int64_t value, int has_wrapped, int *overflow) {
    if (has_wrapped && overflow) *overflow = 1;
    return value;
}

PT_HELPER int64_t pt_wrap(int type, uint64_t bits, int *overflow) {
    const int spare = 64 - pt_width(type);
    const int64_t value = type < 0 ? (int64_t)(bits << spare) >> spare : (int64_t)(bits << spare >> spare);
    return pt_flag(value, value != (int64_t)bits, overflow);
}

PT_HELPER int64_t pt_cast(int type, int from, int64_t a, int *overflow) {
    const int changes_sign = a < 0 && (type == PT_UINT(64)) != (from == PT_UINT(64));
    return pt_flag(pt_wrap(type, (uint64_t)a, overflow), changes_sign, overflow);
}

PT_HELPER int pt_lt(int type, int64_t a, int64_t b) { return type < 0 ? a < b : (uint64_t)a < (uint64_t)b; }
PT_HELPER int pt_le(int type, int64_t a, int64_t b) { return !pt_lt(type, b, a); }
PT_HELPER int pt_eq(int64_t a, int64_t b) { return a == b; }
PT_HELPER int64_t pt_min(int type, int64_t a, int64_t b) { return pt_lt(type, b, a) ? b : a; }
PT_HELPER int64_t pt_max(int type, int64_t a, int64_t b) { return pt_lt(type, a, b) ? b : a; }

PT_HELPER int64_t pt_add(int type, int64_t a, int64_t b, int *overflow) {
    const int64_t sum = pt_wrap(type, (uint64_t)a + (uint64_t)b, overflow);
    return pt_flag(sum, type < 0 ? ((a ^ sum) & (b ^ sum)) < 0 : pt_lt(type, sum, a), overflow);
}

PT_HELPER int64_t pt_sub(int type, int64_t a, int64_t b, int *overflow) {
    const int64_t rest = pt_wrap(type, (uint64_t)a - (uint64_t)b, overflow);
    return pt_flag(rest, type < 0 ? ((a ^ b) & (a ^ rest)) < 0 : pt_lt(type, a, b), overflow);
}

PT_HELPER int64_t pt_mulhi(int type, int64_t a, int64_t b) {
    const uint64_t x = (uint64_t)a, y = (uint64_t)b, half = 0xFFFFFFFF;
    const uint64_t middle = (x >> 32) * (y & half) + ((x & half) * (y & half) >> 32);
    const uint64_t high = (x >> 32) * (y >> 32) + (middle >> 32) + (((x & half) * (y >> 32) + (middle & half)) >> 32);
    if (pt_width(type) < 64) return pt_wrap(type, x * y >> pt_width(type), NULL);
    return (int64_t)(type < 0 ? high - (a < 0 ? y : 0) - (b < 0 ? x : 0) : high);
}

PT_HELPER int64_t pt_mul(int type, int64_t a, int64_t b, int *overflow) {
    const int64_t product = pt_wrap(type, (uint64_t)a * (uint64_t)b, overflow);
    return pt_flag(product, pt_mulhi(type, a, b) != (type < 0 && product < 0 ? -1 : 0), overflow);
}

PT_HELPER int64_t pt_neg(int type, int64_t a, int *overflow) { return pt_sub(type, 0, a, overflow); }
PT_HELPER int64_t pt_abs(int type, int64_t a, int *overflow) {
    return type < 0 && a < 0 ? pt_neg(type, a, overflow) : a;
}

PT_HELPER int64_t pt_invert(int type, int64_t a, int *overflow) {
    return pt_flag(pt_wrap(type, ~(uint64_t)a, NULL), type > 0, overflow);
}

PT_HELPER int64_t pt_truncdiv(int type, int64_t a, int64_t b, int *overflow) {
    if (b == 0) return 0;
    return type > 0 ? (int64_t)((uint64_t)a / (uint64_t)b) : b == -1 ? pt_neg(type, a, overflow) : a / b;
}

PT_HELPER int64_t pt_truncmod(int type, int64_t a, int64_t b) {
    if (b == 0) return 0;
    return type > 0 ? (int64_t)((uint64_t)a % (uint64_t)b) : b == -1 ? 0 : a % b;
}

PT_HELPER int pt_rounds_up(int type, int64_t a, int64_t b) {
    return type < 0 && (a ^ b) < 0 && pt_truncmod(type, a, b);
}

PT_HELPER int64_t pt_floordiv(int type, int64_t a, int64_t b, int *overflow) {
    return pt_truncdiv(type, a, b, overflow) - pt_rounds_up(type, a, b);
}

PT_HELPER int64_t pt_mod(int type, int64_t a, int64_t b) {
    return pt_truncmod(type, a, b) + (pt_rounds_up(type, a, b) ? b : 0);
}

PT_HELPER int64_t pt_shr(int type, int64_t a, int64_t count) {
    if ((uint64_t)count >= (uint64_t)pt_width(type)) return type < 0 && a < 0 ? -1 : 0;
    return type < 0 ? a >> count : (int64_t)((uint64_t)a >> count);
}

PT_HELPER int64_t pt_shl(int type, int64_t a, int64_t count, int *overflow) {
    const int64_t moved = (uint64_t)count < (uint64_t)pt_width(type) ? pt_wrap(type, (uint64_t)a << count, NULL) : 0;
    return pt_flag(moved, pt_shr(type, moved, count) != a, overflow);
}

PT_HELPER int64_t pt_pow(int type, int64_t base, int64_t exponent, int *overflow) {
    int64_t result = 1;
    if (type < 0 && exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    for (uint64_t rest = (uint64_t)exponent; rest; rest >>= 1) {
        if (rest & 1) result = pt_mul(type, result, base, overflow);
        if (rest > 1) base = pt_mul(type, base, base, overflow);
    }
    return result;
}

PT_HELPER int64_t pt_popcount(int type, int64_t a) {
    int64_t count = 0;
    for (int bit = 0; bit < pt_width(type); bit++) count += a >> bit & 1;
    return count;
}

PT_HELPER int64_t pt_clz(int type, int64_t a) {
    int count = 0;
    while (count < pt_width(type) && !(a >> (pt_width(type) - 1 - count) & 1)) count++;
    return count;
}

/* The checks of arguments, and the counters of loops, stop at the ends of int64_t. */

PT_HELPER int64_t pt_plus(int64_t a, int64_t b) {
    int overflow = 0;
    const int64_t sum = pt_add(PT_INT(64), a, b, &overflow);
    return !overflow ? sum : a < 0 ? INT64_MIN : INT64_MAX;
}

PT_HELPER int64_t pt_times(int64_t a, int64_t b) {
    int overflow = 0;
    const int64_t product = pt_mul(PT_INT(64), a, b, &overflow);
    return !overflow ? product : (a ^ b) < 0 ? INT64_MIN : INT64_MAX;
}

PT_HELPER int pt_goes_on(int64_t at, int64_t stop, int64_t step) {
    return step > 0 ? at < stop : step < 0 && at > stop;
}
