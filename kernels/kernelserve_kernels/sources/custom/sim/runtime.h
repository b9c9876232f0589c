// HIP's device runtime, for a host compiler.
#include "sim/calls.h"

// Each kernel is exported. With its calls inlined, the order of its code is that of its work.
#define __global__ __attribute__((__visibility__("default"), __used__, noinline, __flatten__))
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __forceinline__
#define __noinline__
#define __launch_bounds__(...)
#define __align__(BYTES) __attribute__((__aligned__(BYTES)))
// A block runs on one host thread, and a kernel has no other thread-local data.
#define __shared__ thread_local

#include "custom/sim/math.h"

extern "C" void* memcpy(void*, const void*, size_t) noexcept;
extern "C" void* memset(void*, int, size_t) noexcept;

// From here on, a function that is declared and never defined does not link.
#pragma GCC visibility push(hidden)

#include "custom/sim/vectors.h"
#include "custom/sim/intrinsics.h"
#include "custom/sim/atomics.h"
#include "custom/sim/launch.h"
#include "custom/sim/waves.h"

#define printf ks_sim_printf
#define __trap() ks_sim_trap(__LINE__, "trap")
#define __builtin_trap() __trap()
#define assert(...) \
  ((__VA_ARGS__) ? void() : ks_sim_trap(__LINE__, "failed assert(" #__VA_ARGS__ ")"))
[[noreturn]] inline void abort(int line = __builtin_LINE()) { ks_sim_trap(line, "abort"); }

#define __builtin_nontemporal_load(FROM) (*(FROM))
#define __builtin_nontemporal_store(VALUE, TO) void(*(TO) = (VALUE))
#define __builtin_assume(...) void()
#define asm _Pragma("GCC warning \"the simulator cannot run a GPU's inline assembly\"") __asm__
