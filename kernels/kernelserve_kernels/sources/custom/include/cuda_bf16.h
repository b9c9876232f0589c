// bfloat16 under both vendors' names: NVIDIA's own header, or software.
#pragma once
#include <cuda_fp16.h>

#if defined(__CUDACC_RTC__)
#if __has_include(<cuda_bf16.hpp>)
#include_next <cuda_bf16.h>
#endif

#else
#include <ks_halves.h>

struct ks_Bfloat16Format {
  static KS_DEVICE float widen(unsigned short bits) { return __uint_as_float(uint(bits) << 16); }

  static KS_DEVICE unsigned short narrow(float x) {
#if defined(__gfx950__)
    return __builtin_bit_cast(unsigned short, __bf16(x));
#else
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
};

KS_HALF_TYPES(__nv_bfloat16, __nv_bfloat162, ks_Bfloat16Format)
KS_HALF_CONVERSIONS(__nv_bfloat16, __nv_bfloat162, bfloat16)
KS_HALF_ARITHMETIC(__nv_bfloat16, __nv_bfloat162)
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

#if !defined(KS_SIM)
#define KS_SHUFFLES(NAME, OPERAND)                                                           \
  KS_DEVICE __nv_bfloat16 NAME(__nv_bfloat16 x, OPERAND lane, int width = warpSize) {        \
    return __ushort_as_bfloat16(NAME(int(x.ks_bits), lane, width));                          \
  }                                                                                          \
  KS_DEVICE __nv_bfloat162 NAME(__nv_bfloat162 x, OPERAND lane, int width = warpSize) {      \
    return __builtin_bit_cast(__nv_bfloat162, NAME(__builtin_bit_cast(int, x), lane, width)); \
  }
KS_SHUFFLES(__shfl, int)
KS_SHUFFLES(__shfl_xor, int)
KS_SHUFFLES(__shfl_up, unsigned)
KS_SHUFFLES(__shfl_down, unsigned)
KS_ATOMIC_ADD(__nv_bfloat16)
KS_ATOMIC_ADD(__nv_bfloat162)
#endif
#endif

using __hip_bfloat16 = __nv_bfloat16;
using __hip_bfloat162 = __nv_bfloat162;
