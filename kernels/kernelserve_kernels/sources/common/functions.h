// Device functions, and chains of them.
#pragma once
#include "common/numbers.h"

// A field of a kernel's `Args`. Each step has one constant, which most ignore.
template <bool FAST, class... Steps> struct Chain {
  static constexpr int length = sizeof...(Steps);
  f64 constants[length + 1];

  template <class T> KS_FN T operator()(T x) const {
    [[maybe_unused]] int step = 0;
    ((x = Steps::template apply<FAST>(x, constants[step++])), ...);
    return x;
  }
};
