// A GPU's half of `block.h`.
#pragma once
#include "gpu/prelude.h"

#define KS_KERNEL(run_block)                                                 \
  extern "C" __global__ void __launch_bounds__(THREADS) kernel(Args args) { \
    run_block(args, u32(args.first_block) + blockIdx.x);                     \
  }
#define KS_INLINED KS_INLINE
#define KS_SHARED __shared__
#define KS_BARRIER() __syncthreads()

constexpr int LANES = 1, BATCH = 8;
template <class T> using Group = T;
using Slots = u32;

// Opaque, or AMD's compiler would keep each test of it in scalar registers, and run out of them.
KS_FN int thread() {
  u32 number = threadIdx.x;
  make_opaque(number);
  return number % THREADS;
}

template <class T> KS_FN T splat(T x) { return x; }
template <class Function> KS_FN Value each_lane(Value x, Function function) { return function(x); }
KS_FN Value read_group(const X* from, i64, int) { return convert<Value>(*from); }

// `team` neighbouring threads share the run. They start at the aligned pack that holds its first
// element, and only the batches that cross one of its ends are read element by element.
template <class SlotsOf>
KS_FN void count_slots(const X* run, int length, int team, u32* counters, u32 limit,
                       SlotsOf slots_of) {
  constexpr int N = smaller<int>(16 / sizeof(X), BATCH);
  const int start = (thread() & (team - 1)) * N - int(u64(run) / sizeof(X) % N);
  KS_ROLLED for (int first = start; larger(first, 0) < length; first += BATCH * team) {
    const auto place = [&](int i) { return first + i / N * N * team + i % N; };
    Value values[BATCH];
    if (first >= 0 && place(BATCH - 1) < length) {
      KS_UNROLL for (int i = 0; i < BATCH; i += N) {
        const auto pack = load<N>(run + place(i));
        KS_UNROLL for (int j = 0; j < N; ++j) values[i + j] = convert<Value>(pack[j]);
      }
    } else {
      KS_UNROLL for (int i = 0; i < BATCH; ++i) {
        const bool exists = u32(place(i)) < u32(length);
        const Value value = convert<Value>(run[exists ? place(i) : 0]);
        values[i] = exists ? value : not_a_number<Value>();
      }
    }
    Slots slots[BATCH];
    slots_of(values, slots);
    KS_UNROLL for (int i = 0; i < BATCH; ++i) {
      if (slots[i] < limit) atomicAdd(counters + slots[i], 1u);
    }
  }
}

template <class T> KS_FN void sum_in_wave(T own, T& earlier, T& all) {
  earlier = 0, all = own;
  KS_UNROLL for (int distance = 1; distance < WAVE; distance *= 2) {
    const T other = shuffle_xor(all, distance);
    if (thread() & distance) earlier += other;
    all += other;
  }
}
