// Both passes over a slice in one block, so that the second finds the slice in the cache.
//
// A slice is `members` cells, each with one weight or none. A cell is cut into `parts`, and the
// block's teams take all those in turn. To need no barrier, one that sums dgamma is at most a wave.
// Parameters: TEAM, UNROLL, PREFETCHES; Slots; Measurements, the sink that makes the transform.
#include "training/gpu/runs.h"

using Readers = Team<TEAM, 1>;
constexpr int STEP = TEAM * VECTOR, SPAN = UNROLL * STEP;

struct Args {
  i64 first_block;
  Tensors tensors;
  i64 cells, length, members;
  Divisor parts;
  Measurements measurements;
  Slots slots;
  Weights shares;
};

struct Part {
  i64 cell;
  u32 index;
  bool exists;

  KS_FN Part(const Args& args, i64 slice, u32 number) {
    // Without dgamma there is one member, and every address then starts from the block's own.
    const u32 member = HAS_DGAMMA ? args.parts.narrow_quotient(number) : 0;
    exists = number < u32(args.members * args.parts.value);
    cell = slice * args.members + (exists ? member : 0);
    index = number - member * u32(args.parts.value);
  }

  // Calls `visit(position, runs, gamma)` for each of this thread's runs.
  template <bool ONCE, class Visit> KS_FN void each_run(const Args& args, Visit visit) const {
    const i64 first = index * SPAN + u32(Readers::rank() * VECTOR);
    const int left = exists ? int(args.length - first) : 0;
    Run<Gamma> gamma;
    Runs fixed{}, runs[UNROLL];
    gamma.read(args.tensors.gamma, cell, 0);
    if (!BACKWARD) fixed.addend.read(args.tensors.addend, cell, 0);
    KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
      runs[u] = fixed;
      if (u * STEP < left) runs[u].template read<ONCE>(args.tensors, cell, first + u * STEP);
    }
    KS_UNROLL for (Runs& each : runs) each.materialize();
    KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
      if (u * STEP < left) visit(first + u * STEP, runs[u], gamma);
    }
  }
};

extern "C" __global__ void KS_BOUNDS(BLOCK, 64) kernel(Args args) {
  const Tensors& tensors = args.tensors;
  const i64 slice = args.first_block + blockIdx.x;
  const int last = int(args.members * args.parts.value - 1) / Readers::COUNT * Readers::COUNT;

  Array<Measured<Summand>, 1> measured{Measured<Summand>::empty()};
  if (IS_CENTRED) measured[0].origin = convert<Acc>(*tensors.x.at(slice * args.members, 0));
  KS_ROLLED for (int top = 0; top <= last; top += Readers::COUNT) {
    if (PREFETCHES && threadIdx.x == 0) {
      prefetch_runs<Readers::COUNT * SPAN>(tensors, slice, top / Readers::COUNT + 1, args.length);
    }
    const Part part(args, slice, top + Readers::index());
    part.each_run<false>(args, [&](i64, const Runs& runs, const Run<Gamma>& gamma) KS_INLINE {
      KS_UNROLL for (int lane = 0; lane < VECTOR; ++lane) runs.measure(lane, gamma, measured[0]);
    });
  }
  Team<BLOCK, 1>::reduce<false>(measured, [](auto a, auto b) { return merged(a, b); });
  if (threadIdx.x == 0) args.measurements.store(slice, measured[0]);
  __syncthreads();

  // Backwards, to start on what was read last.
  const Transform<Acc> transform = args.measurements.transforms[slice];
  KS_ROLLED for (int top = last; top >= 0; top -= Readers::COUNT) {
    const Part part(args, slice, top + Readers::index());
    Array<WeightSums<Acc>, 1> sums{};
    part.each_run<true>(args, [&](i64 at, const Runs& runs, const Run<Gamma>& gamma) KS_INLINE {
      write_run(tensors, part.cell, at, [&](int lane) KS_INLINE {
        return runs.result(lane, gamma, transform, sums[0]);
      });
    });
    if constexpr (HAS_DGAMMA) {
      Readers::reduce<false>(sums, [](auto a, auto b) { return merged(a, b); });
      const i64 slot = part.index * args.cells + args.slots.offset(part.cell);
      if (part.exists && Readers::rank() == 0) args.shares.store(slot, sums[0]);
    }
  }
}
