// Merges the summaries of each row's parts into the row's transform. A team takes a row.
// Parameters: TEAM.
#include "gpu/norm/rescale.h"

using Readers = Team<TEAM, 1>;

struct Args {
  Problem problem;
  i64 parts, part_length;
  const Summary* summaries;
  Transform* transforms;
};

template <class N = Norm> KS_FN typename N::Transform transform_of(const Args& args, i64 row) {
  const Problem& problem = args.problem;
  const Summary* parts = args.summaries + row * args.parts;
  typename N::Transform transform;
  const Summary summary = merge_parts<Readers>(problem, parts, args.parts, args.part_length);
  const bool usable = problem.prepare(summary, transform);
  if constexpr (N::RESCALES) {
    if (Readers::any(!usable)) {
      const auto rescaled = rescaled_transform<Readers, N>(problem, row);
      if (!usable) transform = rescaled;
    }
  }
  return transform;
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(Args args) {
  const i64 row = i64(blockIdx.x) * Readers::COUNT + Readers::index();
  const Transform transform = transform_of(args, smaller(row, args.problem.rows - 1));
  if (row < args.problem.rows && Readers::rank() == 0) {
    args.transforms[row] = transform;
    args.problem.write_statistics(row, transform);
  }
}
