// What every GPU kernel starts from. All that differs between hiprtc, NVRTC and the simulator is
// declared here, and defined by one file of `vendors/`.
#pragma once
#include "common/numbers.h"

template <class T, int N> struct Array {
  T items[N];
  KS_FN T& operator[](int i) { return items[i]; }
  KS_FN const T& operator[](int i) const { return items[i]; }
};

// The word of the lane whose number differs by `mask`, a power of two that the compiler knows.
// Every lane of the wave must call these.
KS_FN u32 shuffle_word(u32 word, int mask);
KS_FN bool any_in_wave(bool vote);

// An optimization barrier for one word. The compiler must compute the word by this point, and
// cannot reuse anything that it had derived from it.
template <class Word> KS_FN void make_opaque(Word& word);

// Any value: the cheapest start for a variable that a conditional load may fill.
template <class T> KS_FN T unspecified();

// Waits here for the loads that fill `value`. If only some paths wait for a load, AMD's compiler
// waits again before it reuses the register, and so for whatever else is in flight by then.
template <class T> KS_FN void wait_for(const T& value);

// Tells the compiler that every lane has the same value.
KS_FN int uniform(int value);

// Reads through the result happen no earlier than this call. `field` lies OFFSET bytes into `Args`.
template <int OFFSET, class T> KS_FN const T& reload_argument(const T& field);

// Keeps an address in device memory from being computed again for each conditional access.
template <class T> KS_FN T* computed_once(T* address);

// A hint to fetch bytes into the last-level cache.
KS_FN void prefetch(const void* from, int bytes);

// The hardware's exponential is within 1e-5 for results above 1e-30, which is what softmax needs.
KS_FN f32 exponential(f32 x);

// Two values rounded to the 16-bit float type T, in one word.
template <class T> KS_FN u32 narrow_pair(f32 low, f32 high);

// One access to device memory. STREAM, for 16 bytes only, asks the caches not to keep the line.
template <bool STREAM, class T> KS_FN T read_memory(const T* from);
template <bool STREAM, class T> KS_FN void write_memory(T* to, T value);

// A vendor also defines:
//   KS_BOUNDS(THREADS, REGISTERS)  the launch bounds of a kernel that needs so many registers
//   STREAMS_COPIES                 whether a kernel that writes as much as it reads streams both
//   SPARE_REGISTERS                how many a thread may fill with loads that it needs only later
//   HAS_SCALAR_REGISTERS           whether large constants take up a wave's few shared registers
#if defined(__HIP_DEVICE_COMPILE__)
#include "gpu/vendors/amd.h"
#elif defined(__CUDA_ARCH__)
#include "gpu/vendors/nvidia.h"
#else
#include "gpu/vendors/sim.h"
#endif

#ifndef KS_SIM
#define KS_INLINE __attribute__((always_inline))
#define KS_ROLLED _Pragma("unroll 1")
#define KS_UNROLL_BY_4 _Pragma("unroll 4")
KS_FN u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }
KS_FN f64 exponential(f64 x) { return exp(x); }
KS_FN f32 logarithm(f32 x) { return logf(x); }
KS_FN f64 logarithm(f64 x) { return log(x); }
KS_FN f32 inverse_root(f32 x) { return rsqrtf(x); }
KS_FN f64 inverse_root(f64 x) { return rsqrt(x); }
#endif

// These skip NaN.
KS_FN f32 maximum(f32 a, f32 b) { return KS_LIBM(fmaxf)(a, b); }
KS_FN f64 maximum(f64 a, f64 b) { return KS_LIBM(fmax)(a, b); }

template <class T> KS_FN T shuffle_xor(T value, int mask) {
  constexpr int WORDS = sizeof(T) / 4;
  auto words = bit_cast<Array<u32, WORDS>>(value);
  KS_UNROLL for (int i = 0; i < WORDS; ++i) words[i] = shuffle_word(words[i], mask);
  return bit_cast<T>(words);
}

// N neighbouring elements, which move in accesses of up to 16 bytes. Small types stay packed in
// 32-bit words, so that a register holds several. Even one takes a word, or compilers would spend
// instructions on the rest of its register.
template <class T, int N> struct alignas(larger(smaller<int>(N * sizeof(T), 16), 4)) Pack {
  static constexpr int BYTES = N * sizeof(T), PER_WORD = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
  using Short = Choose<BYTES == 1, u8, u16>;  // what memory holds, if that is less than a word
  Choose<PER_WORD == 1, T, u32> words[larger(N / PER_WORD, 1)];

  template <class Bits> static KS_FN Pack of_bits(Bits bits) {
    if constexpr (BYTES < 4) return {bit_cast<Short>(bits)};
    else return bit_cast<Pack>(bits);
  }

  KS_FN T operator[](int i) const {
    if constexpr (PER_WORD == 1) return words[i];
    else if constexpr (PER_WORD == 2) return bit_cast<T>(u16(words[i / 2] >> i % 2 * 16));
    else return bit_cast<T>(u8(words[i / 4] >> i % 4 * 8));
  }

  // Each value is rounded to T.
  template <class From> static KS_FN Pack of(const Array<From, N>& values) {
    Pack pack;
    if constexpr (N > 1 && is_half<T>) {
      KS_UNROLL for (int i = 0; i < N / 2; ++i) {
        const From low = values[2 * i], high = values[2 * i + 1];
        if constexpr (is_same<From, f32>) pack.words[i] = narrow_pair<T>(low, high);
        else pack.words[i] = convert<T>(low).bits | u32(convert<T>(high).bits) << 16;
      }
    } else if constexpr (N > 1 && is_float8<T> && is_same<From, f32>) {
      Array<u16, N / 2> pairs;
      KS_UNROLL for (int i = 0; i < N / 2; ++i) {
        pairs[i] = round_pair_to_float8<T>(values[2 * i], values[2 * i + 1]);
      }
      pack = of_bits(pairs);
    } else {
      Array<T, N> narrowed;
      KS_UNROLL for (int i = 0; i < N; ++i) narrowed[i] = convert<T>(values[i]);
      pack = of_bits(narrowed);
    }
    return pack;
  }

  // Forces the pack into registers at this point, still packed: see `make_opaque`.
  KS_FN void materialize() {
    auto bits = bit_cast<Array<u32, sizeof(Pack) / 4>>(*this);
    KS_UNROLL for (u32& word : bits.items) make_opaque(word);
    *this = bit_cast<Pack>(bits);
  }
};

// ONCE says that a wave's access covers whole cache lines, which the kernel will not need again.
// `from` is aligned to the pack's bytes, and nothing writes it while the kernel runs.
template <int N, bool ONCE = false, class T> KS_FN Pack<T, N> load(const T* from) {
  using Loaded = Pack<T, N>;
  using Stored = Choose<(Loaded::BYTES < 4), typename Loaded::Short, Loaded>;
  return Loaded::of_bits(read_memory<ONCE && Loaded::BYTES == 16>((const Stored*)from));
}

template <bool ONCE = false, int N, class T> KS_FN void store(T* to, Pack<T, N> pack) {
  using Short = typename Pack<T, N>::Short;
  if constexpr (N * sizeof(T) < 4) write_memory<false>((Short*)to, Short(pack.words[0]));
  else write_memory<ONCE && sizeof pack == 16>((Pack<T, N>*)to, pack);
}
