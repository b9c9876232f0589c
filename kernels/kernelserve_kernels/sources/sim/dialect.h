// The part of HIP's dialect that kernels may use, for a host compiler.
#include "sim/calls.h"

#define __global__
#define __device__
#define __launch_bounds__(...)
// A block runs on one host thread, and a kernel has no other thread-local data.
#define __shared__ static thread_local

struct SimDim { unsigned x, y, z; };
#define threadIdx (SimDim{ks_sim_place().thread, 0, 0})
#define blockIdx (SimDim{ks_sim_place().block, 0, 0})
#define blockDim (SimDim{ks_sim_place().threads, 1, 1})
#define gridDim (SimDim{ks_sim_place().blocks, 1, 1})

#define __syncthreads() void(ks_sim_barrier(__LINE__, 0))
#define __syncthreads_or(vote) int(ks_sim_barrier(__LINE__, vote) != 0)
#define __shfl(value, lane) sim_shuffle(__LINE__, KS_SIM_FROM_LANE, value, lane)
#define __shfl_xor(value, mask) sim_shuffle(__LINE__, KS_SIM_FROM_XOR, value, mask)
#define __any(vote) int(ks_sim_exchange(__LINE__, KS_SIM_BALLOT, bool(vote), 0) != 0)
#define __all(vote) int(!__any(!(vote)))

template <class T> inline T sim_shuffle(int site, ks_sim_Exchange kind, T value, int operand) {
  static_assert(sizeof(T) == 4, "a shuffle moves 32 bits");
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return __builtin_bit_cast(T, unsigned(ks_sim_exchange(site, kind, bits, operand)));
}

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

inline unsigned atomicAdd(unsigned* counter, unsigned amount) {
  return ks_sim_atomic_add(counter, sizeof amount, amount);
}

inline unsigned long long atomicAdd(unsigned long long* counter, unsigned long long amount) {
  return ks_sim_atomic_add(counter, sizeof amount, amount);
}
