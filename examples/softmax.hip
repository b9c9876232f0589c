// Three versions of a softmax over the rows of a ROWS × N matrix. `softmax.py` judges and times them.
#include <hip/hip_runtime.h>
#include <cmath>

// 1. A thread for each row. Neighbouring threads read addresses that are a whole row apart.
__global__ void plain(const float* x, float* y) {
  const long row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= ROWS) return;
  x += row * N, y += row * N;
  float top = -INFINITY, total = 0;
  for (int at = 0; at < N; ++at) top = fmaxf(top, x[at]);
  for (int at = 0; at < N; ++at) total += expf(x[at] - top);
  for (int at = 0; at < N; ++at) y[at] = expf(x[at] - top) / total;
}

// A team is part of a wave, on GPUs of 32 lanes and of 64.
constexpr int TEAM = 32;

__device__ float team_max(float value) {
  for (int far = TEAM / 2; far; far /= 2) value = fmaxf(value, __shfl_xor(value, far, TEAM));
  return value;
}

__device__ float team_sum(float value) {
  for (int far = TEAM / 2; far; far /= 2) value += __shfl_xor(value, far, TEAM);
  return value;
}

// 2. A team for each row. Neighbours read neighbouring addresses, but the row is read three times.
__global__ void coalesced(const float* x, float* y) {
  const long row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= ROWS) return;
  x += row * N, y += row * N;
  float top = -INFINITY, total = 0;
  for (int at = threadIdx.x; at < N; at += TEAM) top = fmaxf(top, x[at]);
  top = team_max(top);
  for (int at = threadIdx.x; at < N; at += TEAM) total += expf(x[at] - top);
  total = team_sum(total);
  for (int at = threadIdx.x; at < N; at += TEAM) y[at] = expf(x[at] - top) / total;
}

// 3. The team reads its row once, 16 bytes at a time, and keeps it in registers.
__global__ void in_registers(const float4* __restrict__ x, float4* __restrict__ y) {
  static_assert(N % 4 == 0, "a row must be whole vectors");
  constexpr int VECTORS = N / 4, HELD = (VECTORS + TEAM - 1) / TEAM;
  const long row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= ROWS) return;
  x += row * VECTORS, y += row * VECTORS;

  float4 held[HELD];
  float top = -INFINITY, total = 0;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const int at = i * TEAM + threadIdx.x;
    held[i] = at < VECTORS ? x[at] : make_float4(-INFINITY, -INFINITY, -INFINITY, -INFINITY);
  }
#pragma unroll
  for (const float4& v : held) top = fmaxf(top, fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)));
  top = team_max(top);
#pragma unroll
  for (float4& v : held) {
    v = make_float4(__expf(v.x - top), __expf(v.y - top), __expf(v.z - top), __expf(v.w - top));
    total += (v.x + v.y) + (v.z + v.w);
  }
  const float scale = 1 / team_sum(total);
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const int at = i * TEAM + threadIdx.x;
    const float4 v = held[i];
    if (at < VECTORS) y[at] = make_float4(v.x * scale, v.y * scale, v.z * scale, v.w * scale);
  }
}
