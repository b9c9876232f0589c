// Merges the matrix of states that a pass stored, in a fixed order. A team takes a column.
// Parameters: Parts, Sink; and TEAM, which is 1 or at most the number of rows.
#include "training/gpu/device.h"

using Readers = Team<TEAM, BLOCK / TEAM>;
using Total = Parts::State<f64>;

struct Args {
  Parts parts;
  i64 rows, columns;
  Sink sink;
};

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(Args args) {
  const i64 wanted = i64(blockIdx.x) * Readers::COUNT + Readers::index();
  const i64 column = smaller(wanted, args.columns - 1);
  Array<Total, 1> total{Total::empty()};
  KS_UNROLL_BY_4 for (i64 row = Readers::rank(); row < args.rows; row += TEAM) {
    total[0].merge(widened(args.parts.load(row * args.columns + column)));
  }
  Readers::reduce<false>(total, [](Total a, Total b) { return merged(a, b); });
  if (Readers::rank() == 0 && wanted == column) args.sink.store(column, total[0]);
}
