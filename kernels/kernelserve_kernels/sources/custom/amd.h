// What hiprtc lacks, apart from CUDA's spellings.

// ROCm 7's own is no constant. This is a macro for a name, so that a source may still declare its
// own in a function.
#if defined(__GFX9__)
constexpr int ks_warp_size = 64;
#else
constexpr int ks_warp_size = 32;
#endif
#define warpSize ks_warp_size

#define assert(...) \
  ((__VA_ARGS__) ? void() : __assert_fail(#__VA_ARGS__, __FILE__, __LINE__, __func__))
#define __trap() __builtin_trap()
#define __activemask() __ballot(1)
#define __syncwarp(...) ks_sync_wave()

// Sources written for CUDA define some of these themselves, which hiprtc's own would not allow.
#define KS_REPLACEABLE(NAME) \
  template <class T> KS_DEVICE T ks_##NAME(T* at, ks_exactly<T> value) { return NAME(at, value); }
KS_REPLACEABLE(atomicAdd) KS_REPLACEABLE(atomicMin) KS_REPLACEABLE(atomicMax)
#define atomicAdd ks_atomicAdd
#define atomicMin ks_atomicMin
#define atomicMax ks_atomicMax
#define min ks_min
#define max ks_max

KS_DEVICE void ks_sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
