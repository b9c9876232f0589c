// HIP's spellings, for NVRTC.

// A macro for a name, so that a source may still declare its own in a function.
constexpr int ks_warp_size = 32;
#define warpSize ks_warp_size

// HIP's shuffles and votes are among the lanes that are active.
#define __shfl(...) __shfl_sync(__activemask(), __VA_ARGS__)
#define __shfl_up(...) __shfl_up_sync(__activemask(), __VA_ARGS__)
#define __shfl_down(...) __shfl_down_sync(__activemask(), __VA_ARGS__)
#define __shfl_xor(...) __shfl_xor_sync(__activemask(), __VA_ARGS__)
#define __ballot(...) static_cast<unsigned long long>(__ballot_sync(__activemask(), __VA_ARGS__))
#define __any(...) __any_sync(__activemask(), __VA_ARGS__)
#define __all(...) __all_sync(__activemask(), __VA_ARGS__)

#define __builtin_trap() __trap()
#define HIP_DYNAMIC_SHARED(TYPE, NAME) extern __shared__ TYPE NAME[];
#define unsafeAtomicAdd atomicAdd

KS_DEVICE void abort() { __trap(); }

KS_DEVICE unsigned __lane_id() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize;
}

// As in C++, integers and mixed arguments choose double.
#define KS_UNARY(NAME)                                          \
  template <class T, class = decltype(T() % 1)>                \
  KS_DEVICE double NAME(T x) { return NAME(double(x)); }
#define KS_BINARY(NAME)                                               \
  template <class A, class B, class = decltype(A() + B() + 1.0)>      \
  KS_DEVICE double NAME(A a, B b) { return NAME(double(a), double(b)); }
KS_UNARY_MATH(KS_UNARY)
KS_BINARY_MATH(KS_BINARY)

// HIP has these for floats. As templates, they give way to a source's own.
template <class = void> KS_DEVICE float atomicMax(float* at, float value) {
  if (signbit(value)) return __uint_as_float(atomicMin((unsigned*)at, __float_as_uint(value)));
  return __int_as_float(atomicMax((int*)at, __float_as_int(value)));
}

template <class = void> KS_DEVICE float atomicMin(float* at, float value) {
  if (signbit(value)) return __uint_as_float(atomicMax((unsigned*)at, __float_as_uint(value)));
  return __int_as_float(atomicMin((int*)at, __float_as_int(value)));
}
