// What a caller's source has with no include. Its own names start with `ks_` or `KS_`.
#define KS_DEVICE __device__ inline
#include "custom/standard.h"

template <bool, class T> struct ks_If {};
template <class T> struct ks_If<true, T> { using Type = T; };
template <bool CONDITION, class T> using ks_if = typename ks_If<CONDITION, T>::Type;
// A parameter of this type takes no part in deduction.
template <class T> using ks_exactly = ks_if<true, T>;
template <class, class> constexpr bool ks_is_same = false;
template <class T> constexpr bool ks_is_same<T, T> = true;

#if defined(KS_SIM)
#include "custom/sim/runtime.h"
#elif defined(__CUDACC_RTC__)
#include "custom/nvidia.h"
#else
#include "custom/amd.h"
#endif

#include "custom/min_max.h"
#if defined(KS_SIM) || defined(__CUDACC_RTC__)
#include "custom/vector_operators.h"
#endif
#if !defined(__CUDACC_RTC__)
#include "custom/cuda_spellings.h"
#endif

#define KS_USE(NAME) using ::NAME, ::NAME##f;
namespace std {
KS_UNARY_MATH(KS_USE) KS_BINARY_MATH(KS_USE) KS_USE(fma) KS_USE(ldexp) KS_USE(frexp) KS_USE(modf)
using ::abs, ::isnan, ::isinf, ::isfinite, ::signbit, ::printf, ::memcpy, ::memset, ::abort;
}

// The other compilers would ignore the attribute, and leave a scalar.
#ifndef __clang__
#define ext_vector_type(LANES) aligned(ks_only_clang_has_ext_vector_type_so_use_float4_and_its_kin)
#endif
