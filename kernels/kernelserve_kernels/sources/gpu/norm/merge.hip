// Merges the summaries of each row's parts into the row's transform. A team takes a row.
// The passes may take a row as several, its members.
// Parameters: TEAM.
#include "gpu/norm/rescale.h"

using Readers = Team<TEAM, 1>;

struct Args {
  Problem problem;
  i64 members, member_length;
  Divisor parts;  // of a member
  i64 part_length;
  const Summary* summaries;
  Transform* transforms;
};

template <class N = Norm> KS_FN typename N::Transform transform_of(const Args& args, i64 row) {
  const Problem& problem = args.problem;
  const i64 items = args.members * args.parts.value;
  const Summary summary = summarize_row<Readers>(problem, items, [&](i64 at) {
    const i64 part = at - args.parts.quotient(at) * args.parts.value;
    return Item{args.summaries[row * items + at],
                part_count(args.member_length, part, args.part_length)};
  });
  typename N::Transform transform;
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
