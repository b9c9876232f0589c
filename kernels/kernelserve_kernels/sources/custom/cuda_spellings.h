// CUDA's spellings in terms of HIP's, for hiprtc and the simulator.

#define __grid_constant__

// The lanes of a wave that are active take part, whatever the mask.
#define __shfl_sync(MASK, ...) (void(MASK), __shfl(__VA_ARGS__))
#define __shfl_up_sync(MASK, ...) (void(MASK), __shfl_up(__VA_ARGS__))
#define __shfl_down_sync(MASK, ...) (void(MASK), __shfl_down(__VA_ARGS__))
#define __shfl_xor_sync(MASK, ...) (void(MASK), __shfl_xor(__VA_ARGS__))
#define __ballot_sync(MASK, ...) (ks_lanes(MASK) & __ballot(bool(__VA_ARGS__)))
#define __any_sync(MASK, ...) int(__ballot_sync(MASK, __VA_ARGS__) != 0)
#define __all_sync(MASK, ...) int(__ballot_sync(MASK, !(__VA_ARGS__)) == 0)

// CUDA's full mask means the whole wave, however wide.
KS_DEVICE unsigned long long ks_lanes(unsigned long long mask) {
  return mask == 0xffffffff ? ~0ull : mask;
}

// These take a shuffle for each lane.
template <class T, class Combine> KS_DEVICE T ks_reduce(uint64_t lanes, T value, Combine combine) {
  T result = __shfl(value, __builtin_ctzll(lanes));
  while (lanes &= lanes - 1) result = combine(result, __shfl(value, __builtin_ctzll(lanes)));
  return result;
}

#define KS_REDUCE(MASK, VALUE, RESULT) \
  ks_reduce(__ballot_sync(MASK, true), +(VALUE), [](auto ks_a, auto ks_b) { return RESULT; })
#define __reduce_add_sync(MASK, VALUE) KS_REDUCE(MASK, VALUE, ks_a + ks_b)
#define __reduce_min_sync(MASK, VALUE) KS_REDUCE(MASK, VALUE, ks_a < ks_b ? ks_a : ks_b)
#define __reduce_max_sync(MASK, VALUE) KS_REDUCE(MASK, VALUE, ks_a < ks_b ? ks_b : ks_a)

#define atomicAdd_block atomicAdd
#define atomicAdd_system atomicAdd

// Cache hints are dropped. hiprtc has some of these, for some types.
template <class T> KS_DEVICE T __ldg(const T* from) { return *from; }
template <class T> KS_DEVICE T __ldca(const T* from) { return *from; }
template <class T> KS_DEVICE T __ldcg(const T* from) { return *from; }
template <class T> KS_DEVICE T __ldcs(const T* from) { return *from; }
template <class T, class U> KS_DEVICE void __stcg(T* to, U value) { *to = value; }
template <class T, class U> KS_DEVICE void __stcs(T* to, U value) { *to = value; }
