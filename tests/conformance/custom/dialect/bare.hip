// No include, and names that a prelude might have taken.
typedef unsigned int uint32_t;
typedef unsigned long long size_t;
using int64_t = long;
using u32 = uint32_t;
struct f16 { unsigned short bits; };
template <class T, int N> struct Array { T items[N]; };
struct __align__(8) Pack { float first, second; };
struct Args { const float* in; float* out; };
template <class T> __device__ T min(Array<T, 2> pair) { return min(pair.items[0], pair.items[1]); }
__device__ inline int max(int a, int b) { return a > b ? a : b; }
__device__ float atomicMax(float* at, float value) { return atomicExch(at, value); }

extern "C" __global__ void kernel(Args args) {
  const int warpSize = 14;
  const float x = args.in[threadIdx.x];
  const float results[warpSize] = {
      __expf(x), logf(x), tanh(x), erff(x), float(sqrt(2)), __fdividef(1, x), fmaf(x, x, 1),
      min(Array<float, 2>{{x, 1}}), fmaxf(-INFINITY, abs(-x)), __saturatef(x),
      __int_as_float(__float_as_int(x) ^ 1 << 31), float(__float2int_rn(x)),
      (make_float4(0, 0, 0, x) * 2 + make_float4(1, 1, 1, x)).w,
      float(__popc(threadIdx.x) + __clz(1) + __ffs(8) + isnan(NAN))};
  for (u32 at = 0; at < warpSize; ++at) args.out[threadIdx.x * warpSize + at] = results[at];
}

// Each fits a GPU, and together they would not.
template <int WORDS> __global__ void roomy(float* out) {
  __shared__ float fixed[WORDS];
  extern __shared__ float table[][2];
  fixed[WORDS - 1 - threadIdx.x] = table[max(int(*out), 1) - threadIdx.x][1] = 3;
  __syncthreads();
  if (threadIdx.x == 0) atomicMax(out, fixed[WORDS - 2] + table[int(*out) - 1][1]);
}

template __global__ void roomy<12000>(float*);
template __global__ void roomy<12001>(float*);
