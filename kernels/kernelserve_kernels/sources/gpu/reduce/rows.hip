// Reduces slices whose elements are neighbours in memory. A team of threads takes ROWS slices, or
// with SPLIT one part of each, and a thread has ROWS * UNROLL loads of VECTOR elements in flight.
//
// With PEEL a slice may start anywhere: its aligned middle is read in vectors, and the few elements
// at either end one to a thread.
// Parameters: TEAM, ROWS, UNROLL, VECTOR, PEEL, SPLIT, LOOP.
#include "gpu/reduce/input.h"

using Readers = Team<TEAM, 1>;
constexpr int STEP = TEAM * UNROLL;
constexpr bool COVERS_LINES = TEAM >= (PEEL ? 16 : 8);  // with each load

struct Args {
  i64 first_block;
  Input input;
  Output output;
  i64 slices;
  Divisor parts;
  i64 part_vectors;  // a multiple of STEP
  State* partials;
};

struct Slice {
  i64 index;
  int head;  // elements before the first aligned vector
  i64 vectors;

  KS_FN Slice(const Args& args, i64 index) : index(index) {
    const X* start = args.input.operands.first.at(index, 0);
    head = PEEL ? int(0 - u64(start) / sizeof(X)) & (VECTOR - 1) : 0;
    vectors = u64(args.output.count - head) / VECTOR;
  }
  Slice() = default;
};

// The elements at a slice's ends that no vector covers.
struct Ends {
  Elements head = unspecified<Elements>(), tail = unspecified<Elements>();
  i64 tail_position;
  bool has_head, has_tail;

  KS_FN void read(const Input& input, const Slice& slice, i64 count, bool wanted) {
    tail_position = slice.head + slice.vectors * VECTOR + Readers::rank();
    has_head = wanted && Readers::rank() < slice.head;
    has_tail = wanted && tail_position < count;
    input.read<ALONG_K>(head, slice.index, Readers::rank(), has_head);
    input.read<ALONG_K>(tail, slice.index, tail_position, has_tail);
  }

  KS_FN State reduce(const Input& input) const {
    State state = State::identity();
    if (has_head) state.add(input.value(head), Readers::rank());
    if (has_tail) state.add(input.value(tail), Position(tail_position));
    return state;
  }
};

// Unless the reducer takes long runs, each step is summed by itself, and then added to the total.
KS_FN void take_step(const Input& input, const Array<Slice, ROWS>& slices, i64 first_vector,
                     Array<State, ROWS>& totals) {
  const i64 own = first_vector + Readers::rank();
  auto packs = unspecified<Array<Array<Vectors, UNROLL>, ROWS>>();
  Array<int, ROWS> left;
  KS_UNROLL for (int row = 0; row < ROWS; ++row) {
    left[row] = LOOP ? int(smaller<i64>(slices[row].vectors - own, STEP))
                     : int(slices[row].vectors) - int(own);
    KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
      const i64 position = slices[row].head + (own + u * TEAM) * VECTOR;
      const bool exists = u * TEAM < left[row];
      input.read<ALONG_K, COVERS_LINES>(packs[row][u], slices[row].index, position, exists);
    }
  }
  KS_UNROLL for (int row = 0; row < ROWS; ++row) {
    const i64 first = slices[row].head + own * VECTOR;
    if constexpr (Op::TAKES_LONG_RUNS) {
      KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
        if (u * TEAM >= left[row]) break;
        const auto value = [&](int at) KS_INLINE { return input.value(packs[row][u], at); };
        add_all<VECTOR>(totals[row], value, Position(first) + u * TEAM * VECTOR, 1);
      }
      continue;
    }
    State step = State::identity();
    KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
      State further = step;
      KS_UNROLL for (int at = 0; at < VECTOR; ++at) {
        further.add(input.value(packs[row][u], at), u * TEAM * VECTOR + at);
      }
      if (u * TEAM < left[row]) step = further;
    }
    step = relocated(step, 1, first);
    totals[row] = LOOP || PEEL ? merged(totals[row], step) : step;
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(Args args) {
  const u32 block = u32(args.first_block) + blockIdx.x;
  const i64 group = SPLIT ? args.parts.quotient(block) : block;
  const i64 part = SPLIT ? block - group * args.parts.value : 0;
  const i64 first_slice = group * (ROWS * Readers::COUNT) + Readers::index();

  Array<Slice, ROWS> slices;
  Array<Ends, ROWS> ends;
  Array<State, ROWS> totals;
  KS_UNROLL for (int row = 0; row < ROWS; ++row) {
    // Slices past the end read the last one again, which spares their loads a test.
    slices[row] = Slice(args, smaller(first_slice + row * Readers::COUNT, args.slices - 1));
    if constexpr (PEEL) ends[row].read(args.input, slices[row], args.output.count, part == 0);
    totals[row] = State::identity();
  }

  const i64 begin = part * args.part_vectors;
  if constexpr (LOOP) {
    KS_ROLLED for (int done = 0; done < int(args.part_vectors); done += STEP) {
      take_step(args.input, slices, begin + done, totals);
    }
  } else {
    take_step(args.input, slices, begin, totals);
  }
  if constexpr (PEEL) {
    KS_UNROLL for (int row = 0; row < ROWS; ++row) totals[row].merge(ends[row].reduce(args.input));
  }

  Readers::reduce<false>(totals, [](State a, State b) { return merged(a, b); });
  KS_UNROLL for (int row = 0; row < ROWS; ++row) {
    const i64 slice = first_slice + row * Readers::COUNT;
    if (Readers::rank() != 0 || slice >= args.slices) continue;
    if constexpr (SPLIT) args.partials[slice * args.parts.value + part] = totals[row];
    else args.output.write(slice, totals[row]);
  }
}
