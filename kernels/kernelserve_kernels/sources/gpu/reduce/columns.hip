// Reduces down the columns of a matrix whose rows are neighbours in memory. A thread takes VECTOR
// columns, and a team of DEPTH threads shares their rows, or with SPLIT one part of them.
//
// To fill the vectors, the planner may spread one slice over `interleave` columns, its members.
// It does so by joining the rows of a narrow matrix ("folding"), or by treating a short last axis
// as columns. Row r of a member is element r * interleave + member of the slice. The second pass
// merges the members.
// Parameters: DEPTH, UNROLL, VECTOR, SPLIT, RAGGED, Slices and Members (layouts), PACKED_OUTPUT.
#include "gpu/reduce/input.h"

using Readers = Team<DEPTH, BLOCK / DEPTH>;
constexpr int STEP = DEPTH * UNROLL;

struct Args {
  i64 first_block;
  Input input;
  Output output;
  Slices slices;
  Members members;
  i64 columns, rows, interleave;
  Divisor column_tiles;
  i64 parts, part_rows;  // part_rows is a multiple of STEP
  State* partials;
};

using States = Array<State, VECTOR>;
constexpr int WORKING_REGISTERS = Op::TAKES_LONG_RUNS ? 32 + sizeof(State) / 4 : 16;
constexpr int COLUMN_REGISTERS =
    (sizeof(States) + UNROLL * sizeof(Vectors)) / 4 + WORKING_REGISTERS;

// Adds UNROLL rows. Those from `rows_left` on do not exist, and load the first row instead: the
// compiler would delay a conditional load until its use, so it could not overlap the others.
KS_FN void take_step(const Input& input, i64 column, i64 row, int rows_left, States& states) {
  Array<Vectors, UNROLL> packs;
  KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
    const int below = u * DEPTH < rows_left ? u * DEPTH : 0;
    input.read<ALONG_M, DEPTH != 1>(packs[u], column, row + below);
  }
  if (Op::TAKES_LONG_RUNS && rows_left == STEP) {
    KS_UNROLL for (int at = 0; at < VECTOR; ++at) {
      const auto value = [&](int u) KS_INLINE { return input.value(packs[u], at); };
      add_all<UNROLL>(states[at], value, Position(row), DEPTH);
    }
    return;
  }
  KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
    KS_UNROLL for (int at = 0; at < VECTOR; ++at) {
      State further = states[at];
      further.add(input.value(packs[u], at), Position(row + u * DEPTH));
      if (u * DEPTH < rows_left) states[at] = further;
    }
  }
}

KS_FN States reduce_rows(const Input& input, i64 column, i64 first_row, int rows) {
  States states;
  KS_UNROLL for (int at = 0; at < VECTOR; ++at) states[at] = State::identity();
  int row = Readers::rank();
  KS_ROLLED for (; row + STEP - DEPTH < rows; row += STEP) {
    take_step(input, column, first_row + row, STEP, states);
  }
  if (UNROLL > 1 && row < rows) take_step(input, column, first_row + row, rows - row, states);
  return states;
}

// Folding can leave a last row that only the first members have.
KS_FN void add_ragged_row(const Args& args, i64 column, States& states) {
  const i64 members = args.output.count - args.rows * args.interleave;
  KS_UNROLL for (int at = 0; at < VECTOR; ++at) {
    if (args.members.offset(column + at) < members) {
      Elements elements;
      args.input.read<ALONG_M>(elements, column + at, args.rows);
      states[at].add(args.input.value(elements), Position(args.rows));
    }
  }
}

KS_FN void write_partials(const Args& args, i64 column, i64 part, const States& states) {
  KS_UNROLL for (int at = 0; at < VECTOR; ++at) {
    const i64 slice = args.slices.offset(column + at), member = args.members.offset(column + at);
    args.partials[(slice * args.parts + part) * args.interleave + member] =
        relocated(states[at], args.interleave, member);
  }
}

template <class Out, class S> KS_FN void write_results(const Out& output, const Slices& slices,
                                                       i64 column, const Array<S, VECTOR>& states) {
  if constexpr (PACKED_OUTPUT) {
    Array<Y, VECTOR> results;
    KS_UNROLL for (int at = 0; at < VECTOR; ++at) {
      results[at] = output.result(column + at, states[at]);
    }
    store(output.y + column, Pack<Y, VECTOR>::of(results));
    if constexpr (INDEXED) {
      Array<Index, VECTOR> indices;
      KS_UNROLL for (int at = 0; at < VECTOR; ++at) indices[at] = Index(states[at].index);
      store(output.indices + column, Pack<Index, VECTOR>::of(indices));
    }
  } else {
    KS_UNROLL for (int at = 0; at < VECTOR; ++at) {
      output.write(slices.offset(column + at), states[at]);
    }
  }
}

extern "C" __global__ void KS_BOUNDS(BLOCK, COLUMN_REGISTERS) kernel(Args args) {
  const u32 block = u32(args.first_block) + blockIdx.x;
  const i64 part = SPLIT ? args.column_tiles.quotient(block) : 0;
  const i64 tile = block - part * args.column_tiles.value;
  const i64 column = (tile * Readers::COUNT + Readers::index()) * VECTOR;
  const bool inside = column < args.columns;

  const i64 first_row = part * args.part_rows;
  const int rows = inside ? int(smaller(args.rows - first_row, args.part_rows)) : 0;
  States states = reduce_rows(args.input, column, first_row, rows);
  const bool leads = inside && Readers::rank() == 0;
  if (RAGGED && leads && part == 0) add_ragged_row(args, column, states);

  Readers::reduce<false>(states, [](State a, State b) { return merged(a, b); });
  if (!leads) return;
  if constexpr (SPLIT) write_partials(args, column, part, states);
  else write_results(args.output, args.slices, column, states);
}
