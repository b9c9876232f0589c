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

// Cache hints are dropped. hiprtc has some of these, for some types.
template <class T> KS_DEVICE T __ldg(const T* from) { return *from; }
template <class T> KS_DEVICE T __ldca(const T* from) { return *from; }
template <class T> KS_DEVICE T __ldcg(const T* from) { return *from; }
template <class T> KS_DEVICE T __ldcs(const T* from) { return *from; }
template <class T, class U> KS_DEVICE void __stcg(T* to, U value) { *to = value; }
template <class T, class U> KS_DEVICE void __stcs(T* to, U value) { *to = value; }
