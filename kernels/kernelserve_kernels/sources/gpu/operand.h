// A tensor seen as M kept by K reduced elements.
#pragma once
#include "gpu/layout.h"

constexpr int ALONG_M = 0, ALONG_K = 1;

// It is accessed in vectors of SIZE elements along DIM. The planner ensures that each vector is
// aligned, and lies wholly inside the tensor or wholly outside.
template <class T, class RowLayout, class ColumnLayout, int DIM, int SIZE> struct Operand {
  using Element = T;
  static constexpr bool PRESENT = true;
  static constexpr int HEIGHT = DIM == ALONG_M ? SIZE : 1, WIDTH = DIM == ALONG_K ? SIZE : 1;
  // A vector that is broadcast from one element takes one load of it.
  static constexpr int LOADED = Choose<DIM == ALONG_M, RowLayout, ColumnLayout>::step ? SIZE : 1;
  static constexpr bool LINEAR = ColumnLayout::rank == 1;
  static constexpr bool SAME_IN_EVERY_ROW = is_same<RowLayout, Layout<1, 0>>;

  T* data;
  RowLayout rows;
  ColumnLayout columns;

  KS_FN T* at(i64 row, i64 column) const {
    return data + rows.offset(row) + columns.offset(column);
  }
};

struct Absent : Operand<f32, Layout<1, 0>, Layout<1, 0>, ALONG_K, 1> {
  static constexpr bool PRESENT = false;
};
