/* Whether a call's scalars keep a variant's arithmetic within the ranges that its code assumes.
 * Of a range that is `vast`, all that is known is that it may pass 64 bits. */

typedef struct pt_range {
    int64_t low, high;
    int is_vast;
} pt_range;

typedef enum pt_rule {
    PT_ARGUMENT,
    PT_RANGE,
    PT_HULL,
    PT_COUNTED,
    PT_LT,
    PT_LE,
    PT_EQ,
    PT_NE,
    PT_ADD,
    PT_SUB,
    PT_MUL,
    PT_NEG,
    PT_INVERT,
    PT_MOD,
    PT_TRUNCMOD,
    PT_SHL,
    PT_BITAND,
    PT_BITOR,
    PT_BITXOR,
    PT_FLOORDIV,
    PT_TRUNCDIV,
    PT_SHR,
    PT_ABS,
    PT_MIN,
    PT_MAX,
    PT_POW
} pt_rule;

/* `a`, `b` and `c` number earlier steps. Unless `type` is 0, the result wraps to it. */
typedef struct pt_step {
    pt_rule rule;
    int a, b, c, type;
    pt_range constant;
} pt_step;

PT_HELPER int64_t pt_lesser(int64_t a, int64_t b) { return a < b ? a : b; }
PT_HELPER int64_t pt_greater(int64_t a, int64_t b) { return a > b ? a : b; }

PT_HELPER pt_range pt_between(int64_t low, int64_t high) {
    const pt_range range = {low, high, 0};
    return range;
}

PT_HELPER pt_range pt_hull(pt_range a, pt_range b) {
    return pt_between(pt_lesser(a.low, b.low), pt_greater(a.high, b.high));
}
PT_HELPER pt_range pt_span(int64_t a, int64_t b) { return pt_between(pt_lesser(a, b), pt_greater(a, b)); }
PT_HELPER int pt_is_within(pt_range a, int64_t low, int64_t high) {
    return !a.is_vast && low <= a.low && a.high <= high;
}

PT_HELPER int64_t pt_magnitude(pt_range a, int *vast) { return pt_greater(pt_neg(PT_INT(64), a.low, vast), a.high); }

PT_HELPER pt_range pt_product(pt_range a, pt_range b, int *vast) {
    const int type = PT_INT(64);
    return pt_hull(pt_span(pt_mul(type, a.low, b.low, vast), pt_mul(type, a.low, b.high, vast)),
                   pt_span(pt_mul(type, a.high, b.low, vast), pt_mul(type, a.high, b.high, vast)));
}

PT_HELPER pt_range pt_quotient(pt_range a, pt_range b, int *vast) {
    const int type = PT_INT(64);
    if (b.low == 0) return pt_hull(a, pt_between(0, 0));
    if (b.low < 0) return pt_between(pt_neg(type, pt_magnitude(a, vast), vast), pt_magnitude(a, vast));
    return pt_between(pt_lesser(pt_floordiv(type, a.low, b.low, NULL), pt_floordiv(type, a.low, b.high, NULL)),
                      pt_greater(pt_floordiv(type, a.high, b.low, NULL), pt_floordiv(type, a.high, b.high, NULL)));
}

PT_HELPER pt_range pt_mixed_bits(pt_range a, pt_range b) {
    const pt_range both = pt_hull(a, b);
    int64_t ones = pt_greater(both.high, ~both.low);
    for (int count = 1; count < 64; count *= 2) ones |= ones >> count;
    return pt_between(both.low >= 0 ? 0 : ~ones, ones);
}

PT_HELPER pt_range pt_compared(pt_rule rule, pt_range a, pt_range b) {
    const int holds_for = rule == PT_LT ? 1 : rule == PT_LE ? 3 : rule == PT_EQ ? 2 : 5; /* less, equal, greater */
    const int may_be = (a.low < b.high) | (a.low <= b.high && b.low <= a.high) << 1 | (a.high > b.low) << 2;
    return a.is_vast || b.is_vast ? pt_between(0, 1) : pt_between(!(may_be & ~holds_for), (may_be & holds_for) != 0);
}

/* `vast` comes in set if an operand is. */
PT_HELPER pt_range pt_operated(pt_rule rule, pt_range a, pt_range b, pt_range c, int *vast) {
    const int type = PT_INT(64);
    const pt_range zero = {0, 0, 0}, count = {pt_greater(b.low, 0), pt_greater(b.high, 0), 0};
    pt_range range;
    int64_t most;
    switch (rule) {
    case PT_COUNTED: /* from a to b, in steps of c */
        range.low = c.low >= 0   ? a.low
                    : c.high < 0 ? pt_add(type, b.low, 1, vast)
                                 : pt_lesser(a.low, pt_plus(b.low, 1));
        most = c.high <= 0 ? a.high : c.low > 0 ? pt_plus(b.high, -1) : pt_greater(a.high, pt_plus(b.high, -1));
        return pt_between(range.low, pt_greater(range.low, most));
    case PT_LT:
    case PT_LE:
    case PT_EQ:
    case PT_NE: *vast = 0; return pt_compared(rule, a, b);
    case PT_ADD: return pt_between(pt_add(type, a.low, b.low, vast), pt_add(type, a.high, b.high, vast));
    case PT_SUB: return pt_between(pt_sub(type, a.low, b.high, vast), pt_sub(type, a.high, b.low, vast));
    case PT_MUL: return pt_product(a, b, vast);
    case PT_NEG: return pt_between(pt_neg(type, a.high, vast), pt_neg(type, a.low, vast));
    case PT_INVERT: return pt_between(~a.high, ~a.low);
    case PT_ABS: return pt_between(0, pt_magnitude(a, vast));
    case PT_MIN: return pt_between(pt_lesser(a.low, b.low), pt_lesser(a.high, b.high));
    case PT_MAX: return pt_between(pt_greater(a.low, b.low), pt_greater(a.high, b.high));
    case PT_FLOORDIV: return pt_quotient(a, b, vast);
    case PT_TRUNCDIV: return a.low < 0 ? pt_hull(pt_quotient(a, b, vast), zero) : pt_quotient(a, b, vast);
    case PT_MOD:
        *vast = b.is_vast;
        if (b.low == b.high && b.low > 0 &&
            pt_floordiv(type, a.low, b.low, NULL) == pt_floordiv(type, a.high, b.low, NULL))
            return pt_between(pt_mod(type, a.low, b.low), pt_mod(type, a.high, b.low));
        most = pt_greater(b.high, 1) - 1;
        return pt_between(pt_lesser(b.low, -1) + 1, a.low >= 0 ? pt_lesser(most, a.high) : most);
    case PT_TRUNCMOD:
        *vast = b.is_vast;
        most = pt_greater(pt_greater(~b.low, pt_plus(b.high, -1)), 0);
        return pt_between(pt_greater(pt_lesser(a.low, 0), -most), pt_lesser(pt_greater(a.high, 0), most));
    case PT_SHL:
        range = pt_hull(pt_span(pt_shl(type, a.low, count.low, vast), pt_shl(type, a.low, count.high, vast)),
                        pt_span(pt_shl(type, a.high, count.low, vast), pt_shl(type, a.high, count.high, vast)));
        return b.low >= 0 ? range : pt_hull(range, zero);
    case PT_SHR:
        range = pt_between(pt_lesser(pt_shr(type, a.low, count.low), pt_shr(type, a.low, count.high)),
                           pt_greater(pt_shr(type, a.high, count.low), pt_shr(type, a.high, count.high)));
        return b.low >= 0 ? range : pt_hull(range, pt_between(-(a.low < 0), 0));
    case PT_POW:
        most = pt_pow(type, pt_greater(pt_magnitude(a, vast), 1), count.high, vast);
        return pt_between(a.low >= 0 ? 0 : pt_neg(type, most, vast), most);
    case PT_BITAND:
        if (a.low < 0 && b.low < 0) return pt_mixed_bits(a, b);
        *vast = 0;
        return pt_between(0, pt_lesser(a.low < 0 ? INT64_MAX : a.high, b.low < 0 ? INT64_MAX : b.high));
    case PT_BITOR:
    case PT_BITXOR: return pt_mixed_bits(a, b);
    default: return pt_hull(a, b);
    }
}

PT_HELPER void pt_find_ranges(const pt_step *steps, int count, const int64_t *arguments, pt_range *found) {
    const pt_range anything = {INT64_MIN, INT64_MAX, 1};
    for (int at = 0; at < count; at++) {
        const pt_step step = steps[at];
        if (step.rule == PT_ARGUMENT || step.rule == PT_RANGE) {
            found[at] = step.rule == PT_RANGE ? step.constant : pt_between(arguments[step.a], arguments[step.a]);
            continue;
        }
        const int64_t most = INT64_MAX >> (step.type ? 64 - pt_width(step.type) : 0);
        int vast = found[step.a].is_vast || found[step.b].is_vast || found[step.c].is_vast;
        found[at] = pt_operated(step.rule, found[step.a], found[step.b], found[step.c], &vast);
        if (vast) found[at] = anything;
        if (step.type && !pt_is_within(found[at], ~most, most)) found[at] = pt_between(~most, most);
    }
}
