// Normalizes rows of any length in two passes, with `merge.hip` between them.
// `NoNorm` takes only the second.
// Parameters: SECOND_PASS.
#include "gpu/norm/tile.h"

struct Args {
  i64 first_block;
  Problem problem;
  i64 lookahead;  // in blocks; 0 for none
  Divisor row_tiles;
  i64 parts;
  Summary* summaries;           // the first pass writes one for each part of each row
  const Transform* transforms;  // the second reads one for each row
};

TILE_KERNEL kernel(Args args) {
  const Problem& problem = args.problem;
  const u32 turn = u32(args.first_block) + blockIdx.x;
  // The second pass runs backwards, to start on what the first left in the cache.
  const i64 block = SECOND_PASS ? u32(args.row_tiles.value * args.parts) - 1 - turn : turn;
  // Neighbouring blocks take the same part of different rows, and so share gamma and beta.
  const i64 part = args.row_tiles.quotient(block);
  const i64 later = SECOND_PASS ? block - args.lookahead : block + args.lookahead;
  if (args.lookahead && threadIdx.x == 0 && later >= 0) {
    const i64 later_part = args.row_tiles.quotient(later);
    prefetch_tile(problem, later - later_part * args.row_tiles.value, later_part);
  }
  Tile tile(problem);
  tile.read<SECOND_PASS>(block - part * args.row_tiles.value, part);

  if constexpr (SECOND_PASS) {
    Array<Transform, M_SLICE> transforms;
    KS_UNROLL for (int i = 0; i < M_SLICE && !is_same<Norm, NoNorm<Acc>>; ++i) {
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
