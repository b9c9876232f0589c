// HIP's older type, which hiprtc has built in.
#pragma once
#include <cuda_bf16.h>

#if defined(KS_SIM) || defined(__CUDACC_RTC__)
using hip_bfloat16 = __nv_bfloat16;
#endif
