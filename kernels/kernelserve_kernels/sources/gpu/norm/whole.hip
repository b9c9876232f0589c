// Normalizes rows that fit in a tile: one read and one write.
#include "gpu/norm/rescale.h"
#include "gpu/norm/tile.h"

struct Args {
  i64 first_block;
  Problem problem;
  i64 lookahead;  // in blocks; 0 for none
};

TILE_KERNEL kernel(Args args) {
  const Problem& problem = args.problem;
  const u32 block = u32(args.first_block) + blockIdx.x;
  if (args.lookahead && threadIdx.x == 0) prefetch_tile(problem, block + args.lookahead, 0);
  Tile tile(problem);
  tile.read(block, 0);
  const auto summaries = Norm::summarize(tile, Acc(problem.inverse_length));

  Array<Transform, M_SLICE> transforms;
  u64 to_rescale = 0;
  KS_UNROLL for (int i = 0; i < M_SLICE; ++i) {
    const bool usable = problem.prepare(summaries[i], transforms[i]);
    if (!tile.window.has_row(i)) continue;
    to_rescale |= u64(!usable) << i;
    if (Cluster::rank() == 0) problem.write_statistics(tile.window.row(i), transforms[i]);
  }
  tile.write(transforms, to_rescale);

  if (!Norm::RESCALES) return;
  // A vector across rows has written to these too. The barrier puts that before the right values.
  if (!(M_RUN > 1 ? __syncthreads_or(to_rescale != 0) : Cluster::any(to_rescale != 0))) return;
  KS_ROLLED for (int i = 0; i < M_SLICE; ++i) {
    rescale_row<Cluster>(reloaded(problem), tile.window.readable_row(i), to_rescale >> i & 1);
  }
}
