// Small kernels that are right, unless an argument asks for a mistake. `programs.py` has the list.
#include <hip/hip_runtime.h>
#include <hip/hip_bf16.h>
#include <cmath>

enum Mistake {
  NONE, ZEROS, SKIPS_LAST_ROW, SKIPS_TAIL, WRITES_PAST, WRITES_BEFORE, SCRIBBLES, REMEMBERS,
  ASSUMES_32_LANES, LACKS_BARRIER, READS_WILDLY, TRAPS, SPINS, WRITES_NAN, SUBTRACTS_SQUARES,
  TRUNCATES, CACHES, STARTS_AT_ZERO,
};

constexpr int THREADS = 128;
__device__ bool is_done[1024];
__device__ float cached[1024];

template <class Combine> __device__ float over_block(float value, Combine combine, int mistake) {
  __shared__ float of_waves[THREADS / 32];
  for (int far = (mistake == ASSUMES_32_LANES ? 32 : warpSize) / 2; far; far /= 2)
    value = combine(value, __shfl_xor(value, far));
  __syncthreads();
  if (threadIdx.x % warpSize == 0) of_waves[threadIdx.x / warpSize] = value;
  if (mistake != LACKS_BARRIER) __syncthreads();
  value = of_waves[0];
  for (int wave = 1; wave < THREADS / warpSize; ++wave) value = combine(value, of_waves[wave]);
  return value;
}

__device__ float sum(float value, int mistake = NONE) {
  return over_block(value, [](float a, float b) { return a + b; }, mistake);
}

__device__ void store(float* to, float value, int) { *to = value; }

__device__ void store(__hip_bfloat16* to, float value, int mistake) {
  if (mistake == TRUNCATES) value = __uint_as_float(__float_as_uint(value) & 0xffff0000);
  *to = __float2bfloat16(value);
}

template <class Y> __global__ void softmax(float* x, Y* y, int n, int mistake, long long spins) {
  const bool is_last_row = blockIdx.x == gridDim.x - 1;
  if (mistake == SKIPS_LAST_ROW && is_last_row) return;
  if (mistake == REMEMBERS && is_done[blockIdx.x]) return;
  if (mistake == TRAPS) __builtin_trap();
  x += blockIdx.x * n, y += blockIdx.x * n;

  float top = mistake == STARTS_AT_ZERO ? 0 : -INFINITY, total = 0;
  if (mistake == READS_WILDLY) top = x[1ll << 40];
  // Each load waits for the one before, so a GPU takes over 100 ns a spin.
  for (long long spin = 0; mistake == SPINS && spin < spins; ++spin)
    top = ((volatile float*)x)[top > 100];
  for (int at = threadIdx.x; at < n; at += THREADS) top = fmaxf(top, x[at]);
  top = over_block(top, [](float a, float b) { return fmaxf(a, b); }, NONE);
  for (int at = threadIdx.x; at < n; at += THREADS) total += expf(x[at] - top);
  total = sum(total, mistake);
  for (int at = threadIdx.x; at < (mistake == SKIPS_TAIL ? n / 2 * 2 : n); at += THREADS) {
    float value = mistake == ZEROS ? 0 : expf(x[at] - top) / total;
    if (mistake == WRITES_NAN && at == 5) value = __uint_as_float(0xffffffff);
    store(y + at, value, mistake);
    if (mistake == SCRIBBLES && at >= 7) x[at] = value;
  }
  if (threadIdx.x) return;
  if (mistake == WRITES_PAST && is_last_row) store(y + n, 0, NONE);
  if (mistake == WRITES_BEFORE && blockIdx.x == 0) store(y - 1, 0, NONE);
  is_done[blockIdx.x] = true;
}

template <class Y>
__global__ void layernorm(const float* x, Y* y, int n, int mistake, long long) {
  x += blockIdx.x * n, y += blockIdx.x * n;
  float total = 0, squares = 0;
  for (int at = threadIdx.x; at < n; at += THREADS) total += x[at];
  const float mean = sum(total) / n, centre = mistake == SUBTRACTS_SQUARES ? 0 : mean;
  for (int at = threadIdx.x; at < n; at += THREADS) squares += (x[at] - centre) * (x[at] - centre);
  const float variance = sum(squares) / n - (mean - centre) * (mean - centre);
  for (int at = threadIdx.x; at < n; at += THREADS)
    store(y + at, (x[at] - mean) / sqrtf(variance + 1e-5f), mistake);
}

// With CACHES it adds each row up once, and from then on repeats that answer.
extern "C" __global__ void row_sums(const float* x, float* y, int n, int mistake, long long) {
  float total = mistake == CACHES ? cached[blockIdx.x] : 0;
  if (total == 0) {
    for (int at = threadIdx.x; at < n; at += THREADS) total += x[blockIdx.x * n + at];
    total = sum(total);
  }
  if (threadIdx.x == 0) y[blockIdx.x] = cached[blockIdx.x] = total;
}
