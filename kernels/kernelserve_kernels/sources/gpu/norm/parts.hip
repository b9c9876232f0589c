// Normalizes rows of any length in two passes, with `merge.hip` between them.
#include "gpu/norm/tile.h"

struct Args {
  Problem problem;
  Divisor row_tiles;
  i64 parts;
  Summary* summaries;           // the first pass writes one for each part of each row
  const Transform* transforms;  // the second reads one for each row; null in the first
};

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(Args args) {
  const Problem& problem = args.problem;
  // The second pass runs backwards, to start on what the first left in the cache.
  const i64 block = args.transforms ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  // Neighbouring blocks take the same part of different rows, and so share gamma and beta.
  const i64 part = args.row_tiles.quotient(block);
  Tile tile(problem, block - part * args.row_tiles.value, part);

  if (args.transforms) {
    Array<Transform, M_SLICE> transforms;
    KS_UNROLL for (int i = 0; i < M_SLICE; ++i) {
      transforms[i] = args.transforms[tile.window.readable_row(i)];
    }
    tile.write(transforms);
  } else {
    const auto summaries = Norm::summarize(tile, 1 / part_count(problem.length, part, TILE_LENGTH));
    KS_UNROLL for (int i = 0; i < M_SLICE; ++i) {
      if (Cluster::rank() == 0 && tile.window.has_row(i)) {
        args.summaries[tile.window.row(i) * args.parts + part] = summaries[i];
      }
    }
  }
}
