// What the GPU's and the CPU's elementwise kernels share: y = tail(value) and
// sine = sin(value), where value = head(inputs...). With no functions, this is a gather, a copy or
// a fill, according to its input.
// Parameters: Inputs (a tuple of them), Value, Y, Head, Tail, HAS_SINE, FAST_SINE.
#pragma once
#include "common/functions.h"
#include "elementwise/inputs.h"
#include "parameters.h"

using X = decltype(Inputs::first)::Element;

struct Args {
  i64 first_block;
  Y* y;
  Y* sine;
  i64 size;
  Head head;
  Tail tail;
  Inputs inputs;
};

template <class T> KS_FN T sine_of(T x) {
  if constexpr (HAS_SINE) return functions::Sin::apply<FAST_SINE>(x);
  else return x;
}

KS_FN void map_element(const Args& args, i64 position, Value value) {
  args.y[position] = convert<Y>(args.tail(value));
  if (HAS_SINE) args.sine[position] = convert<Y>(sine_of(value));
}
