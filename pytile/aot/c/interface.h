/* The types that all exports share. */
#ifndef PYTILE_EXPORT_FORMAT
#define PYTILE_EXPORT_FORMAT 1

typedef enum pytile_status {
    PYTILE_OK,
    PYTILE_BAD_ARGUMENT, /* the call does not match the kernel, and nothing has been launched */
    PYTILE_BAD_EXPORT,   /* a cubin is missing or damaged, or belongs to another export */
    PYTILE_WRONG_GPU,    /* the export has no code for this GPU, or the driver is too old for it */
    PYTILE_DRIVER_ERROR,
    PYTILE_ASSERTION_FAILED /* outside T.Kernel */
} pytile_status;

/* What went wrong. A function that takes one may be given NULL instead. */
typedef struct pytile_error {
    char message[1024];
} pytile_error;

/* Types of 4 and 6 bits are passed as the bytes that hold them. */
typedef enum pytile_dtype {
    PYTILE_BOOL = 1,
    PYTILE_INT8,
    PYTILE_INT16,
    PYTILE_INT32,
    PYTILE_INT64,
    PYTILE_UINT8,
    PYTILE_UINT16,
    PYTILE_UINT32,
    PYTILE_UINT64,
    PYTILE_FLOAT16,
    PYTILE_BFLOAT16,
    PYTILE_FLOAT32,
    PYTILE_FLOAT64,
    PYTILE_FLOAT8_E4M3FN,
    PYTILE_FLOAT8_E5M2,
    PYTILE_FLOAT8_E8M0FNU
} pytile_dtype;

typedef struct pytile_tensor {
    void *data; /* the first element, on the GPU */
    pytile_dtype dtype;
    int ndim;
    const int64_t *shape;
    const int64_t *strides; /* in elements; NULL if it is contiguous, in row-major order */
} pytile_tensor;

#elif PYTILE_EXPORT_FORMAT != 1
#error "exports of two formats cannot be used in one file; export them all with one version of pytile"
#endif
