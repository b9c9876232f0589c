// What the training kernels need of a GPU.
#pragma once
#include "common/functions.h"
#include "gpu/operand.h"

template <class T> KS_FN T exp_of_negative(T x) { return exponential(x); }
KS_FN bool all_lanes(bool vote) { return vote; }

#include "training/passes.h"
#include "gpu/team.h"
