// The first pass's input: a formula of one or more tensors, whose rows are the slices.
// Parameters: Operands (a tuple of them), Pre, VECTOR; STREAMS, unless the cache can keep them.
#pragma once
#include "gpu/operand.h"
#include "gpu/reduce/state.h"

// N neighbouring elements of an operand. The first operand decides where vectors lie, so it takes
// one load. Another takes several if it lies otherwise.
template <class Of, int N> struct Neighbours {
  static constexpr int SIZE = smaller(Of::HEIGHT * Of::WIDTH, N), LOADED = smaller(Of::LOADED, N);
  static constexpr bool IS_BROADCAST = !decltype(Of::rows)::step || !decltype(Of::columns)::step;
  Array<Pack<typename Of::Element, LOADED>, N / SIZE> packs;

  KS_FN auto operator[](int at) const { return packs[at / SIZE][at % LOADED]; }

  template <int DIM, bool ONCE>
  KS_FN void read(const Of& operand, i64 slice, i64 position, bool wanted) {
    KS_UNROLL for (int at = 0; at < N; at += SIZE) {
      const auto* from = DIM == ALONG_K ? operand.at(slice, position + at)
                                        : operand.at(slice + at, position);
      if (wanted) packs[at / SIZE] = load<LOADED, ONCE && STREAMS && !IS_BROADCAST>(from);
    }
  }
};

template <class Of> using VectorOf = Neighbours<Of, VECTOR>;
template <class Of> using ElementOf = Neighbours<Of, 1>;
using Vectors = Operands::Each<VectorOf>;
using Elements = Operands::Each<ElementOf>;
using X = decltype(Operands::first)::Element;

struct Input {
  Operands operands;
  Pre pre;

  // Reads `Vectors` or `Elements` along DIM, if they are `wanted`. ONCE is as for `load`.
  template <int DIM, bool ONCE = false, class Loaded>
  KS_FN void read(Loaded& loaded, i64 slice, i64 position, bool wanted = true) const {
    const auto read_one = [=](auto& neighbours, const auto& operand) KS_INLINE {
      neighbours.template read<DIM, ONCE>(operand, slice, position, wanted);
    };
    for_each(read_one, loaded, operands);
  }

  template <class Loaded> KS_FN auto value(const Loaded& loaded, int at = 0) const {
    const auto result = call_on_lane(pre, loaded, at);
    if constexpr (compares<Op>) return paired(result, [](auto x) KS_INLINE { return f64(x); });
    else return convert<Acc>(result);
  }
};
