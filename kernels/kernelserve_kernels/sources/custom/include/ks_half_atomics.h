// `atomicAdd` of half types and their pairs for hiprtc, by swapping the word that holds the value.
#pragma once

template <class T> KS_DEVICE T ks_add_within_word(T* at, T amount) {
  const size_t offset = size_t(at) % 4;
  unsigned* const word = reinterpret_cast<unsigned*>(reinterpret_cast<char*>(at) - offset);
  for (unsigned old = *word, seen;; old = seen) {
    T values[4 / sizeof(T)];
    __builtin_memcpy(static_cast<void*>(values), &old, 4);
    const T before = values[offset / sizeof(T)];
    values[offset / sizeof(T)] = before + amount;
    unsigned next;
    __builtin_memcpy(&next, values, 4);
    if ((seen = atomicCAS(word, old, next)) == old) return before;
  }
}

#define KS_ATOMIC_ADD(T)                                           \
  template <class = void> KS_DEVICE T atomicAdd(T* at, T amount) { \
    return ks_add_within_word(at, amount);                         \
  }
