// Loads and stores that convert, for any stride and for the last few elements of a run.
#pragma once
#include "cpu/conversions.h"

constexpr int LINE_BYTES = 64, PAGE_BYTES = 4096;

// A STEP parameter is an operand's stride along the vector: 0, 1, or this for the run-time stride.
constexpr int ANY_STEP = 2;

template <int STEP> KS_INLINE i64 step_of(i64 stride) { return STEP == ANY_STEP ? stride : STEP; }

template <class T> KS_INLINE void prefetch(const T* address, i64 bytes_ahead = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(u64(address) + bytes_ahead));
}

// Passed as a count of lanes, to say at compile time that all of them are used.
struct Whole {};

template <class T, int N> KS_OUTLINE Stored<T, N> gather(const T* from, i64 stride, int count) {
  Stored<T, N> stored{};
  for (int lane = 0; lane < count; ++lane)
    stored[lane] = bit_cast<Element<Stored<T, N>>>(from[lane * stride]);
  return stored;
}

template <class V, int STEP = 1, class T>
KS_INLINE V load(const T* from, Whole = {}, i64 stride = 1) {
  using Raw = Stored<T, lanes<V>>;
  Raw stored;
#if defined(__AVX2__)
  if constexpr (is_same<T, bf16> && is_same<V, Vec<f32, 8>> && STEP == 1) {
    // One shuffle, where widening and shifting would be two or three operations.
    constexpr Vec<u32, 8> SPREAD = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                    0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
    V wide;
    asm("vbroadcasti128 %1, %0\n\tvpshufb %2, %0, %0"
        : "=&x"(wide)
        : "m"(*reinterpret_cast<const T(*)[8]>(from)), "x"(SPREAD));
    return wide;
  }
#endif
  if constexpr (STEP == 0) stored = splat<Raw>(bit_cast<Element<Raw>>(*from));
  else if constexpr (STEP == 1) __builtin_memcpy(&stored, from, sizeof stored);
  else stored = gather<T, lanes<V>>(from, stride, lanes<V>);
  return convert_lanes<Element<V>, T, lanes<V>>(stored);
}

// Lanes from `count` on hold anything. Reading past a run is safe within its last page.
template <class V, int STEP = 1, class T>
KS_INLINE V load(const T* from, int count, i64 stride = 1) {
  constexpr int N = lanes<V>;
  const bool fits_page = u64(from) % PAGE_BYTES <= PAGE_BYTES - N * sizeof(T);
  if (STEP == 0 || (STEP == 1 && __builtin_expect(fits_page, true))) return load<V, STEP>(from);
  return convert_lanes<Element<V>, T, N>(gather<T, N>(from, step_of<STEP>(stride), count));
}

// Loads vectors from a run of one operand. An absent one's STEP is 0, or it is never called.
template <class V, class T, int STEP, bool IS_PRESENT> struct RunLoader {
  const T* first;
  i64 stride;
  V constant;

  KS_INLINE RunLoader(const T* tensor, i64 offset, i64 stride, Element<V> if_absent = 0)
      : first(IS_PRESENT ? tensor + offset : nullptr), stride(stride),
        constant(splat<V>(if_absent)) {
    if constexpr (IS_PRESENT && STEP == 0) constant = load<V, STEP>(first);
  }

  template <class Count> KS_INLINE V operator()(i64 at, Count used) const {
    if constexpr (STEP == 0) return constant;
    else return load<V, STEP>(first + at * step_of<STEP>(stride), used, stride);
  }
};

template <class T, class V> KS_INLINE Stored<T, lanes<V>> stored_as(V x) {
  return convert_lanes<T, Element<V>, lanes<V>>(x);
}

template <class T, class V> KS_INLINE void store(T* to, V x) {
  const auto stored = stored_as<T>(x);
  __builtin_memcpy(to, &stored, sizeof stored);
}

// Writes `count` lanes and nothing else.
template <int STEP = 1, class T, class V>
KS_INLINE void store_first(T* to, V x, int count, i64 stride = 1) {
  if (STEP == 1 && count == lanes<V>) return store(to, x);
  T elements[lanes<V>];
  store(elements, x);
  if constexpr (STEP == 1) {
    int done = 0;
#pragma GCC unroll 4
    for (int piece = lanes<V> / 2; piece > 0; piece /= 2) {
      if (!(count & piece)) continue;
      __builtin_memcpy(to + done, elements + done, piece * sizeof(T));
      done += piece;
    }
  } else {
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes<V>; ++lane, to += stride) {
      if (lane == count) break;
      *to = elements[lane];
    }
  }
}

// A store to an aligned address that bypasses the caches, and so does not read the line first.
template <class Raw> KS_INLINE void stream(void* to, Raw stored) {
  [[maybe_unused]] auto& target = *static_cast<Raw*>(to);
#if defined(__AVX__)
  if constexpr (sizeof stored >= 16 && sizeof stored <= VECTOR_BYTES) {
    asm("vmovntps %1, %0" : "=m"(target) : "v"(stored));
    return;
  }
#elif defined(__SSE2__)
  if constexpr (sizeof stored == 16) {
    asm("movntps %1, %0" : "=m"(target) : "x"(stored));
    return;
  }
#endif
  __builtin_memcpy(to, &stored, sizeof stored);
}

// Makes streamed stores visible to other cores.
KS_INLINE void finish_streaming() {
#if defined(__SSE2__)
  asm volatile("sfence" ::: "memory");
#endif
}

// The elements that one store of results holds. Floats of 16 bits go two vectors at a time, because
// streaming a line in pieces, with arithmetic between them, is slower than not streaming it.
#if defined(__AVX2__)
template <class T, class V>
constexpr int STORE_LANES = (is_half<T> && is_same<V, Vec<f32>> ? 2 : 1) * lanes<V>;
#else
template <class T, class V> constexpr int STORE_LANES = lanes<V>;
#endif

template <class T, class V, int COUNT = STORE_LANES<T, V>, class Source>
KS_INLINE auto stored_from(i64 at, Source& vector_at) {
  const V first = vector_at(at, Whole{});
  if constexpr (COUNT == lanes<V>) return stored_as<T>(first);
  else return narrow_pair<T>(first, vector_at(at + lanes<V>, Whole{}));
}

// Writes `count` elements, taking `vector_at(first, lanes_used)` in ascending order.
template <class V, int STEP, bool STREAMING, class T, class Source>
KS_INLINE void write_run(T* to, i64 stride, i64 count, Source vector_at) {
  constexpr int N = lanes<V>;
  // Only whole lines are streamed: one that is written both ways costs several trips to memory.
  constexpr bool STREAMS = STREAMING && STEP == 1;
  constexpr u64 UNIT = STREAMS ? larger<int>(N, LINE_BYTES / sizeof(T)) : STORE_LANES<T, V>;
  const i64 body = STREAMS ? smaller<i64>(-u64(to) / sizeof(T) % UNIT, count) : 0;
  if (STREAMS && count % UNIT != 0) prefetch(to + 2 * count);  // the next run's last, shared line
  for (i64 at = 0; at < count;) {
    if (STEP == 1 && at == body) {
      for (const i64 end = at + (count - at) / UNIT * UNIT; at < end; at += STORE_LANES<T, V>) {
        const auto stored = stored_from<T, V>(at, vector_at);
        if constexpr (STREAMS) stream(to + at, stored);
        else __builtin_memcpy(to + at, &stored, sizeof stored);
      }
      if (at == count) break;
    }
    const int used = smaller<i64>(N, (at < body ? body : count) - at);
    store_first<STEP>(to + at * step_of<STEP>(stride), vector_at(at, used), used, stride);
    at += used;
  }
}

// The same for a few whole vectors, whose neighbours in memory complete their lines.
template <class V, int COUNT, bool STREAMING, class T, class Source>
KS_INLINE void write_vectors(T* to, Source vector_at) {
  constexpr int EACH = COUNT % STORE_LANES<T, V> == 0 ? STORE_LANES<T, V> : lanes<V>;
  const bool streams = STREAMING && u64(to) % (EACH * sizeof(T)) == 0;
#pragma GCC unroll 4
  for (int at = 0; at < COUNT; at += EACH) {
    const auto stored = stored_from<T, V, EACH>(at, vector_at);
    if (__builtin_expect(streams, STREAMING)) stream(to + at, stored);
    else __builtin_memcpy(to + at, &stored, sizeof stored);
  }
}
