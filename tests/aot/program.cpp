// Runs an exported scan and an exported matmul with the CUDA driver alone, and compares them with the host's results.
// Usage: program SCAN_FOLDER MATMUL_FOLDER ROWS [all]. With "all", it tries unaligned shapes and a graph too.
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "matmul_kernel.h"
#include "scan_kernel.h"

static pytile_error error;

static void require(bool holds, const std::string &what) {
    if (!holds) throw std::runtime_error(what);
}
static void check(CUresult result) { require(result == CUDA_SUCCESS, "CUDA error " + std::to_string(result)); }
static void check(pytile_status status) { require(status == PYTILE_OK, error.message); }

static void *allocate(size_t bytes) {
    CUdeviceptr address = 0;
    if (bytes) check(cuMemAlloc(&address, bytes));
    return reinterpret_cast<void *>(address);
}

template <class T>
static void *upload(const std::vector<T> &values) {
    void *data = allocate(values.size() * sizeof(T));
    check(cuMemcpyHtoD(reinterpret_cast<CUdeviceptr>(data), values.data(), values.size() * sizeof(T)));
    return data;
}

template <class T>
static std::vector<T> download(const pytile_tensor &matrix) {
    std::vector<T> values(static_cast<size_t>(matrix.shape[0] * matrix.shape[1]));
    check(cuStreamSynchronize(nullptr));
    check(cuMemcpyDtoH(values.data(), reinterpret_cast<CUdeviceptr>(matrix.data), values.size() * sizeof(T)));
    return values;
}

// From -2 to 2, so that every sum is exact.
static std::vector<int> small_numbers(size_t count) {
    std::vector<int> values(count);
    for (int &value : values) value = std::rand() % 5 - 2;
    return values;
}

static std::vector<uint16_t> as_halves(const std::vector<int> &values) {
    const uint16_t bits[] = {0xC000, 0xBC00, 0, 0x3C00, 0x4000};
    std::vector<uint16_t> halves;
    for (int value : values) halves.push_back(bits[value + 2]);
    return halves;
}

static void test_scan(const scan_kernel *kernel, size_t m, size_t n) {
    const std::vector<int> values = small_numbers(m * n);
    const int64_t shape[] = {int64_t(m), int64_t(n)};
    const pytile_tensor x = {upload(values), PYTILE_INT32, 2, shape, nullptr};
    scan_sizes sizes;
    check(scan_plan(kernel, &x, 7, &sizes, &error));
    const pytile_tensor y = {allocate(m * n * sizeof(int)), PYTILE_INT32, 2, sizes.y_shape, nullptr};
    void *workspace = allocate(sizes.workspace_bytes);
    check(scan_launch(kernel, &x, 7, &y, workspace, sizes.workspace_bytes, nullptr, &error));

    const std::vector<int> got = download<int>(y);
    int sum = 0;
    for (size_t at = 0; at < m * n; at++) {
        sum = (at % n ? sum : 7) + values[at];
        require(got[at] == sum, "the scan is wrong at " + std::to_string(at));
    }
    const pytile_tensor on_host = {const_cast<int *>(values.data()), PYTILE_INT32, 2, shape, nullptr};
    const pytile_status status =
        scan_launch(kernel, &on_host, 7, &y, workspace, sizes.workspace_bytes, nullptr, &error);
    require(status == PYTILE_BAD_ARGUMENT, "a pointer to the host's memory was taken");
    std::printf("scan of %zu x %zu is right\n", m, n);
}

static void test_matmul(const matmul_kernel *kernel, size_t m, size_t n, size_t k, bool in_graph = false) {
    const std::vector<int> left = small_numbers(m * k), right = small_numbers(k * n);
    const int64_t a_shape[] = {int64_t(m), int64_t(k)}, b_shape[] = {int64_t(k), int64_t(n)};
    const pytile_tensor a = {upload(as_halves(left)), PYTILE_FLOAT16, 2, a_shape, nullptr};
    const pytile_tensor b = {upload(as_halves(right)), PYTILE_FLOAT16, 2, b_shape, nullptr};
    matmul_sizes sizes;
    check(matmul_plan(kernel, &a, &b, 0.5, &sizes, &error));
    const pytile_tensor c = {allocate(m * n * sizeof(float)), PYTILE_FLOAT32, 2, sizes.c_shape, nullptr};
    CUstream stream = nullptr;
    if (in_graph) {
        check(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
        check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    }
    check(matmul_launch(kernel, &a, &b, 0.5, &c, nullptr, 0, stream, &error));
    if (in_graph) {
        CUgraph graph;
        CUgraphExec ready;
        check(cuStreamEndCapture(stream, &graph));
        check(cuGraphInstantiateWithFlags(&ready, graph, 0));
        check(cuGraphLaunch(ready, nullptr));
    }

    const std::vector<float> got = download<float>(c);
    for (size_t at = 0; at < m * n; at++) {
        int sum = 0;
        for (size_t step = 0; step < k; step++) sum += left[at / n * k + step] * right[step * n + at % n];
        require(got[at] == float(sum) / 2, "the matmul is wrong at " + std::to_string(at));
    }
    std::printf("matmul of %zu x %zu x %zu is right\n", m, n, k);
}

int main(int argc, char **argv) try {
    require(argc >= 4, "too few arguments");
    CUdevice device;
    CUcontext context;
    check(cuInit(0));
    check(cuDeviceGet(&device, 0));
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxSetCurrent(context));

    scan_kernel *scan;
    matmul_kernel *matmul;
    check(scan_load(&scan, argv[1], &error));
    check(matmul_load(&matmul, argv[2], &error));
    const size_t rows = std::stoul(argv[3]);
    test_scan(scan, rows / 8, 2500);
    test_matmul(matmul, rows, 136, 72);
    if (argc > 4) {
        test_scan(scan, 3, 100001);
        test_matmul(matmul, 130, 67, 333);
        test_matmul(matmul, 1, 256, 1024, true);
    }
    scan_unload(scan);
    matmul_unload(matmul);
    return std::fflush(stdout);
} catch (const std::exception &failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
}
