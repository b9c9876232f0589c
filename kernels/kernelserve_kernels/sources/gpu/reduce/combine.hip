// The second pass of a split reduction: a team merges a slice's partials, in a fixed order.
// Parameters: TEAM, Total.
#include "gpu/reduce/state.h"

using Readers = Team<TEAM, 1>;
using Sum = StateOf<Total>;
constexpr int UNROLL = sizeof(State) <= 40 ? 4 : 1;  // as registers allow

struct Args {
  Output output;
  i64 slices, parts;
  const State* partials;
};

KS_FN Sum widened(State state) {
  Sum sum;
  each_field(sum, state, [](auto& wide, auto narrow) KS_INLINE { wide = narrow; });
  return sum;
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(Args args) {
  const i64 slice = i64(blockIdx.x) * Readers::COUNT + Readers::index();
  const State* partials = args.partials + smaller(slice, args.slices - 1) * args.parts;
  Array<Sum, 1> total{Sum::identity()};
  KS_ROLLED for (i64 part = Readers::rank(); part < args.parts; part += TEAM * UNROLL) {
    Array<State, UNROLL> states;
    KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
      states[u] = part + u * TEAM < args.parts ? partials[part + u * TEAM] : State::identity();
    }
    KS_UNROLL for (int u = 0; u < UNROLL; ++u) total[0].merge(widened(states[u]));
  }
  Readers::reduce<false>(total, [](Sum a, Sum b) { return merged(a, b); });
  if (Readers::rank() == 0 && slice < args.slices) args.output.write(slice, total[0]);
}
