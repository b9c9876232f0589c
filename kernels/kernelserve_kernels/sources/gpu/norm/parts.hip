// Normalizes rows of any length in two passes, with `merge.hip` between them.
// `NoNorm` takes only the second.
// Parameters: SECOND_PASS.
#include "gpu/norm/tile.h"

struct Args {
  i64 first_block;
  Problem problem;
  i64 lookahead;  // in blocks; 0 for none
  i64 blocks;
  Divisor band, parts;
  Summary* summaries;           // the first pass writes one for each part of each row
  const Transform* transforms;  // the second reads one for each `members` rows
  Divisor members;
};

// Neighbouring blocks take the same part of a band of rows, and so share gamma and beta. All of a
// band's parts come before the next band, so that the blocks at work stay close in memory.
struct Place {
  i64 row_tile, part;

  KS_FN Place(const Args& args, i64 block) {
    const i64 turn = args.band.quotient(block), band = args.parts.quotient(turn);
    row_tile = block + (band - turn) * args.band.value;
    part = turn - band * args.parts.value;
  }
};

TILE_KERNEL kernel(Args args) {
  const Problem& problem = args.problem;
  const u32 turn = u32(args.first_block) + blockIdx.x;
  // The second pass runs backwards, to start on what the first left in the cache.
  const i64 block = SECOND_PASS ? u32(args.blocks) - 1 - turn : turn;
  const i64 later = SECOND_PASS ? block - args.lookahead : block + args.lookahead;
  if (args.lookahead && threadIdx.x == 0 && later >= 0) {
    const Place place(args, later);
    prefetch_tile(problem, place.row_tile, place.part);
  }
  const auto [row_tile, part] = Place(args, block);
  if (row_tile * TILE_ROWS >= problem.rows) return;  // the last band may be narrower
  Tile tile(problem);
  tile.read<SECOND_PASS>(row_tile, part);

  if constexpr (SECOND_PASS) {
    Array<Transform, M_SLICE> transforms;
    KS_UNROLL for (int i = 0; i < M_SLICE && !is_same<Norm, NoNorm<Acc>>; ++i) {
      transforms[i] = args.transforms[args.members.quotient(tile.window.readable_row(i))];
    }
    tile.write(transforms);
  } else {
    const auto summaries = Norm::summarize(tile, 1 / part_count(problem.length, part, TILE_LENGTH));
    KS_UNROLL for (int i = 0; i < M_SLICE; ++i) {
      if (Cluster::rank() == 0 && tile.window.has_row(i)) {
        args.summaries[tile.window.row(i) * args.parts.value + part] = summaries[i];
      }
    }
  }
}
