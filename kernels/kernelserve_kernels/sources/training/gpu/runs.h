// VECTOR neighbouring elements of each tensor, which is a matrix of cells by positions.
// Parameters: VECTOR; ACROSS, which says that the neighbours are cells and not positions.
#pragma once
#include "training/gpu/device.h"
#include "training/tensors.h"

// They stay as they are stored, since 16-bit elements then share registers.
template <class Of> struct Run {
  static constexpr int SIZE = Of::HEIGHT * Of::WIDTH, PACKS = Of::PRESENT ? VECTOR / SIZE : 0;
  static constexpr bool IS_FIXED = is_same<decltype(Of::columns), Layout<1, 0>>;
  using Vector = Pack<typename Of::Element, Of::LOADED>;
  Vector packs[larger(PACKS, 1)];

  KS_FN auto operator[](int lane) const { return packs[lane / SIZE][lane % Of::LOADED]; }
  KS_FN Acc value(int lane, Acc absent = 0) const {
    if constexpr (Of::PRESENT) return convert<Acc>((*this)[lane]);
    else return absent;
  }

  static KS_FN auto place(const Of& operand, i64 cell, i64 position, int pack) {
    return operand.at(cell + pack * SIZE * ACROSS, position + pack * SIZE * !ACROSS);
  }

  template <bool ONCE = false> KS_FN void read(const Of& operand, i64 cell, i64 position) {
    KS_UNROLL for (int i = 0; i < PACKS; ++i) {
      packs[i] = load<Of::LOADED, ONCE>(place(operand, cell, position, i));
    }
  }

  // For a later position of the same cells.
  KS_FN void update(const Of& operand, i64 cell, i64 position) {
    if constexpr (!IS_FIXED) read(operand, cell, position);
  }

  KS_FN void materialize() {
    KS_UNROLL for (int i = 0; i < PACKS; ++i) packs[i].materialize();
  }
};

struct Runs {
  Run<X> x;
  Run<Dy> dy;
  Run<Addend> addend;

  template <bool ONCE> KS_FN void read(const Tensors& tensors, i64 cell, i64 position) {
    x.read<ONCE>(tensors.x, cell, position), dy.read<ONCE>(tensors.dy, cell, position);
    if constexpr (BACKWARD) addend.read<ONCE>(tensors.addend, cell, position);
  }

  // The compiler can then neither put off the loads, nor hold the elements unpacked.
  KS_FN void materialize() { x.materialize(), dy.materialize(); }

  template <class State> KS_FN void measure(int lane, const Run<Gamma>& gamma, State& state) const {
    state.add(x.value(lane), dy.value(lane) * gamma.value(lane, 1));
  }

  KS_FN Acc result(int lane, const Run<Gamma>& gamma, const Transform<Acc>& transform,
                   WeightSums<Acc>& sums) const {
    const Elements<Acc> given{x.value(lane), dy.value(lane), gamma.value(lane, 1),
                              addend.value(lane, Acc(-0.0))};
    return result_of(given, transform, sums);
  }
};

// Prefetches one of the spans of a contiguous cell. Without that, loads of single elements are too
// few bytes in flight to keep memory busy.
template <int SPAN>
KS_FN void prefetch_runs(const Tensors& tensors, i64 cell, i64 span, i64 length) {
  if (span * SPAN >= length) return;
  const int count = int(smaller<i64>(length - span * SPAN, SPAN));
  prefetch(tensors.x.at(cell, span * SPAN), count * int(sizeof(X::Element)));
  if (Dy::PRESENT) prefetch(tensors.dy.at(cell, span * SPAN), count * int(sizeof(Dy::Element)));
}

// Writes `result(lane)` for each lane.
template <class Lanes>
KS_FN void write_run(const Tensors& tensors, i64 cell, i64 position, Lanes result) {
  using Stored = Run<Result>;
  KS_UNROLL for (int pack = 0; pack < Stored::PACKS; ++pack) {
    Array<Acc, Stored::SIZE> values;
    KS_UNROLL for (int at = 0; at < Stored::SIZE; ++at) {
      values[at] = tensors.post(result(pack * Stored::SIZE + at));
    }
    store<true>(Stored::place(tensors.result, cell, position, pack), Stored::Vector::of(values));
  }
}
