// float16: NVIDIA's own header, hiprtc's built-in types, or software for the simulator.
#pragma once

#if defined(__CUDACC_RTC__)
#if __has_include(<cuda_fp16.hpp>)
#include_next <cuda_fp16.h>
#else
#error "NVRTC needs NVIDIA's headers for half types: pip install nvidia-cuda-runtime on the server"
#endif

#elif defined(KS_SIM)
#include <ks_halves.h>

struct ks_Float16Format {
  static float widen(unsigned short bits) {
    const unsigned rest = bits & 0x7fff;
    const float size = rest >= 0x7c00 ? __uint_as_float(0x7f800000 | rest << 13)
                                      : __uint_as_float(rest << 13) * 0x1p112f;
    return bits >> 15 ? -size : size;
  }

  static unsigned short narrow(float x) {
    const unsigned sign = __float_as_uint(x) >> 16 & 0x8000, rest = __float_as_uint(fabsf(x));
    if (rest >= 0x47800000) return sign | (x != x ? 0x7e00 : 0x7c00);
    // Below the normal range, adding a half makes the hardware round at 2^-24.
    if (rest < 0x38800000) return sign | (__float_as_uint(fabsf(x) + 0.5f) - 0x3f000000);
    return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
  }
};

KS_HALF_TYPES(__half, __half2, ks_Float16Format)
KS_HALF_CONVERSIONS(__half, __half2, half)
KS_HALF_ARITHMETIC(__half, __half2)
using half = __half;
using half2 = __half2;

#else
// What CUDA has and hiprtc lacks. As templates, these give way to any that a later ROCm brings.
template <class = void> KS_DEVICE __half2 __hmax2(__half2 a, __half2 b) {
  return {__hmax(__low2half(a), __low2half(b)), __hmax(__high2half(a), __high2half(b))};
}

template <class = void> KS_DEVICE __half2 __hmin2(__half2 a, __half2 b) {
  return {__hmin(__low2half(a), __low2half(b)), __hmin(__high2half(a), __high2half(b))};
}

template <class = void> KS_DEVICE __half __double2half(double x) {
  return __builtin_bit_cast(__half, _Float16(x));
}

#include <ks_half_atomics.h>
KS_ATOMIC_ADD(__half)
KS_ATOMIC_ADD(__half2)
#endif
