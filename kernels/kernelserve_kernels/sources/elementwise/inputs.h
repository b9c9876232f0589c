// Where an elementwise kernel gets the element for each row-major position of its output.
#pragma once
#include "common/numbers.h"

// Contiguous memory, aligned to 16 bytes.
template <class X> struct Dense {
  using Element = X;
  const X* data;

  KS_FN X operator[](i64 position) const { return data[position]; }
};

// Values spread evenly over [low, high), which depend on the seed and the position alone.
struct Noise {
  using Element = f32;
  u64 seed;
  f64 low, high;

  KS_FN f32 operator[](i64 position) const {
    u64 bits = seed + u64(position + 1) * 0x9e3779b97f4a7c15;  // SplitMix64
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return f32(low) + f32(high - low) * (f32(u32(bits >> 40)) * 0x1p-24f);
  }
};

// Consecutive positions of a view that lie evenly spaced in memory, or are all padding.
template <class X> struct Run {
  const X* next;  // null in padding
  i64 step, length;
  X fill;

  KS_FN X take() {
    --length;
    if (!next) return fill;
    const X value = *next;
    next += step;
    return value;
  }
};

// A view as a stack of stages. Each turns a row-major position in its own shape into a position in
// the next stage, and the last into a position in memory. `Index` holds any stage's size.
template <class X, class Index, int MAX_DEPTH, int MAX_RANK> struct Staged {
  using Element = X;
  struct Axis { i64 length, stride, begin, end; };  // outside [begin, end) is padding
  struct Stage {
    i64 rank;
    i64 offset;           // of the first element that is not padding
    u64 fill;             // in the low bytes
    Axis axes[MAX_RANK];  // the innermost first
  };

  const X* data;
  i64 depth;
  Stage stages[MAX_DEPTH];

  // The run that starts at `position`.
  KS_FN Run<X> locate(i64 position) const {
    using Bits = Choose<sizeof(X) == 1, u8,
                        Choose<sizeof(X) == 2, u16, Choose<sizeof(X) == 4, u32, u64>>>;
    i64 step = 1, length = stages[0].axes[0].length;
#pragma unroll 1
    for (int level = 0; level < MAX_DEPTH && level < depth; ++level) {
      const Stage& stage = stages[level];
      Index rest = Index(position);
      bool is_padding = false;
      position = stage.offset;
#pragma unroll (MAX_DEPTH == 1 ? MAX_RANK : 1)
      for (int at = 0; at < MAX_RANK && at < stage.rank; ++at) {
        const Axis& axis = stage.axes[at];
        const Index outer = at + 1 < stage.rank ? rest / Index(axis.length) : 0;
        const i64 index = rest - outer * Index(axis.length);
        rest = outer;
        is_padding |= index < axis.begin || index >= axis.end;
        position += (is_padding ? 0 : index - axis.begin) * axis.stride;
        if (at == 0 && step != 0) {
          const i64 edge = index < axis.begin ? axis.begin : index < axis.end ? axis.end
                                                                              : axis.length;
          length = step == 1 ? smaller(length, edge - index) : 1;
          step = axis.stride;
        }
      }
      if (is_padding) return {nullptr, 0, length, bit_cast<X>(Bits(stage.fill))};
    }
    return {data + position, step, length, X{}};
  }

  KS_FN X operator[](i64 position) const { return locate(position).take(); }
};

// A rectangle of the output whose columns are runs of the input.
template <class X> struct Patch {
  const X* corner;
  i64 position;  // of the corner, in the output
  int rows, columns;
  i64 row_spacing, column_stride;  // in the output, and in the input

  KS_FN X at(int row, int column) const { return corner[row + column * column_stride]; }
};

// A strided view whose unit stride is not on its innermost axis. It is read in square patches, so
// that both the reads and the writes cover whole cache lines.
template <class X, int PATCH_SIDE, int RANK> struct Transposed {
  using Element = X;
  static constexpr int SIDE = PATCH_SIDE;
  struct Axis { i64 length, stride, spacing, patches; };

  const X* data;
  Axis axes[RANK];  // the innermost, the one with the unit stride, and then the others

  KS_FN Patch<X> patch(u32 number) const {
    Patch<X> patch{data, 0, 0, 0, axes[1].spacing, axes[0].stride};
    KS_UNROLL for (int at = 0; at < RANK; ++at) {
      const i64 index = i64(number % u32(axes[at].patches)) * (at < 2 ? SIDE : 1);
      number /= u32(axes[at].patches);
      patch.corner += index * axes[at].stride;
      patch.position += index * axes[at].spacing;
      if (at == 0) patch.columns = int(smaller<i64>(axes[at].length - index, SIDE));
      if (at == 1) patch.rows = int(smaller<i64>(axes[at].length - index, SIDE));
    }
    return patch;
  }
};
