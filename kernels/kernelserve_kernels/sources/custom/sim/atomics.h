// Atomic operations and fences. As templates, these give way to a source's own overloads.

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }

template <class T> ks_sim_Word ks_word_of(T value) {
  static_assert(sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8, "no GPU has such an atomic");
  ks_sim_Word word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  return word;
}

template <class T> T ks_value_of(ks_sim_Word word) {
  T value;
  __builtin_memcpy(static_cast<void*>(&value), &word, sizeof value);
  return value;
}

template <class T> T atomicCAS(T* at, ks_exactly<T> expected, ks_exactly<T> next) {
  return ks_value_of<T>(
      ks_sim_compare_and_swap(at, sizeof(T), ks_word_of(expected), ks_word_of(next)));
}

template <class T, class Update> T ks_atomic(T* at, Update update) {
  // Adding nothing reads the value, and counts as an atomic access in the search for races.
  for (ks_sim_Word old = ks_sim_atomic_add(at, sizeof(T), 0), seen;; old = seen) {
    seen = ks_sim_compare_and_swap(at, sizeof(T), old, ks_word_of<T>(update(ks_value_of<T>(old))));
    if (seen == old) return ks_value_of<T>(old);
  }
}

#define KS_ATOMIC(NAME, NEXT)                              \
  template <class T> T NAME(T* at, ks_exactly<T> value) {  \
    return ks_atomic(at, [=](T old) { return NEXT; });     \
  }
KS_ATOMIC(atomicAdd, old + value)
KS_ATOMIC(atomicSub, old - value)
KS_ATOMIC(atomicExch, value)
KS_ATOMIC(atomicMin, value < old ? value : old)
KS_ATOMIC(atomicMax, value > old ? value : old)
KS_ATOMIC(atomicAnd, old & value)
KS_ATOMIC(atomicOr, old | value)
KS_ATOMIC(atomicXor, old ^ value)
KS_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
KS_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)

#define __atomic_load_n(AT, ORDER) (*(AT))
#define __atomic_store_n(AT, VALUE, ORDER) void(atomicExch(AT, VALUE))
#define __atomic_fetch_add(AT, VALUE, ORDER) atomicAdd(AT, VALUE)
#define unsafeAtomicAdd atomicAdd
