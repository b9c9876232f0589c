// Each kernel goes wrong on the line that has its name.
#include <hip/hip_fp16.h>
#define KERNEL(NAME) extern "C" __global__ void NAME(const float* x, float* y, int n)

__device__ int depth(int n) {
  volatile int words[64] = {n};
  return n ? depth(n - 1) + words[n % 64] : 0;
}

KERNEL(overrun) { y[threadIdx.x + n] = x[0]; }
KERNEL(in_header) { y[0] = reinterpret_cast<const __half*>(x)[-n]; }
KERNEL(atomic) { atomicAdd(y + n, 1.0f); }
KERNEL(misaligned) { y[0] = reinterpret_cast<const float4*>(x + n)->y; }
KERNEL(array) { __shared__ float s[8]; s[n] = 1; __syncthreads(); y[0] = s[1]; }
KERNEL(dynamic) { extern __shared__ float s[]; s[n] = 1; }
KERNEL(race) { __shared__ int s[128]; s[threadIdx.x] = n; __syncwarp(); y[0] = s[threadIdx.x ^ n]; }
KERNEL(lockstep) { __shared__ int s[128]; s[threadIdx.x] = n; y[0] = s[threadIdx.x / 2]; }
KERNEL(writers) { __shared__ int s; s = threadIdx.x; __syncthreads(); y[0] = s; }
KERNEL(barrier) { if (threadIdx.x < n) __syncthreads(); }
KERNEL(trap) { if (threadIdx.x == n) __builtin_trap(); }
KERNEL(asserts) { assert(threadIdx.x < n); }
KERNEL(divides) { y[0] = 7 / n; }
KERNEL(recurses) { y[0] = depth(n); }
KERNEL(scalar) { __shared__ float s[2]; if (threadIdx.x == n) s[0] = *x; y[0] = s[0]; }
KERNEL(copies) { memcpy(y + n, x, 12); }
KERNEL(wide) { y[0] = __shfl(x[0], 0, n); }
