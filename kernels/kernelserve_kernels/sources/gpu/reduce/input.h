// The first pass's input.
// Parameters: X, Pre, Value (the type that `pre` computes in), Kept and Reduced (layouts).
#pragma once
#include "gpu/reduce/state.h"

struct Input {
  const X* x;
  Kept kept;
  Reduced reduced;
  Pre pre;

  KS_FN Acc value(X element) const { return convert<Acc>(pre(convert<Value>(element))); }
};
