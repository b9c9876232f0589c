// Walks over axes that several operands share.
#pragma once
#include "cpu/vectors.h"

// An offset, or a stride, for each operand.
template <int OPERANDS> struct Offsets {
  i64 of[OPERANDS];

  KS_INLINE Offsets moved(const Offsets& strides, i64 steps) const {
    Offsets result;
#pragma GCC unroll 8
    for (int operand = 0; operand < OPERANDS; ++operand)
      result.of[operand] = of[operand] + strides.of[operand] * steps;
    return result;
  }

  KS_INLINE Offsets operator+(const Offsets& other) const { return moved(other, 1); }
  KS_INLINE void operator+=(const Offsets& other) { *this = moved(other, 1); }
  friend KS_INLINE Offsets operator*(i64 steps, Offsets each) { return Offsets{}.moved(each, steps); }
};

template <int OPERANDS> struct Axis {
  i64 length;
  Offsets<OPERANDS> strides;
};

// At least one axis. Positions count over them in row-major order.
template <int OPERANDS> struct Axes {
  const Axis<OPERANDS>* first;
  i64 rank;

  KS_INLINE const Axis<OPERANDS>& last() const { return first[rank - 1]; }

  KS_INLINE Offsets<OPERANDS> locate(i64 position, Offsets<OPERANDS> origin = {}) const {
    return rank == 1 ? origin.moved(first->strides, position) : divide(position, origin);
  }

  KS_OUTLINE Offsets<OPERANDS> divide(i64 position, Offsets<OPERANDS> origin) const {
    for (i64 axis = rank - 1; axis > 0; --axis) {
      origin = origin.moved(first[axis].strides, position % first[axis].length);
      position /= first[axis].length;
    }
    return origin.moved(first->strides, position);
  }

  // Calls `visit(offsets, position, count)` for each stretch of the last axis in [begin, end).
  template <class Visit>
  KS_INLINE void each_run(Offsets<OPERANDS> origin, i64 begin, i64 end, Visit visit) const {
    if (begin >= end) return;
    const i64 length = last().length;
    const Axes outer{first, rank - 1};
    i64 run = begin < length ? 0 : begin / length, skipped = begin - run * length;
    i64 neighbours = 0;  // the runs that follow at an even stride, and so need no division
    Offsets<OPERANDS> start = origin;
    for (; begin < end; ++run, skipped = 0) {
      if (neighbours-- > 0) {
        start = start.moved(outer.last().strides, 1);
      } else if (rank > 1) {
        start = outer.divide(run, origin);
        neighbours = outer.last().length - 1 - run % outer.last().length;
      }
      const i64 count = smaller(length - skipped, end - begin);
      visit(start.moved(last().strides, skipped), begin, count);
      begin += count;
    }
  }
};

KS_INLINE i64 divide_up(i64 total, i64 each) { return (total + each - 1) / each; }
