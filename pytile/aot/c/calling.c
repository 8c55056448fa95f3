/* Describing a call's tensors for its checks, placing its outputs and scratch, and launching. */

#define PT_VECTOR_BYTES 16
#define PT_SCRATCH_ALIGNMENT 256
#define PT_MOST_ELEMENTS ((int64_t)1 << 48)
#define PT_DTYPE(name) (1u << PYTILE_##name)

/* `tensors` has those of the parameters, then the outputs. A call that only plans has `workspace_needed`. */
typedef struct pt_call {
    const pt_loaded *kernel;
    pytile_error *error;
    const pytile_tensor *tensors[PT_TENSORS + 1];
    int64_t *shapes[PT_TENSORS + 1];
    size_t *workspace_needed;
    void *workspace;
    size_t workspace_bytes;
    CUstream stream;
} pt_call;

/* What a kernel says of a tensor. `dtypes` has a bit for each that can hold it. */
typedef struct pt_declared {
    const char *name, *dtype;
    unsigned dtypes;
    int ndim, itemsize;
} pt_declared;

/* `start` is the address of its first byte, from which it spans `span` elements.
 * `reach` is the largest of its extents, its strides and that span. */
typedef struct pt_array {
    const pt_declared *declared;
    int64_t address, start, size, span, reach, shape[PT_MAX_NDIM], strides[PT_MAX_NDIM];
} pt_array;

PT_DATA pt_array pt_no_array = {NULL, 0, 0, 0, 0, 0, {0}, {0}};

PT_HELPER pt_call pt_begin(const pt_loaded *kernel, pytile_error *error) {
    const pt_call call = {kernel, error, {NULL}, {NULL}, NULL, NULL, 0, NULL};
    return call;
}

PT_HELPER pytile_status pt_is_null(pytile_error *error, const char *name) {
    return (pytile_status)pt_fail(error, PYTILE_BAD_ARGUMENT, "`%s` is NULL", name);
}

PT_HELPER int64_t pt_bytes(const pt_array *array) { return pt_times(array->span, array->declared->itemsize); }

/* Strides that address nothing get dense values, so that tensors which are laid out alike are described alike. */
PT_HELPER int pt_lay_out(const pt_call *call, pt_array *array, const int64_t *shape, const int64_t *strides) {
    const pt_declared *declared = array->declared;
    int64_t dense = 1, below = 0;
    array->size = array->span = array->reach = 1;
    for (int axis = 0; axis < declared->ndim; axis++) {
        if (shape[axis] < 0)
            return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "`%s` has a negative extent", declared->name);
        array->size = pt_times(array->size, shape[axis]);
    }
    for (int axis = declared->ndim - 1; axis >= 0; axis--) {
        const int64_t extent = shape[axis], stride = strides && array->size && extent != 1 ? strides[axis] : dense;
        const int64_t step = stride < 0 ? pt_times(stride, -1) : stride, length = pt_times(extent - 1, step);
        array->shape[axis] = extent;
        array->strides[axis] = stride;
        array->span = pt_plus(array->span, length);
        array->reach = pt_max(PT_INT(64), array->reach, pt_max(PT_INT(64), extent, step));
        below = pt_plus(below, stride < 0 ? length : 0);
        dense = pt_times(step, extent);
    }
    array->reach = pt_max(PT_INT(64), array->reach, array->span);
    if (array->reach > PT_MOST_ELEMENTS)
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT,
                       "the shape or the strides of `%s` are too large for any memory", declared->name);
    if (!array->size) array->address = array->span = 0;
    array->start = array->address - below * declared->itemsize;
    return PYTILE_OK;
}

/* Give the address of memory that the kernel's GPU can use. */
PT_HELPER int pt_locate(const pt_call *call, const char *name, const void *data, int alignment, int64_t *address) {
    int device = -1;
    if (!data) return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "the address of `%s` is NULL", name);
    if ((uintptr_t)data % (uintptr_t)alignment)
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "the address of `%s` must be a multiple of %d", name,
                       alignment);
    const CUresult result =
        cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (CUdeviceptr)(uintptr_t)data);
    if (result == CUDA_ERROR_INVALID_VALUE)
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "`%s` is not in memory that CUDA has allocated", name);
    PT_TRY(pt_check(call->error, result, "cuPointerGetAttribute"));
    if (device != (int)call->kernel->device)
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "`%s` is on cuda:%d, but the kernel was loaded on cuda:%d",
                       name, device, (int)call->kernel->device);
    *address = (int64_t)(uintptr_t)data;
    return PYTILE_OK;
}

PT_HELPER int pt_describe(const pt_call *call, const pt_declared *declared, const pytile_tensor *tensor,
                          pt_array *array) {
    const char *name = declared->name;
    int dtype = 0, is_empty = 0;
    if (!tensor) return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "`%s` is NULL, but the kernel needs it", name);
    memcpy(&dtype, &tensor->dtype, sizeof dtype);
    if (dtype < 0 || dtype > 31 || !(declared->dtypes >> dtype & 1))
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "`%s` must have dtype %s", name, declared->dtype);
    if (tensor->ndim != declared->ndim)
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "`%s` must be %d-dimensional, not %d-dimensional", name,
                       declared->ndim, tensor->ndim);
    if (tensor->ndim && !tensor->shape)
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "the shape of `%s` is NULL", name);
    for (int axis = 0; axis < tensor->ndim; axis++) is_empty |= tensor->shape[axis] <= 0;
    array->declared = declared;
    array->address = 0;
    if (!is_empty && !call->workspace_needed)
        PT_TRY(pt_locate(call, name, tensor->data, declared->itemsize, &array->address));
    return pt_lay_out(call, array, tensor->shape, tensor->strides);
}

/* An output or a scratch tensor, which is yet to be placed. */
PT_HELPER int pt_foresee(const pt_call *call, const pt_declared *declared, const int64_t *shape, pt_array *array) {
    array->declared = declared;
    array->address = 0;
    return pt_lay_out(call, array, shape, NULL);
}

PT_HELPER const char *pt_tuple(char *text, size_t room, const int64_t *items, int count) {
    size_t length = (size_t)snprintf(text, room, "(");
    for (int at = 0; at < count && length < room; at++)
        length += (size_t)snprintf(text + length, room - length, "%s%lld", at ? ", " : "", (long long)items[at]);
    if (length < room) snprintf(text + length, room - length, "%s", count == 1 ? ",)" : ")");
    return text;
}

/* The caller's tensor must be what Python would have allocated. */
PT_HELPER int pt_place_output(const pt_call *call, const pytile_tensor *tensor, pt_array *array) {
    const pt_declared *declared = array->declared;
    const size_t bytes = sizeof(int64_t) * (size_t)declared->ndim;
    char wanted[256], actual[256];
    pt_array given = *array;
    PT_TRY(pt_describe(call, declared, tensor, &given));
    if (memcmp(given.shape, array->shape, bytes))
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "`%s` must have shape %s, not %s", declared->name,
                       pt_tuple(wanted, sizeof wanted, array->shape, declared->ndim),
                       pt_tuple(actual, sizeof actual, given.shape, declared->ndim));
    if (memcmp(given.strides, array->strides, bytes) || given.address % PT_VECTOR_BYTES)
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT,
                       "`%s` is an output, so it must be contiguous, and its address a multiple of %d", declared->name,
                       PT_VECTOR_BYTES);
    *array = given;
    return PYTILE_OK;
}

PT_HELPER int64_t pt_room(const pt_array *array) {
    return (pt_bytes(array) + PT_SCRATCH_ALIGNMENT - 1) / PT_SCRATCH_ALIGNMENT * PT_SCRATCH_ALIGNMENT;
}

PT_HELPER int pt_find_workspace(const pt_call *call, int64_t needed, int64_t *address) {
    if (!needed) return PYTILE_OK;
    if (call->workspace_bytes < (uint64_t)needed)
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "these arguments need a workspace of %lld bytes, not %llu",
                       (long long)needed, (unsigned long long)call->workspace_bytes);
    return pt_locate(call, "workspace", call->workspace, PT_VECTOR_BYTES, address);
}

PT_HELPER void pt_place_scratch(int64_t *next, pt_array *array) {
    array->address = array->start = array->size ? *next : 0;
    *next += pt_room(array);
}

/* The code takes it that outputs and scratch, which begin at `own`, overlap nothing. */
PT_HELPER int pt_keep_apart(const pt_call *call, const pt_array *const *arrays, int own, int count) {
    for (int at = own; at < count; at++)
        for (int other = 0; other < at; other++) {
            const pt_array *a = arrays[at], *b = arrays[other];
            if (a->size && b->size && a->start < b->start + pt_bytes(b) && b->start < a->start + pt_bytes(a))
                return pt_fail(call->error, PYTILE_BAD_ARGUMENT,
                               "`%s` overlaps `%s`; outputs and the workspace need memory of their own",
                               a->declared->name, b->declared->name);
        }
    return PYTILE_OK;
}

PT_HELPER int pt_clear(const pt_call *call, const pt_array *array) {
    if (!array->size) return PYTILE_OK;
    return pt_check(call->error, cuMemsetD8Async((CUdeviceptr)array->address, 0, (size_t)pt_bytes(array), call->stream),
                    "cuMemsetD8Async");
}

/* `shape`, `steps` and `box` have the fastest axis first. */
PT_HELPER int pt_encode(const pt_call *call, CUtensorMap *map, int64_t address, int itemsize, int ndim,
                        const int64_t *shape, const int64_t *steps, const cuuint32_t *box, int swizzle) {
    const cuuint32_t ones[5] = {1, 1, 1, 1, 1};
    const CUtensorMapDataType type = itemsize == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                     : itemsize == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                     : itemsize == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                                     : CU_TENSOR_MAP_DATA_TYPE_UINT64;
    const CUtensorMapSwizzle pattern = swizzle == 0    ? CU_TENSOR_MAP_SWIZZLE_NONE
                                       : swizzle == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                       : swizzle == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_128B;
    cuuint64_t dims[5] = {0}, strides[5] = {0}, span = (cuuint64_t)itemsize;
    for (int axis = 0; axis < ndim; axis++) {
        dims[axis] = (cuuint64_t)shape[axis];
        strides[axis] = axis ? (cuuint64_t)(steps[axis] * itemsize) : (cuuint64_t)itemsize;
        if (axis && shape[axis] == 1) /* its stride may be anything in the tensor, but the driver checks it */
            strides[axis] =
                (dims[axis - 1] * strides[axis - 1] + PT_VECTOR_BYTES - 1) / PT_VECTOR_BYTES * PT_VECTOR_BYTES;
        span += (dims[axis] - 1) * strides[axis];
    }
    PT_TRY(pt_check(call->error,
                    cuTensorMapEncodeTiled(map, type, (cuuint32_t)ndim, (void *)(uintptr_t)address, dims, strides + 1,
                                           box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, pattern,
                                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                    "cuTensorMapEncodeTiled"));
    /* From sm_100 on, bit 85 lets TMA fetch ahead, which faults in a small tensor that is not dense. */
    if (call->kernel->gpu.has_tensor_map_erratum && span < 128 * 1024)
        ((unsigned char *)map)[85 / 8] &= (unsigned char)~(1 << 85 % 8);
    return PYTILE_OK;
}

PT_HELPER int pt_start(const pt_call *call, const pt_function *functions, int number, int64_t x, int64_t y, int64_t z,
                       void **arguments) {
    CUlaunchConfig config;
    CUlaunchAttribute attribute;
    const int on = 1;
    if ((x | y | z) > INT32_MAX)
        return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "these arguments need more blocks than a grid holds");
    memset(&config, 0, sizeof config);
    memset(&attribute, 0, sizeof attribute);
    config.gridDimX = (unsigned)x;
    config.gridDimY = (unsigned)y;
    config.gridDimZ = (unsigned)z;
    config.blockDimX = functions[number].threads;
    config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = functions[number].shared_bytes;
    config.hStream = call->stream;
    if (functions[number].attribute) {
        attribute.id = (CUlaunchAttributeID)functions[number].attribute;
        memcpy(&attribute.value, &on, sizeof on);
        config.attrs = &attribute;
        config.numAttrs = 1;
    }
    return pt_check(call->error, cuLaunchKernelEx(&config, call->kernel->functions[number], arguments, NULL),
                    "the launch");
}
