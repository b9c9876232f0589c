// The arguments that every normalization kernel takes, and what they mean for a single element.
// Parameters: Norm, Acc, Post, and the operands X, Residual, Sum, Gamma, Beta, Y, Smooth and Scale.
// With a Scale, y is quantized. It is an output unless GIVEN_SCALE, and has an element for each
// row, or if GROUP is not 0, for each GROUP columns.
#pragma once
#include "common/functions.h"
#include "gpu/norm/norms.h"
#include "gpu/operand.h"
#include "gpu/norm/quantizer.h"
#include "parameters.h"

using Summary = Norm::Summary;
using Transform = Norm::Transform;

struct Problem {
  X x;
  Residual residual;
  Sum sum;
  Gamma gamma;
  Beta beta;
  Y y;
  Smooth smooth;
  Scale scale;
  Acc* mean;
  Acc* inv_std;
  i64 rows, length;
  f64 inverse_length;
  Epsilon epsilon;
  Post post;
  i64 group_stride;
  f64 qmax;
  i64 is_qmax_representable;

  // The value that is normalized.
  KS_FN Acc input(i64 row, i64 column) const {
    const Acc value = convert<Acc>(*x.at(row, column));
    if constexpr (!Residual::PRESENT) return value;
    else return convert<Acc>(convert<X::Element>(value + convert<Acc>(*residual.at(row, column))));
  }

  KS_FN Acc output(Acc normalized, Acc gain, Acc bias) const {
    if constexpr (Beta::PRESENT) return post(multiply_add(normalized, gain, bias));
    else return post(normalized * gain);
  }

  // The quantizer of an element. `peak` is that of its row or group, unless the scale is given.
  KS_FN Quantizer<Acc> quantizer(i64 row, i64 column, Acc peak, bool writes_scale) const {
    Scale::Element* place = scale.at(row, 0);
    if constexpr (GROUP > 0) place += i64(u64(column) / larger(GROUP, 1)) * group_stride;
    if constexpr (GIVEN_SCALE) return Quantizer<Acc>::of(*place);
    const f32 computed = quantization_scale(peak, Acc(qmax));
    if (writes_scale) *place = convert<Scale::Element>(computed);
    return Quantizer<Acc>::of(computed);
  }

  // False if the row must be rescaled, and `transform` is of no use.
  template <class N = Norm> KS_FN bool prepare(typename N::Summary summary,
                                               typename N::Transform& transform) const {
    if constexpr (N::RESCALES) {
      const auto moments = N::moments(summary);
      transform = N::plain(moments.centre, moments.residue, moments.variance, epsilon);
      return N::in_range(moments.variance, epsilon);
    } else {
      transform = summary;
      return true;
    }
  }

  template <class T> KS_FN void write_statistics(i64 row, T transform) const {
    if constexpr (Norm::RESCALES) {
      if (mean) mean[row] = transform.mean();
      if (inv_std) inv_std[row] = transform.inv_std;
    }
  }
};

// The number of elements in a part. Only the last part of a row can be short.
KS_FN Acc part_count(i64 length, i64 part, i64 part_length) {
  return Acc(int(smaller(length - part * part_length, part_length)));
}
