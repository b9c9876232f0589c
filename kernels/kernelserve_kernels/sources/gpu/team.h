// Threads of a block that work on one slice together.
// Parameters: WAVE, BLOCK.
#pragma once
#include "gpu/prelude.h"
#include "parameters.h"

template <class T, int COUNT> static KS_FN T* shared_slots() {
  __shared__ T slots[COUNT];
  return slots;
}

template <class S> KS_FN S merged(S a, S b) {
  a.merge(b);
  return a;
}

// SIZE threads, a power of two, whose numbers are STRIDE apart: either neighbours, or one in every
// BLOCK / SIZE. Every thread of the block must make the same calls.
template <int SIZE, int STRIDE> struct Team {
  static constexpr int MEMBERS = SIZE, COUNT = BLOCK / SIZE;
  // Members in one wave form a squad, and meet by shuffles. Squads meet in shared memory.
  static constexpr int SQUAD = WAVE % STRIDE ? 1 : SIZE * STRIDE < WAVE ? SIZE : WAVE / STRIDE;
  static constexpr int SQUADS = SIZE / SQUAD;

  static KS_FN int index() { return STRIDE == 1 ? threadIdx.x / SIZE : threadIdx.x % STRIDE; }
  static KS_FN int rank() { return threadIdx.x / STRIDE % SIZE; }

  // Combines each of the members' values in a fixed order. All members get the results, or with
  // TO_ALL false only the first.
  template <bool TO_ALL = true, class T, int N, class Combine>
  static KS_FN void reduce(Array<T, N>& values, Combine combine) {
    KS_UNROLL for (int i = 0; i < N; ++i) values[i] = butterfly<SQUAD>(values[i], combine);
    if constexpr (SQUADS > 1) {
      constexpr int SLOTS = SQUADS * COUNT, SHARED_BYTES = 8192;
      constexpr int BATCH = smaller(N, larger(1, SHARED_BYTES / int(SLOTS * sizeof(T))));
      T* slots = shared_slots<T, BATCH * SLOTS>() + index();
      KS_UNROLL for (int first = 0; first < N; first += BATCH) {
        const int count = smaller(BATCH, N - first);
        __syncthreads();  // the slots' last readers are done
        if (rank() % SQUAD == 0) {
          KS_UNROLL for (int i = 0; i < count; ++i) {
            slots[i * SLOTS + rank() / SQUAD * COUNT] = values[first + i];
          }
        }
        __syncthreads();
        if constexpr (TO_ALL && N > 1 && SQUADS > larger(SQUAD, 2)) {
          // Each member would read every slot. So they share out the values, and meet once more.
          KS_ROLLED for (int i = rank(); i < count; i += SIZE) {
            slots[i * SLOTS] = in_sequence(slots + i * SLOTS, combine);
          }
          __syncthreads();
          KS_UNROLL for (int i = 0; i < count; ++i) values[first + i] = slots[i * SLOTS];
        } else {
          KS_UNROLL for (int i = 0; i < count; ++i) {
            gather<TO_ALL>(values[first + i], slots + i * SLOTS, combine);
          }
        }
      }
    }
  }

  // Whether any team that shares this one's barriers votes yes. A team's members must vote alike.
  static KS_FN bool any(bool vote) {
    if constexpr (SIZE == 1 || COUNT == 1) return vote;
    else if constexpr (SQUADS == 1) return any_in_wave(vote);
    else return __syncthreads_or(vote);
  }

 private:
  template <int LANES, class T, class Combine> static KS_FN T butterfly(T value, Combine combine) {
    KS_UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
      value = combine(value, shuffle_xor(value, distance * STRIDE));
    }
    return value;
  }

  template <bool TO_ALL, class T, class Combine>
  static KS_FN void gather(T& value, const T* slots, Combine combine) {
    if constexpr (SQUADS > 4 && SQUADS <= SQUAD) {
      value = butterfly<SQUADS>(slots[rank() % SQUADS * COUNT], combine);
    } else if (TO_ALL || rank() == 0) {
      value = in_sequence(slots, combine);
    }
  }

  template <class T, class Combine> static KS_FN T in_sequence(const T* slots, Combine combine) {
    T value = slots[0];
    for (int squad = 1; squad < SQUADS; ++squad) value = combine(value, slots[squad * COUNT]);
    return value;
  }
};
