// Marks the summary slots of `cooperative.hip` as empty.
// Parameters: BLOCK.
#include "gpu/prelude.h"
#include "parameters.h"

struct Args {
  u32* words;
  i64 count;
};

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(Args args) {
  const i64 at = i64(blockIdx.x) * BLOCK + threadIdx.x;
  if (at < args.count) args.words[at] = ~0u;
}
