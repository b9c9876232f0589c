// One pass over tensors of any layout. A team takes a part of a cell, or of VECTOR cells ACROSS.
//
// The parts of a cell take turns along it, so all blocks move through memory together. The second
// pass goes backwards, to start on what the first left in the cache.
// Parameters: Sink, TEAM, UNROLL, REGISTERS, PREFETCHES; Slots, a layout; and the operand PerSlice.
#include "training/gpu/runs.h"

constexpr bool MEASURES = !is_same<Sink, Weights>;
constexpr int CELLS = ACROSS ? VECTOR : 1, STEP = ACROSS ? 1 : VECTOR, SPAN = UNROLL * TEAM * STEP;
using Readers = Team<TEAM, ACROSS ? BLOCK / TEAM : 1>;
using State = Sink::State<Sink::Value>;

struct Args {
  i64 first_block;
  Tensors tensors;
  PerSlice per_slice;  // origins to measure from, or transforms to write by
  i64 cells, length;
  Divisor tiles;
  i64 parts, rounds;
  Slots slots;
  Sink sink;
};

struct Inputs : Runs {
  Run<Gamma> gamma;
  Run<PerSlice> per_slice;
};

// These two are templates so that each pass compiles only its own half.
template <class Given, class States>
KS_FN void take(const Args& args, i64 cell, i64 position, const Given& inputs, States& states) {
  if constexpr (MEASURES) {
    KS_UNROLL for (int lane = 0; lane < VECTOR; ++lane) {
      inputs.measure(lane, inputs.gamma, states[lane % CELLS]);
    }
  } else {
    write_run(args.tensors, cell, position, [&](auto lane) KS_INLINE {
      return inputs.result(lane, inputs.gamma, inputs.per_slice[lane], states[lane % CELLS]);
    });
  }
}

template <class Given, class States> KS_FN void start(const Given& inputs, States& states) {
  KS_UNROLL for (int lane = 0; lane < CELLS; ++lane) {
    states[lane] = State::empty();
    if constexpr (MEASURES && IS_CENTRED) {
      Pack<Summand, 1> origin{{inputs.per_slice.value(lane)}};
      origin.materialize();  // or it would be converted again for each element
      states[lane].origin = origin[0];
    }
  }
}

extern "C" __global__ void KS_BOUNDS(BLOCK, REGISTERS) kernel(Args args) {
  const Tensors& tensors = args.tensors;
  const i64 turn = args.first_block + blockIdx.x;
  const i64 block = MEASURES ? turn : args.tiles.value * args.parts - 1 - turn;
  const i64 part = args.tiles.quotient(block), tile = block - part * args.tiles.value;
  const i64 wanted = (tile * Readers::COUNT + Readers::index()) * CELLS;
  const i64 cell = smaller(wanted, args.cells - CELLS);

  Inputs fixed{};  // What is the same at every position is read only here.
  fixed.gamma.read(tensors.gamma, cell, 0), fixed.per_slice.read(args.per_slice, cell, 0);
  if (!BACKWARD) fixed.addend.read(tensors.addend, cell, 0);
  Array<State, CELLS> states;
  start(fixed, states);

  KS_ROLLED for (int round = 0; round < int(args.rounds) && wanted == cell; ++round) {
    const i64 span = (MEASURES ? round : args.rounds - 1 - round) * args.parts + part;
    if (PREFETCHES && Readers::rank() == 0) {
      prefetch_runs<SPAN>(tensors, cell, span + args.parts, args.length);
    }
    const i64 first = span * SPAN + Readers::rank() * STEP;
    const int left = int(smaller<i64>(args.length - first, SPAN));
    const auto each = [&](auto visit) KS_INLINE {
      KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
        if (u * TEAM * STEP < left) visit(u, first + u * TEAM * STEP);
      }
    };
    Inputs inputs[UNROLL];
    KS_UNROLL for (Inputs& each : inputs) each = fixed;
    each([&](int u, i64 position) KS_INLINE {
      inputs[u].read<!MEASURES && STREAMS_COPIES>(tensors, cell, position);
      inputs[u].gamma.update(tensors.gamma, cell, position);
      inputs[u].per_slice.update(args.per_slice, cell, position);
    });
    KS_UNROLL for (Inputs& each : inputs) each.materialize();
    each([&](int u, i64 position) KS_INLINE { take(args, cell, position, inputs[u], states); });
  }

  if constexpr (MEASURES || HAS_DGAMMA) {
    Readers::reduce<false>(states, [](State a, State b) { return merged(a, b); });
    if (Readers::rank() > 0 || wanted != cell) return;
    KS_UNROLL for (int lane = 0; lane < CELLS; ++lane) {
      args.sink.store(part * args.cells + args.slots.offset(cell + lane), states[lane]);
    }
  }
}
