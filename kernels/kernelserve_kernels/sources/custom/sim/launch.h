// What a launch gives a kernel: its parameters, its place in the grid and dynamic shared memory.

inline uint3 ks_coordinates(unsigned at, ks_sim_Extent of) {
  return {at % of.x, at / of.x % of.y, at / of.x / of.y};
}

inline uint3 ks_thread() { return ks_coordinates(ks_sim_place().thread, ks_sim_block_extent()); }
inline uint3 ks_block() { return ks_coordinates(ks_sim_place().block, ks_sim_grid_extent()); }
inline dim3 ks_dim3(ks_sim_Extent extent) { return {extent.x, extent.y, extent.z}; }

#define threadIdx ks_thread()
#define blockIdx ks_block()
#define blockDim ks_dim3(ks_sim_block_extent())
#define gridDim ks_dim3(ks_sim_grid_extent())

// One binary serves both wave sizes. The name is for the error of a source that needs a constant.
#define warpSize ks_warpSize_is_not_a_constant_on_the_simulator
static int warpSize;

// `declarations.py` turns `extern __shared__` into a pointer to this, or at file scope an alias.
#define KS_DYNAMIC_LABEL __asm__("ks_dynamic_shared")
#define HIP_DYNAMIC_SHARED(TYPE, NAME) TYPE* const NAME = ks_DynamicShared();
alignas(128) __thread char ks_dynamic_shared[KS_SIM_DYNAMIC_BYTES];

struct ks_DynamicShared {
  template <class T> operator T*() const { return reinterpret_cast<T*>(ks_dynamic_shared); }
};

#define KS_EXPORT extern "C" __attribute__((__visibility__("default")))

// The loader makes a thread's copy of the library's thread-local data when it is first asked for.
KS_EXPORT __attribute__((no_sanitize("kernel-address", "thread")))
void* ks_sim_prepare(int wave_size) {
  warpSize = wave_size;
  return ks_dynamic_shared;
}

template <class... Parameters> void ks_call(void (*kernel)(Parameters...), void* const* values) {
  // Braces are evaluated in order, and a call's arguments are not.
  struct Call {
    Call(void (*kernel)(Parameters...), const Parameters&... each) { kernel(each...); }
  };
  Call{kernel, *static_cast<const Parameters*>(*values++)...};
}

#define KS_ENTRY(NAME, ...) \
  KS_EXPORT void NAME(void* const* ks_values) { ks_call(__VA_ARGS__, ks_values); }
