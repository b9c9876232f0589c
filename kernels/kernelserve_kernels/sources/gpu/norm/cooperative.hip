// Normalizes a row that is spread over the registers of several blocks: one read and one write.
//
// Each block posts its part's summary to a slot in device memory, and waits for the others'.
// Nothing promises that they run at the same time, so a block that has waited long enough measures
// the missing parts itself. That gives the same bits, and cannot deadlock.
// Parameters: MAX_PARTS, which is at most BLOCK.
#include "gpu/norm/rescale.h"
#include "gpu/norm/tile.h"

// Carries one part's summary to the row's other blocks. It needs no fence, because each word is
// written and read whole, and differs from BLANK once it has arrived.
struct SummarySlot {
  using Word = Choose<sizeof(Acc) == 4, u32, u64>;
  static constexpr int WORDS = sizeof(Summary) / sizeof(Word);
  static constexpr Word BLANK = ~Word(0);  // a NaN, which `clear.hip` writes
  volatile Word words[WORDS];

  KS_FN void post(Summary summary) {
    const auto bits = bit_cast<Array<Word, WORDS>>(summary);
    KS_UNROLL for (int i = 0; i < WORDS; ++i) words[i] = smaller(bits[i], BLANK - 1);
  }

  KS_FN bool await(Summary& summary, int polls) const {
    Array<Word, WORDS> bits;
    bool posted;
    KS_ROLLED do {
      KS_UNROLL for (int i = 0; i < WORDS; ++i) bits[i] = words[i];
      posted = true;
      KS_UNROLL for (int i = 0; i < WORDS; ++i) posted &= bits[i] != BLANK;
    } while (!posted && --polls > 0);
    summary = bit_cast<Summary>(bits);
    return posted;
  }
};

struct Args {
  i64 first_block;
  Problem problem;
  i64 lookahead;  // in blocks; 0 for none
  Divisor parts;
  SummarySlot* slots;  // one for each part of each row
};

// A poll is a round trip to memory, so this is some hundreds of microseconds.
constexpr int PATIENCE = 512;

// Posts the summary of the part in `tile`, and collects all the parts' into `summaries`. Returns
// the first part that is still missing, or `parts`.
KS_FN int exchange(Tile& tile, int part, int parts, SummarySlot* slots, Summary* summaries,
                   int polls) {
  const int watched = threadIdx.x;
  const Acc count = part_count(tile.problem.length, part, TILE_LENGTH);
  const Summary summary = Norm::summarize(tile, 1 / count)[0];
  if (watched == part) slots[part].post(summary);
  const bool missing = watched < parts && !slots[watched].await(summaries[watched], polls);
  if (!uniform(__syncthreads_or(missing))) return parts;
  Array<int, 1> first{missing ? watched : parts};
  Cluster::reduce(first, [](int a, int b) { return smaller(a, b); });
  return uniform(first[0]);
}

TILE_KERNEL kernel(Args args) {
  __shared__ Summary summaries[MAX_PARTS];
  const Problem& problem = args.problem;
  const u32 block = u32(args.first_block) + blockIdx.x;
  const int parts = int(args.parts.value);
  if (args.lookahead && threadIdx.x == 0) {
    const i64 later = block + args.lookahead, later_row = args.parts.quotient(later);
    prefetch_tile(problem, later_row, later - later_row * parts);
  }
  const i64 row = args.parts.quotient(block);
  const int own = int(block - row * parts);

  Tile tile(problem);
  for (int part = own, polls = PATIENCE;; polls = 1) {
    tile.read(row, part);
    const int missing = exchange(tile, part, parts, args.slots + row * parts, summaries, polls);
    if (missing == parts && part == own) break;
    part = missing == parts ? own : missing;
  }

  Array<Transform, 1> transform;
  const Summary summary = summarize_row<Team<WAVE, 1>>(problem, parts, [&](i64 part) {
    return Item{summaries[part], part_count(problem.length, part, TILE_LENGTH)};
  });
  if (uniform(problem.prepare(summary, transform[0]))) {
    if (own == 0 && threadIdx.x == 0) problem.write_statistics(row, transform[0]);
    tile.write(transform);
  } else if (own == 0) {
    rescale_row<Cluster>(reloaded(problem), row, true);
  }
}
