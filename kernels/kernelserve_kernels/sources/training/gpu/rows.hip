// Both passes over rows that fit in a team's registers: one read and one write.
//
// A team takes row after row. Each thread always has the same columns, so it keeps their sums for
// dgamma and dbeta in registers too. At the end, a block stores its share of those.
// Parameters: TEAM; RUNS, of which every thread has all but the last; REGISTERS; LOADS_AHEAD.
#include "training/gpu/runs.h"

using Readers = Team<TEAM, 1>;

struct Args {
  i64 first_block;
  Tensors tensors;
  Slices slices;
  i64 first_row, end_row, blocks;
  i64 lookahead;  // in rows; 0 for none
  Weights shares;
};

// Calls `visit(run, column)` for each of this thread's runs.
template <class Visit> KS_FN void each_run(const Args& args, Visit visit) {
  int lead = Readers::rank() * VECTOR;
  make_opaque(lead);  // or every address, and all of gamma, would be held from row to row
  KS_UNROLL for (int run = 0; run < RUNS; ++run) {
    const i64 column = i64(u32(lead)) + run * TEAM * VECTOR;
    if (run < RUNS - 1 || int(column) < int(args.slices.length)) visit(run, column);
  }
}

struct Row {
  Runs runs[RUNS];
  X::Element first;

  KS_FN void read(const Args& args, i64 row) {
    row = smaller(row, args.end_row - 1);
    each_run(args, [&](int run, i64 column) KS_INLINE {
      runs[run].read<true>(args.tensors, row, column);
    });
    if (IS_CENTRED) first = *args.tensors.x.at(row, 0);
  }

  // Calls `visit(run, column, gamma)`.
  template <class Visit> KS_FN void each(const Args& args, Visit visit) {
    each_run(args, [&](int run, i64 column) KS_INLINE {
      Run<Gamma> gamma;
      gamma.read(args.tensors.gamma, 0, column);
      runs[run].materialize();
      visit(run, column, gamma);
    });
  }

  KS_FN Acc origin(const Args& args) {
    if constexpr (HAS_VARIANCE) return convert<Acc>(first);
    Array<Acc, 1> peak{LOWEST};
    each(args, [&](int run, i64, const Run<Gamma>&) KS_INLINE {
      KS_UNROLL for (int lane = 0; lane < VECTOR; ++lane) {
        peak[0] = maximum(peak[0], runs[run].x.value(lane));
      }
    });
    Readers::reduce(peak, [](Acc a, Acc b) { return maximum(a, b); });
    return peak[0];
  }
};

template <class Of> KS_FN void prefetch_rows(const Args& args, const Of& operand, i64 row) {
  const int bytes = Readers::COUNT * int(args.slices.length) * int(sizeof(typename Of::Element));
  if (Of::PRESENT && row + Readers::COUNT <= args.end_row) prefetch(operand.at(row, 0), bytes);
}

// In vectors, since the shares of a few thousand rows are a good part of all that is written.
KS_FN void store_shares(const Weights& shares, i64 slot, const WeightSums<Acc>* sums) {
  Array<Acc, VECTOR> dgamma, dbeta;
  KS_UNROLL for (int lane = 0; lane < VECTOR; ++lane) {
    WeightSums<Acc> total = sums[lane];
    if (shares.accumulates) total.merge(shares.load(slot + lane));
    dgamma[lane] = total.dgamma, dbeta[lane] = total.dbeta;
  }
  store(shares.dgamma + slot, Pack<Acc, VECTOR>::of(dgamma));
  if (HAS_DBETA) store(shares.dbeta + slot, Pack<Acc, VECTOR>::of(dbeta));
}

extern "C" __global__ void KS_BOUNDS(BLOCK, REGISTERS) kernel(Args args) {
  const Tensors& tensors = args.tensors;
  const i64 block = args.first_block + blockIdx.x, stride = args.blocks * Readers::COUNT;
  const i64 start = args.first_row + block * Readers::COUNT;
  Array<WeightSums<Acc>, RUNS * VECTOR> weights{};
  Row next{};
  if (LOADS_AHEAD) next.read(args, start + Readers::index());

  KS_ROLLED for (i64 top = start; top < args.end_row; top += stride) {
    const i64 row = top + Readers::index();
    if (args.lookahead && threadIdx.x == 0) {
      prefetch_rows(args, tensors.x, top + args.lookahead);
      prefetch_rows(args, tensors.dy, top + args.lookahead);
      prefetch_rows(args, tensors.addend, top + args.lookahead);
    }
    Row held = LOADS_AHEAD ? next : unspecified<Row>();
    LOADS_AHEAD ? next.read(args, row + stride) : held.read(args, row);

    AboutOrigin<Summand> state{Sums<Summand>::empty(), held.origin(args)};
    held.each(args, [&](int run, i64, const Run<Gamma>& gamma) KS_INLINE {
      KS_UNROLL for (int lane = 0; lane < VECTOR; ++lane) {
        held.runs[run].measure(lane, gamma, state);
      }
    });
    Array<Sums<Summand>, 1> sums{state.sums};
    Readers::reduce(sums, [](auto a, auto b) { return merged(a, b); });
    if (row >= args.end_row) continue;

    const Transform<Acc> transform = transform_of(sums[0], args.slices, state.origin);
    held.each(args, [&](int run, i64 column, const Run<Gamma>& gamma) KS_INLINE {
      write_run(tensors, row, column, [&](int lane) KS_INLINE {
        return held.runs[run].result(lane, gamma, transform, weights[run * VECTOR + lane]);
      });
    });
  }

  if constexpr (HAS_DGAMMA) {
    Team<Readers::COUNT, TEAM>::reduce<false>(weights, [](auto a, auto b) { return merged(a, b); });
    if (Readers::index() > 0) return;
    each_run(args, [&](int run, i64 column) KS_INLINE {
      store_shares(args.shares, block * args.slices.length + column, &weights[run * VECTOR]);
    });
  }
}
