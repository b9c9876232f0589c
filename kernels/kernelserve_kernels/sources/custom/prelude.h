// What a caller's source has with no include. Its own names start with `ks_` or `KS_`.
#define KS_DEVICE __device__ inline
#include "custom/standard.h"

#if defined(KS_SIM)
#include "custom/sim/runtime.h"
#elif defined(__CUDACC_RTC__)
#include "custom/nvidia.h"
#else
#include "custom/amd.h"
#endif

#if !defined(__CUDACC_RTC__)
#include "custom/cuda_spellings.h"
#endif

#define KS_USE(NAME) using ::NAME, ::NAME##f;
namespace std {
KS_UNARY_MATH(KS_USE) KS_BINARY_MATH(KS_USE) KS_USE(fma) KS_USE(ldexp) KS_USE(frexp) KS_USE(modf)
using ::abs, ::isnan, ::isinf, ::isfinite, ::signbit, ::printf, ::memcpy, ::memset, ::abort;
}
