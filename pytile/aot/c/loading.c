/* Finding the GPU's cubins, checking them, and loading them into the current context. */

typedef struct pt_gpu {
    int capability, arch, has_tensor_map_erratum;
} pt_gpu;

typedef struct pt_cubin {
    int arch;
    const char *file;
    size_t bytes;
    uint32_t crc;
} pt_cubin;

typedef struct pt_function {
    int cubin;
    const char *name;
    unsigned threads, shared_bytes;
    int has_large_clusters, attribute; /* the id of a launch attribute to switch on, or 0 */
} pt_function;

typedef struct pt_loaded {
    CUcontext context;
    CUdevice device;
    int sm_count;
    pt_gpu gpu;
    CUmodule modules[PT_CUBINS + 1];
    CUfunction functions[PT_FUNCTIONS + 1];
} pt_loaded;

/* The tables end with a row of zeros. */
typedef struct pt_export {
    int cuda;
    const pt_gpu *gpus;
    const pt_cubin *cubins;
    const pt_function *functions;
} pt_export;

PT_HELPER uint32_t pt_crc32(const unsigned char *data, size_t bytes) {
    uint32_t crc = 0xFFFFFFFF;
    for (size_t at = 0; at < bytes; at++) {
        crc ^= data[at];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (0xEDB88320 & (0 - (crc & 1)));
    }
    return ~crc;
}

PT_HELPER int pt_read(const char *path, const pt_cubin *cubin, unsigned char *data, pytile_error *error) {
    const char *advice = "Copy the export again, or build this program from the sources in it";
    FILE *file = fopen(path, "rb");
    if (!file) return pt_fail(error, PYTILE_BAD_EXPORT, "%s cannot be read: %s. %s", path, strerror(errno), advice);
    const size_t bytes = fread(data, 1, cubin->bytes + 1, file);
    fclose(file);
    if (bytes == cubin->bytes && pt_crc32(data, bytes) == cubin->crc) return PYTILE_OK;
    return pt_fail(error, PYTILE_BAD_EXPORT, "%s is damaged: it has been changed or cut short. %s", path, advice);
}

/* The driver trusts a cubin, so it gets only one that is whole. */
PT_HELPER int pt_open(const char *folder, const pt_cubin *cubin, CUmodule *module, pytile_error *error) {
    const size_t length = strlen(folder) + strlen(cubin->file) + 2;
    char *path = (char *)malloc(length);
    unsigned char *data = (unsigned char *)malloc(cubin->bytes + 1);
    int status = path && data ? PYTILE_OK : pt_fail(error, PYTILE_DRIVER_ERROR, "the host is out of memory");
    if (path && data) {
        snprintf(path, length, "%s/%s", folder, cubin->file);
        status = pt_read(path, cubin, data, error);
    }
    if (!status) status = pt_check(error, cuModuleLoadData(module, data), "cuModuleLoadData");
    free(path);
    free(data);
    return status;
}

PT_HELPER int pt_attribute(const pt_loaded *kernel, CUdevice_attribute which, int *value, pytile_error *error) {
    return pt_check(error, cuDeviceGetAttribute(value, which, kernel->device), "cuDeviceGetAttribute");
}

PT_HELPER int pt_choose_gpu(const pt_export *contents, pt_loaded *kernel, pytile_error *error) {
    int version = 0, high = 0, low = 0;
    if (cuCtxGetCurrent(&kernel->context) != CUDA_SUCCESS || !kernel->context)
        return pt_fail(error, PYTILE_DRIVER_ERROR,
                       "no CUDA context is current; call cudaSetDevice or cuCtxSetCurrent first");
    PT_TRY(pt_check(error, cuDriverGetVersion(&version), "cuDriverGetVersion"));
    if (version / 1000 < contents->cuda)
        return pt_fail(error, PYTILE_WRONG_GPU,
                       "the NVIDIA driver supports CUDA %d, which is too old for this export, "
                       "from CUDA %d. Install a newer driver",
                       version / 1000, contents->cuda);
    PT_TRY(pt_check(error, cuCtxGetDevice(&kernel->device), "cuCtxGetDevice"));
    PT_TRY(pt_attribute(kernel, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &kernel->sm_count, error));
    PT_TRY(pt_attribute(kernel, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &high, error));
    PT_TRY(pt_attribute(kernel, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &low, error));
    for (const pt_gpu *gpu = contents->gpus; gpu->capability; gpu++)
        if (gpu->capability == 10 * high + low) kernel->gpu = *gpu;
    return kernel->gpu.capability ? PYTILE_OK : PT_FOR_ANOTHER_GPU(error, (int)kernel->device, 10 * high + low);
}

PT_HELPER int pt_prepare(const pt_export *contents, pt_loaded *kernel, const char *folder, pytile_error *error) {
    PT_TRY(pt_choose_gpu(contents, kernel, error));
    for (int at = 0; contents->cubins[at].file; at++)
        if (contents->cubins[at].arch == kernel->gpu.arch)
            PT_TRY(pt_open(folder, &contents->cubins[at], &kernel->modules[at], error));
    for (int at = 0; contents->functions[at].name; at++) {
        const pt_function *function = &contents->functions[at];
        CUfunction *handle = &kernel->functions[at];
        CUresult result = CUDA_SUCCESS;
        if (!kernel->modules[function->cubin]) continue;
        PT_TRY(pt_check(error, cuModuleGetFunction(handle, kernel->modules[function->cubin], function->name),
                        "cuModuleGetFunction"));
        if (function->shared_bytes > 48 * 1024)
            result = cuFuncSetAttribute(*handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        (int)function->shared_bytes);
        if (result == CUDA_SUCCESS && function->has_large_clusters)
            result = cuFuncSetAttribute(*handle, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
        PT_TRY(pt_check(error, result, "cuFuncSetAttribute"));
    }
    return PYTILE_OK;
}

/* Any thread may call, whatever its context, and keeps that. */
PT_HELPER int pt_enter(const pt_loaded *kernel, int *has_pushed, pytile_error *error) {
    CUcontext current = NULL;
    PT_TRY(pt_check(error, cuCtxGetCurrent(&current), "cuCtxGetCurrent"));
    if (current == kernel->context) return PYTILE_OK;
    PT_TRY(pt_check(error, cuCtxPushCurrent(kernel->context), "cuCtxPushCurrent"));
    *has_pushed = 1;
    return PYTILE_OK;
}

PT_HELPER void pt_leave(int has_pushed) {
    CUcontext popped;
    if (has_pushed) cuCtxPopCurrent(&popped);
}

PT_HELPER void pt_release(pt_loaded *kernel) {
    int has_pushed = 0;
    if (kernel && kernel->context && !pt_enter(kernel, &has_pushed, NULL))
        for (int at = 0; at <= PT_CUBINS; at++)
            if (kernel->modules[at]) cuModuleUnload(kernel->modules[at]);
    pt_leave(has_pushed);
    free(kernel);
}

PT_HELPER int pt_acquire(const pt_export *contents, const char *folder, pt_loaded **result, pytile_error *error) {
    if (!folder || !*folder) return pt_fail(error, PYTILE_BAD_ARGUMENT, "`folder` is NULL or empty");
    pt_loaded *kernel = (pt_loaded *)calloc(1, sizeof *kernel);
    if (!kernel) return pt_fail(error, PYTILE_DRIVER_ERROR, "the host is out of memory");
    const int status = pt_prepare(contents, kernel, folder, error);
    if (status) pt_release(kernel);
    else *result = kernel;
    return status;
}
