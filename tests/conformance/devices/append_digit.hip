// values[i] = values[i] * 10 + digit, so that the result shows the order of the launches.
struct Args { long long* values; long long digit; };

#if defined(KS_SIM) || defined(__HIP__) || defined(__CUDA_ARCH__)
extern "C" __global__ void kernel(Args args) {
  args.values[blockIdx.x] = args.values[blockIdx.x] * 10 + args.digit;
}
#else
extern "C" void kernel(const Args* args, long long task) {
  args->values[task] = args->values[task] * 10 + args->digit;
}
#endif
