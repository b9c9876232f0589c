#if defined(__CUDACC_RTC__)
#include <cuda_bf16.h>
#include_next <cuda_fp8.h>
#else
#error "only NVRTC has 8-bit float types: take such a tensor as unsigned char"
#endif
