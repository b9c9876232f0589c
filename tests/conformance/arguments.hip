// Has each kind of field that a launch can pass. It is compiled, and never run.
struct Args {
  const float* x;
  long long rows, columns;
  struct { double alpha, beta; } scale;
  unsigned long long seeds[2];
  struct { long long length, stride; } axes[4];
};

#if defined(KS_SIM) || defined(__HIP__) || defined(__CUDA_ARCH__)
extern "C" __global__ void kernel(Args) {}
#else
extern "C" void kernel(const Args*, long long) {}
#endif
