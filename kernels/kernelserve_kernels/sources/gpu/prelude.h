// All that differs between hiprtc, NVRTC and the simulator, which speaks HIP.
#pragma once
#include "common/numbers.h"

template <class T, int N> struct Array {
  T items[N];
  KS_FN T& operator[](int i) { return items[i]; }
  KS_FN const T& operator[](int i) const { return items[i]; }
};

#ifdef __CUDA_ARCH__
KS_FN u32 shuffle_word(u32 word, int mask) { return __shfl_xor_sync(~0u, word, mask); }
KS_FN bool any_in_wave(bool vote) { return __any_sync(~0u, vote); }
#else
KS_FN u32 shuffle_word(u32 word, int mask) { return __shfl_xor(word, mask); }
KS_FN bool any_in_wave(bool vote) { return __any(vote); }
#endif

// The value of the lane whose number differs by `mask`. Every lane of the wave must call it.
template <class T> KS_FN T shuffle_xor(T value, int mask) {
  constexpr int WORDS = sizeof(T) / 4;
  auto words = bit_cast<Array<u32, WORDS>>(value);
  KS_UNROLL for (int i = 0; i < WORDS; ++i) words[i] = shuffle_word(words[i], mask);
  return bit_cast<T>(words);
}

#ifdef KS_SIM
#define KS_INLINE
#define KS_ROLLED
#define KS_UNROLL_BY_4
KS_FN u64 multiply_high(u64 a, u64 b) { return u64(static_cast<unsigned __int128>(a) * b >> 64); }
KS_FN f32 exponential(f32 x) { return __builtin_expf(x); }
KS_FN f64 exponential(f64 x) { return __builtin_exp(x); }
KS_FN f32 logarithm(f32 x) { return __builtin_logf(x); }
KS_FN f64 logarithm(f64 x) { return __builtin_log(x); }
KS_FN f32 inverse_root(f32 x) { return 1 / square_root(x); }
KS_FN f64 inverse_root(f64 x) { return 1 / square_root(x); }
#else
#define KS_INLINE __attribute__((always_inline))
#define KS_ROLLED _Pragma("unroll 1")
#define KS_UNROLL_BY_4 _Pragma("unroll 4")
KS_FN u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }
// The hardware's exponential is within 1e-5 for results above 1e-30, which is what softmax needs.
KS_FN f32 exponential(f32 x) { return __expf(x); }
KS_FN f64 exponential(f64 x) { return exp(x); }
KS_FN f32 logarithm(f32 x) { return logf(x); }
KS_FN f64 logarithm(f64 x) { return log(x); }
KS_FN f32 inverse_root(f32 x) { return rsqrtf(x); }
KS_FN f64 inverse_root(f64 x) { return rsqrt(x); }
#endif

// These skip NaN.
KS_FN f32 maximum(f32 a, f32 b) { return KS_LIBM(fmaxf)(a, b); }
KS_FN f64 maximum(f64 a, f64 b) { return KS_LIBM(fmax)(a, b); }

// An optimization barrier for one word. The compiler must compute the word by this point, and
// cannot reuse anything that it had derived from it.
template <class Word> KS_FN void make_opaque([[maybe_unused]] Word& word) {
#if defined(__CUDA_ARCH__)
  asm volatile("" : "+r"(word));
#elif defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(word));
#endif
}

// Tells AMD's compiler that every lane has the same value, so that it can use a scalar register.
KS_FN int uniform(int value) {
#ifdef __HIP_DEVICE_COMPILE__
  return __builtin_amdgcn_readfirstlane(value);
#else
  return value;
#endif
}

// Saves scalar registers on AMD, whose compiler loads every argument on entry and holds it to the
// end. Reads through the result happen no earlier than this call. `first` must start the arguments.
template <class T> KS_FN const T& reload_arguments([[maybe_unused]] const T& first) {
#ifdef __HIP_DEVICE_COMPILE__
  auto start = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(start));
  return *(const T*)start;  // only this kind of cast may change the address space
#else
  return first;
#endif
}

// Stops NVRTC from computing an address in device memory again for each conditional access.
template <class T> KS_FN T* computed_once(T* address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// A hint to fetch bytes into the last-level cache, where the hardware has a way to take it.
KS_FN void prefetch([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
               ::"l"(u64(from) & ~15ull), "r"(bytes & ~15));
#endif
}

// NVIDIA's register file is small, and its compiler spends registers freely unless it is told
// how many blocks should fit.
#ifdef __CUDA_ARCH__
#define KS_BOUNDS(THREADS, REGISTERS) \
  __launch_bounds__(THREADS, smaller(larger(65536 / (THREADS * REGISTERS), 1), 1024 / THREADS))
#else
#define KS_BOUNDS(THREADS, REGISTERS) __launch_bounds__(THREADS)
#endif

// Two values rounded to a 16-bit float type, in one word.
template <class T, class From> KS_FN u32 narrow_pair(From low, From high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (is_same<From, f32>) {
    u32 pair;
    if constexpr (is_same<T, f16>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }
#endif
  return convert<T>(low).bits | u32(convert<T>(high).bits) << 16;
}

// N neighbouring elements, which move in accesses of up to 16 bytes. Small types stay packed in
// 32-bit words, so that a register holds several.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  static constexpr int PER_WORD = sizeof(T) < 4 && N * sizeof(T) >= 4 ? 4 / sizeof(T) : 1;
  Choose<PER_WORD == 1, T, u32> words[N / PER_WORD];

  KS_FN T operator[](int i) const {
    if constexpr (PER_WORD == 1) return words[i];
    else if constexpr (PER_WORD == 2) return bit_cast<T>(u16(words[i / 2] >> i % 2 * 16));
    else return T(words[i / 4] >> i % 4 * 8);
  }

  // Each value is rounded to T.
  template <class From> static KS_FN Pack of(const Array<From, N>& values) {
    Pack pack;
    if constexpr (PER_WORD == 2 && is_half<T>) {
      KS_UNROLL for (int i = 0; i < N / 2; ++i) {
        pack.words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    } else {
      Array<T, N> narrowed;
      KS_UNROLL for (int i = 0; i < N; ++i) narrowed[i] = convert<T>(values[i]);
      pack = bit_cast<Pack>(narrowed);
    }
    return pack;
  }

  // Forces the pack into registers at this point, still packed: see `make_opaque`.
  KS_FN void materialize() {
    if constexpr (sizeof(Pack) == 2) {
      u32 word = bit_cast<u16>(*this);
      make_opaque(word);
      *this = bit_cast<Pack>(u16(word));
    } else {
      auto bits = bit_cast<Array<u32, sizeof(Pack) / 4>>(*this);
      KS_UNROLL for (int i = 0; i < int(sizeof(Pack) / 4); ++i) make_opaque(bits[i]);
      *this = bit_cast<Pack>(bits);
    }
  }
};

#ifdef __CUDA_ARCH__
template <int BYTES> using Access =
    Choose<BYTES == 1, u8, Choose<BYTES == 2, u16, Choose<BYTES == 4, u32,
    Choose<BYTES == 8, uint2, uint4>>>>;
#endif

// `from` is aligned as the pack is, and nothing writes it while the kernel runs.
template <int N, class T> KS_FN Pack<T, N> load(const T* from) {
#ifdef __CUDA_ARCH__
  using Piece = Access<sizeof(Pack<T, N>)>;
  constexpr int PIECES = sizeof(Pack<T, N>) / sizeof(Piece);
  Array<Piece, PIECES> pieces;
  KS_UNROLL for (int i = 0; i < PIECES; ++i) {
    pieces[i] = __ldg(reinterpret_cast<const Piece*>(from) + i);
  }
  return bit_cast<Pack<T, N>>(pieces);
#else
  // Binding a reference is where the simulator checks the alignment.
  const auto& pack = *reinterpret_cast<const Pack<T, N>*>(from);
  return pack;
#endif
}

// STREAM marks the cache line for early eviction. Use it if the rest of the line is not needed.
template <int N, bool STREAM, class T> KS_FN Pack<T, N> load_once(const T* from) {
#ifdef __CUDA_ARCH__
  if constexpr (STREAM && sizeof(Pack<T, N>) == 16) {
    return bit_cast<Pack<T, N>>(__ldcs(reinterpret_cast<const uint4*>(from)));
  }
#endif
  return load<N>(from);
}

template <int N, class T> KS_FN void store(T* to, Pack<T, N> pack) {
#ifdef __CUDA_ARCH__
  using Piece = Access<sizeof pack>;
  constexpr int PIECES = sizeof pack / sizeof(Piece);
  const auto pieces = bit_cast<Array<Piece, PIECES>>(pack);
  KS_UNROLL for (int i = 0; i < PIECES; ++i) reinterpret_cast<Piece*>(to)[i] = pieces[i];
#else
  auto& target = *reinterpret_cast<Pack<T, N>*>(to);
  target = pack;
#endif
}
