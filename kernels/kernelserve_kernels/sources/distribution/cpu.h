// The CPU's half of `block.h`.
#pragma once
#include "cpu/memory.h"

#define KS_KERNEL(run_block)                          \
  extern "C" void kernel(const Args* args, i64 task) { \
    run_block(*args, u32(args->first_block + task));   \
  }
#define KS_INLINED KS_LAMBDA
#define KS_ROLLED
#define KS_SHARED
#define KS_BARRIER()
#undef KS_FN
#define KS_FN KS_INLINE
#undef KS_UNROLL
#define KS_UNROLL _Pragma("GCC unroll 8")

constexpr int LANES = VECTOR_BYTES / sizeof(Value), BATCH = smaller(64 / LANES, 8);
template <class T> using Group = Vec<T, LANES>;
using Slots = Group<Bits>;

KS_FN int thread() { return 0; }
template <int OFFSET, class T> KS_FN const T& reload_argument(const T& field) { return field; }
KS_FN void atomicAdd(u64* total, u64 more) { __atomic_fetch_add(total, more, __ATOMIC_RELAXED); }

KS_FN Group<Value> read_group(const X* from, i64 stride, int count) {
  if (stride == 1) return load<Group<Value>>(from, count);
  return load<Group<Value>, ANY_STEP>(from, count, stride);
}

// A bit for each lane of a comparison.
template <class Mask> KS_FN u64 lane_bits(Mask mask) {
#if defined(__AVX512DQ__)
  if constexpr (sizeof mask == 64) {
    if constexpr (LANES == 16) return __builtin_ia32_cvtd2mask512(Vec<i32, 16>(mask));
    else return __builtin_ia32_cvtq2mask512(Vec<i64, 8>(mask));
  }
#endif
#if defined(__AVX2__)
  if constexpr (sizeof mask == 32) {
    if constexpr (LANES == 8) return __builtin_ia32_movmskps256(Vec<f32, 8>(mask));
    else return __builtin_ia32_movmskpd256(Vec<f64, 4>(mask));
  }
#endif
  u64 all = 0;
  KS_UNROLL for (int lane = 0; lane < LANES; ++lane) all |= mask[lane] & 1 << lane;
  return all;
}

template <class SlotsOf>
KS_FN void count_slots(const X* run, int length, int, u32* counters, u32 limit, SlotsOf slots_of) {
  using V = Group<Value>;
  for (int first = 0; first < length; first += BATCH * LANES) {
    V values[BATCH];
    u64 wanted = 0, exists = ~0ull;
    if (length - first >= BATCH * LANES) {
      KS_UNROLL for (int i = 0; i < BATCH; ++i) {
        prefetch(run + first + i * LANES, PAGE_BYTES / 2);
        values[i] = load<V>(run + first + i * LANES);
      }
    } else {
      exists = (1ull << (length - first)) - 1;
      KS_UNROLL for (int i = 0, at = first; i < BATCH; ++i, at += LANES) {
        values[i] = at < length ? load<V>(run + at, smaller(length - at, LANES)) : V{};
      }
    }
    Slots slots[BATCH];
    slots_of(values, slots);
    KS_UNROLL for (int i = 0; i < BATCH; ++i) wanted |= lane_bits(slots[i] < limit) << i * LANES;
    if (!(wanted &= exists)) continue;

    // Increments of one counter wait for each other, so those like the first are added at once.
    const Bits* listed = reinterpret_cast<const Bits*>(slots);
    const Bits common = listed[__builtin_ctzll(wanted)];
    u64 alike = 0;
    KS_UNROLL for (int i = 0; i < BATCH; ++i) alike |= lane_bits(slots[i] == common) << i * LANES;
    counters[common] += __builtin_popcountll(alike & wanted);
    for (wanted &= ~alike; wanted; wanted &= wanted - 1) ++counters[listed[__builtin_ctzll(wanted)]];
  }
}

template <class T> KS_FN void sum_in_wave(T own, T& earlier, T& all) { earlier = 0, all = own; }
