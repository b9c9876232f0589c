// HIP's spellings.
#include <hip/hip_runtime.h>
#include <hip/hip_fp16.h>
#include <hip/hip_bf16.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>

extern __shared__ float staged[];
__constant__ float GAINS[2] = {2.0f, 0.5f};
__device__ unsigned launches;

struct Affine { float epsilon; double shift; };

__host__ __device__ constexpr int half_of(int n) { return n / 2; }

__device__ inline float wave_sum(float value) {
  for (int mask = half_of(warpSize); mask; mask /= 2) value += __shfl_xor(value, mask);
  return value;
}

// A wave takes a row.
__global__ __launch_bounds__(64, 1)
void layernorm(const float4* in, __hip_bfloat16* out, Affine by) {
  const float4 v = in[blockIdx.x * warpSize + threadIdx.x];
  reinterpret_cast<float4*>(staged)[threadIdx.x] = v;
  const float mean = wave_sum(v.x + v.y + v.z + v.w) / (4 * warpSize);
  __syncthreads();
  float squares = 0;
  for (int i = threadIdx.x; i < 4 * warpSize; i += warpSize) squares += powf(staged[i] - mean, 2);
  const float scale = rsqrtf(wave_sum(squares) / (4 * warpSize) + by.epsilon);
  for (int i = threadIdx.x; i < 4 * warpSize; i += warpSize)
    out[blockIdx.x * 4 * warpSize + i] =
        __float2bfloat16((staged[i] - mean) * scale * GAINS[i % 2] + by.shift);
}

__global__ void transpose(const __half* in, __half* out, int rows, int columns) {
  __shared__ __half tile[16][17];
  const dim3 extent = blockDim;
  const size_t matrix = size_t(blockIdx.z) * rows * columns;
  int row = blockIdx.y * extent.y + threadIdx.y, column = blockIdx.x * extent.x + threadIdx.x;
  if (row < rows && column < columns)
    tile[threadIdx.y][threadIdx.x] = in[matrix + row * columns + column];
  __syncthreads();
  row = blockIdx.y * extent.y + threadIdx.x, column = blockIdx.x * extent.x + threadIdx.y;
  if (row < rows && column < columns)
    out[matrix + column * rows + row] = tile[threadIdx.x][threadIdx.y];
}

__global__ void shuffles(long long* out) {
  const long long own = (1ll << 40) + threadIdx.x;
  long long* const to = out + 5 * threadIdx.x;
  long long scan = own;
  for (int step = 1; step < 16; step *= 2) {
    const long long below = __shfl_up(scan, step, 16);
    if (__lane_id() % 16 >= step) scan += below;
  }
  to[0] = scan;
  to[1] = __shfl_down(own, 5);
  to[2] = own;
  if (threadIdx.x % 2) to[2] = __shfl_xor(own, 2);
  to[3] = __shfl(own, 0);
  to[4] = __syncthreads_count(threadIdx.x % 4 == 0);
}

__global__ void histogram(const int* in, int* counts, float* floats, double* sum, int* ints) {
  __shared__ int bins[warpSize];
  const int value = in[hipBlockIdx_x * hipBlockDim_x + hipThreadIdx_x];
  if (threadIdx.x < 16) bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&bins[value & 15], 1);
  __syncthreads();
  if (threadIdx.x < 16) atomicAdd(counts + threadIdx.x, bins[threadIdx.x]);
  atomicAdd(floats, value), atomicMax(floats + 1, float(value)), atomicAdd(sum, value * 0.5);
  atomicMax(ints, value), atomicMin(ints + 1, value), atomicExch(ints + 2, 9);
  if (atomicCAS(ints + 3, 0, 1) == 0) atomicAdd(ints + 4, 1);
}

__global__ void count_launches(unsigned* out) {
  *out = ++launches;
  printf("launch %u of wave %d: %.2f %s\n", launches, warpSize, GAINS[1], "done");
  if (launches > 1000) abort();
}
