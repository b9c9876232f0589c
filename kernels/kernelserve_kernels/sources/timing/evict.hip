// Reads other data, which empties the caches and leaves the next kernel nothing to write back.
struct alignas(16) Words { unsigned items[4]; };
struct Args { Words* ballast; long long count; };

extern "C" __global__ void kernel(Args args) {
  unsigned sum = 0;
  const long long step = gridDim.x * blockDim.x;
  for (long long at = blockIdx.x * blockDim.x + threadIdx.x; at < args.count; at += step) {
    const Words words = args.ballast[at];
    sum += words.items[0] + words.items[1] + words.items[2] + words.items[3];
  }
  if (sum == 0x9e3779b9) args.ballast->items[0] = 0;  // keeps the loads from being removed
}
