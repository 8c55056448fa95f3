// CUB's device-wide scan, as a peer for pytile.ops.cumsum and cummax.
#include <cub/device/device_scan.cuh>

struct Greater {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

extern "C" int scan(int maximum, const float* x, float* y, void* scratch, size_t bytes, int n) {
  return maximum ? cub::DeviceScan::InclusiveScan(scratch, bytes, x, y, Greater(), n)
                 : cub::DeviceScan::InclusiveSum(scratch, bytes, x, y, n);
}
