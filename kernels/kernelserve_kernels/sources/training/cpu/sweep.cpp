// One pass over tensors of any layout. A task takes the same part of some cells.
// Parameters: Sink; ACROSS, which says that vectors lie across cells and not along them; TILE, the
// most cells of such a task; the operand PerSlice; and IS_FIXED, if a cell is all in one slice.
#include "training/cpu/runs.h"

constexpr bool MEASURES = !is_same<Sink, Weights>, GATHERS = MEASURES || HAS_DGAMMA;
using V = Vec<Sink::Value>;
constexpr int LANES = lanes<V>;
constexpr i64 PREFETCH_AHEAD = 1024;

struct Args {
  i64 first_block;
  Tensors tensors;
  PerSlice per_slice;  // origins to measure from, or transforms to write by
  i64 cells, length;
  i64 cells_per_task, part_length;
  Sink sink;
  i64 lookup_rank, kept_rank, reduced_rank;
  Axis<OPERANDS> axes[40];

  // The cells' axes come twice, so that what is looked up once for a cell cuts no run short.
  KS_INLINE Place lookup(i64 cell) const { return Axes<OPERANDS>{axes, lookup_rank}.locate(cell); }
  KS_INLINE Axes<OPERANDS> kept() const { return {axes + lookup_rank, kept_rank}; }
  KS_INLINE Axes<OPERANDS> reduced() const { return {kept().first + kept_rank, reduced_rank}; }

  KS_INLINE void store(i64 cell, i64 part, Sink::State<Sink::Value> state) const {
    sink.store(part * cells + lookup(cell).of[AT_SLOT], state);
  }
};

// Calls `visit(place, count)` for each run along the positions of a part.
template <class Visit>
KS_INLINE void each_run(const Args& args, Place place, i64 part, Visit visit) {
  const i64 begin = part * args.part_length, end = smaller(begin + args.part_length, args.length);
  args.reduced().each_run(place, begin, end, [&](Place start, i64, i64 count) KS_LAMBDA {
    visit(start, count);
  });
}

// The transforms of a run's vectors, from memory.
template <class T> KS_INLINE auto transforms_of(const T* all, const Run& run) {
  const T* first = all + run.place.of[AT_PER_SLICE];
  const i64 stride = run.strides.of[AT_PER_SLICE];
  return [=, common = splat_all<V>(*first)](i64 at, auto used) KS_LAMBDA {
    Transform<V> own = common;
    each_field(own, first[at * stride], [&](V& to, const Acc& from) KS_LAMBDA {
      constexpr i64 FIELDS = sizeof(T) / sizeof(Acc);
      if (PerSlice::STEP != 0) to = load<V, ANY_STEP>(&from, used, stride * FIELDS);
    });
    return own;
  };
}

template <class State, class T>
KS_INLINE void sweep_along(const Args& args, const T* per_slice, Place place, i64 cell, i64 part) {
  State start = State::empty();
  if constexpr (MEASURES && IS_CENTRED) {
    start.origin = load<V, 0>(per_slice + place.of[AT_PER_SLICE]);
  }
  State chains[CHAINS] = {start, start};
  const auto state_at = [&](i64, int chain) KS_LAMBDA -> State& { return chains[chain]; };
  const Place &strides = args.reduced().last().strides, ahead = PREFETCH_AHEAD * strides;
  each_run(args, place, part, [&](Place first, i64 count) KS_LAMBDA {
    const Run run{args.tensors, first, strides, count, ahead.of[AT_X], ahead.of[AT_DY]};
    if constexpr (MEASURES) run.measure(state_at);
    else run.write(transforms_of(per_slice, run), state_at);
  });
  if (GATHERS) args.store(cell, part, total_of(chains));
}

template <class State, class T> KS_INLINE void sweep_across(
    const Args& args, const T* per_slice, Place place, i64 cell, i64 count, i64 part) {
  State states[TILE / LANES];
  Transform<V> transforms[TILE / LANES];
  for (int at = 0; at < divide_up(count, Run::LANES) * Run::LANES; ++at) {
    const T& given = per_slice[args.lookup(cell + smaller<i64>(at, count - 1)).of[AT_PER_SLICE]];
    const auto set = [&](V& to, Acc from) KS_LAMBDA { to[at % LANES] = from; };
    if (at % LANES == 0) states[at / LANES] = State::empty();
    if constexpr (!MEASURES) each_field(transforms[at / LANES], given, set);
    else if (IS_CENTRED) set(states[at / LANES].origin, convert<Acc>(given));
  }

  const auto state_at = [&](i64 at, int) KS_LAMBDA -> State& { return states[u64(at) / LANES]; };
  const auto held = [&](i64 at, auto) KS_LAMBDA -> auto& { return transforms[u64(at) / LANES]; };
  const Place &across = args.kept().last().strides, &down = args.reduced().last().strides;
  const Place ahead = divide_up(PREFETCH_AHEAD, count) * down;
  each_run(args, place, part, [&](Place first, i64 rows) KS_LAMBDA {
    Run run{args.tensors, first, across, count, ahead.of[AT_X], ahead.of[AT_DY]};
    for (; rows > 0; --rows, run.place += down) {
      if constexpr (MEASURES) run.measure(state_at);
      else if constexpr (IS_FIXED) run.write(held, state_at);
      else run.write(transforms_of(per_slice, run), state_at);
    }
  });
  for (int at = 0; GATHERS && at < count; ++at) {
    args.store(cell + at, part, lane_of(states[at / LANES], at % LANES));
  }
}

extern "C" void kernel(const Args* given, i64 task) {
  using State = Sink::State<V>;
  const Args& args = *given;
  task += args.first_block;
  const i64 tiles = divide_up(args.cells, args.cells_per_task), part = task / tiles;
  const i64 first = task % tiles * args.cells_per_task;
  const i64 end = smaller(first + args.cells_per_task, args.cells);
  args.kept().each_run({}, first, end, [&](Place place, i64 cell, i64 count) KS_LAMBDA {
    if (ACROSS) return sweep_across<State>(args, args.per_slice.data, place, cell, count, part);
    for (; count > 0; --count, ++cell, place += args.kept().last().strides) {
      sweep_along<State>(args, args.per_slice.data, place, cell, part);
    }
  });
  if constexpr (STREAMING) finish_streaming();
}
