// What a pass reads and writes. Each device has its own `Operand`.
// Parameters: Post, and the operands X, Dy, Gamma, Addend and Result.
#pragma once

struct Tensors {
  X x;
  Dy dy;
  Gamma gamma;
  Addend addend;
  Result result;
  Post post;
};
