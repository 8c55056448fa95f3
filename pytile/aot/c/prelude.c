#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if !defined(__cplusplus) && (!defined(__STDC_VERSION__) || __STDC_VERSION__ < 201112L)
#error "compile this as C11 or C++11, or later: before those, cuda.h does not align a tensor map"
#endif
#if CUDA_VERSION < 12000
#error "this needs the cuda.h of CUDA 12 or later"
#endif

#ifdef __GNUC__
#define PT_HELPER static inline __attribute__((unused))
#define PT_DATA static const __attribute__((unused))
#define PT_PRINTS(text, first) __attribute__((format(printf, text, first)))
#else
#define PT_HELPER static inline
#define PT_DATA static const
#define PT_PRINTS(text, first)
#endif

/* Functions return a pytile_status, or this for a call that is too large for 32-bit indices. */
#define PT_NEEDS_WIDE (-1)

#define PT_TRY(call)                       \
    do {                                   \
        const int pt_outcome = (call);     \
        if (pt_outcome) return pt_outcome; \
    } while (0)

PT_PRINTS(3, 4) PT_HELPER int pt_fail(pytile_error *error, int status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    return status;
}

PT_HELPER int pt_check(pytile_error *error, CUresult result, const char *action) {
    const char *name = NULL;
    if (result == CUDA_SUCCESS) return PYTILE_OK;
    cuGetErrorName(result, &name);
    return pt_fail(error, PYTILE_DRIVER_ERROR, "%s failed with %s (%d)", action, name ? name : "an error", (int)result);
}
