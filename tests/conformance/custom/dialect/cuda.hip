// CUDA's spellings. The test defines N and T, and names that the headers use too.
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <algorithm>
#include <cassert>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <limits>
#include <math_constants.h>
#include <type_traits>

#define FULL_MASK 0xffffffff

static_assert(std::numeric_limits<int>::lowest() == INT_MIN);
static_assert(std::numeric_limits<uint8_t>::max() == UINT8_MAX);
static_assert(std::numeric_limits<float>::infinity() > FLT_MAX);
static_assert(std::is_integral_v<int64_t> && !std::is_signed_v<size_t> && std::max(2, 3) == 3);

template <class Value, class Combine>
__device__ __forceinline__ Value block_reduce(Value value, Value identity, Combine combine) {
  static __shared__ Value partial[1024 / warpSize];
#pragma unroll
  for (int offset = warpSize / 2; offset > 0; offset >>= 1)
    value = combine(value, __shfl_down_sync(FULL_MASK, value, offset));
  if (threadIdx.x % warpSize == 0) partial[threadIdx.x / warpSize] = value;
  __syncthreads();
  if (threadIdx.x < 32) {
    value = threadIdx.x < blockDim.x / warpSize ? partial[threadIdx.x] : identity;
    for (int offset = 16; offset > 0; offset >>= 1)
      value = combine(value, __shfl_down_sync(FULL_MASK, value, offset));
    __syncwarp();
    if (threadIdx.x == 0) partial[0] = value;
  }
  __syncthreads();
  value = partial[0];
  __syncthreads();
  return value;
}

namespace rows {
template <typename In, int THREADS>
__global__ void __launch_bounds__(THREADS)
softmax(const In* __restrict__ in, float* __restrict__ out, int64_t length) {
  using Sum = std::conditional_t<std::is_same_v<In, double>, double, float>;
  extern __shared__ __align__(16) unsigned char bytes[];
  Sum* row = reinterpret_cast<Sum*>(bytes);
  assert(blockDim.x == THREADS);
  Sum peak = -CUDART_INF_F, sum = 0;
  for (int i = threadIdx.x; i < length; i += THREADS)
    peak = max(peak, row[i] = static_cast<Sum>(__ldg(in + blockIdx.x * length + i)));
  peak = block_reduce<Sum>(peak, -FLT_MAX, [](Sum p, Sum q) { return fmax(p, q); });
  for (int i = threadIdx.x; i < length; i += THREADS) sum += row[i] = std::exp(row[i] - peak);
  sum = block_reduce<Sum>(sum, 0, [](Sum p, Sum q) { return p + q; });
  for (int i = threadIdx.x; i < length; i += THREADS) out[blockIdx.x * length + i] = row[i] / sum;
}
}  // namespace rows

template __global__ void rows::softmax<T, N>(const T*, float*, int64_t);
template __global__ void rows::softmax<__half, N>(const __half*, float*, int64_t);
template __global__ void rows::softmax<__nv_bfloat16, N>(const __nv_bfloat16*, float*, int64_t);

extern "C" __global__ void widen(const __half* h, const __nv_bfloat16* bf, float2* out) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = make_float2(__half2float(h[i]), __bfloat162float(bf[i]));
}

extern "C" __global__ void narrow(const double* in, half* h, nv_bfloat16* bf) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  h[2 * i] = __float2half(in[i]), h[2 * i + 1] = __double2half(in[i]);
  bf[2 * i] = __float2bfloat16_rn(in[i]), bf[2 * i + 1] = __double2bfloat16(in[i]);
}

template <class Pair, class One> __global__ void pairs(const Pair* in, Pair* out, One* total) {
  const Pair p = in[threadIdx.x], q = __shfl_xor_sync(FULL_MASK, p, 1);
  Pair* const to = out + 5 * threadIdx.x;
  to[0] = p + q, to[1] = __hmul2(p, q), to[2] = __hfma2(p, q, p), to[3] = __hmax2(p, __hneg2(q));
  to[4] = Pair(__shfl_sync(FULL_MASK, One(p.x), 3, 8), hsqrt(__habs(p.y)));
  atomicAdd(total + threadIdx.x % 2, One(1.0f));
}

template __global__ void pairs(const half2*, half2*, half*);
template __global__ void pairs(const __nv_bfloat162*, __nv_bfloat162*, __nv_bfloat16*);

extern "C" __global__ void neighbours(int* out) {
  __shared__ alignas(16) int ring[128], flag;
  const int i = threadIdx.x;
  ring[i] = i * i;
  flag = 7;
  __syncwarp();
  out[4 * i] = ring[i ^ 1] + flag;
  out[4 * i + 1] = __popcll(__ballot_sync(__activemask(), i % 3 == 0));
  out[4 * i + 2] = __any_sync(FULL_MASK, i == 70) + 2 * __all_sync(FULL_MASK, i < 70);
  out[4 * i + 3] = __reduce_add_sync(__activemask(), i);
  if (i > 128) __trap();
}
