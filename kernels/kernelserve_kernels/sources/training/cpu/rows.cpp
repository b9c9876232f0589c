// Both passes over each of a task's rows, while it is in the cache. The task keeps its sums for
// dgamma and dbeta there too, and stores them at the end as its share.
// Parameters: LONGEST, the longest row.
#include "training/cpu/runs.h"

constexpr i64 PART = 4096;            // so that no lane adds too many terms in sequence
constexpr i64 PREFETCH_AHEAD = 1024;  // a short row's neighbour is too near to arrive in time

struct Args {
  i64 first_block;
  Tensors tensors;
  Slices slices;
  i64 rows, rows_per_task;
  Weights shares;
  i64 kept_rank, reduced_rank;
  Axis<OPERANDS> axes[16];  // the kept axes, and then the row's own
};

template <class V> struct Peak {
  V x;

  KS_INLINE void add(V other, V) { x = larger(x, other); }
  KS_INLINE void merge(Peak other) { add(other.x, x); }
};

static KS_INLINE Acc origin_of(const Run& row) {
  if (HAS_VARIANCE) return convert<Acc>(row.tensors.x.data[row.place.of[AT_X]]);
  using V = Vec<Summand>;
  Peak<V> chains[CHAINS] = {{splat<V>(LOWEST)}, {splat<V>(LOWEST)}};
  const Run cached{row.tensors, row.place, row.strides, row.count, 0, 0};
  cached.measure([&](i64, int chain) KS_LAMBDA -> auto& { return chains[chain]; });
  return total_of(chains).x;
}

static KS_INLINE Transform<Acc> measure(const Args& args, const Run& row) {
  using V = Vec<Summand>;
  const Summand origin = origin_of(row);
  Sums<f64> total;
  for (i64 at = 0; at < row.count; at += PART) {
    const AboutOrigin<V> start{Sums<V>::empty(), splat<V>(origin)};
    AboutOrigin<V> chains[CHAINS] = {start, start};
    const Run part{args.tensors, row.place.moved(row.strides, at), row.strides,
                   smaller(PART, row.count - at), row.x_ahead, row.dy_ahead};
    part.measure([&](i64, int chain) KS_LAMBDA -> auto& { return chains[chain]; });
    const Sums<f64> sums = widened(total_of(chains)).sums;
    if (at == 0) total = sums;
    else total.merge(sums);
  }
  return transform_of(total, args.slices, f64(origin));
}

extern "C" void kernel(const Args* given, i64 task) {
  using V = Vec<Acc>;
  const Args& args = *given;
  const Axes<OPERANDS> kept{args.axes, args.kept_rank};
  const auto& [length, strides] = args.axes[args.kept_rank];
  const Place next = divide_up(PREFETCH_AHEAD, length) * kept.last().strides;
  WeightSums<V> weights[HAS_DGAMMA ? LONGEST / lanes<V> : 1];
  if (HAS_DGAMMA) __builtin_memset(weights, 0, divide_up(length, lanes<V>) * sizeof *weights);
  const auto weights_at = [&](u64 at, int) KS_LAMBDA -> auto& {
    return weights[HAS_DGAMMA ? at / lanes<V> : 0];
  };

  task += args.first_block;
  const i64 first = task * args.rows_per_task, end = smaller(first + args.rows_per_task, args.rows);
  for (i64 row = first; row < end; ++row) {
    // Each pass fetches one tensor's later row, so that memory is never idle.
    const Place place = kept.locate(row);
    const Run measured{args.tensors, place, strides, length, next.of[AT_X], 0};
    const Run written{args.tensors, place, strides, length, 0, next.of[AT_DY]};
    const Transform<V> transform = splat_all<V>(measure(args, measured));
    written.write([&](i64, auto) KS_LAMBDA -> auto& { return transform; }, weights_at);
  }
  for (i64 at = 0; HAS_DGAMMA && at < length; ++at) {
    args.shares.store(task * length + at, lane_of(weights[at / lanes<V>], at % lanes<V>));
  }
  if constexpr (STREAMING) finish_streaming();
}
