// Merges the matrix of states that a pass stored, in a fixed order. A task takes some columns.
// Parameters: Parts, Sink, TILE.
#include "training/cpu/device.h"

constexpr int BATCH = 256;  // rows, since one long sequence would add up its rounding errors

struct Args {
  Parts parts;
  i64 rows, columns;
  Sink sink;
};

extern "C" void kernel(const Args* args, i64 task) {
  using Total = Parts::State<f64>;
  const i64 first = task * TILE, count = smaller<i64>(args->columns - first, TILE);
  Total totals[TILE], recent[TILE];
  for (int at = 0; at < count; ++at) totals[at] = recent[at] = Total::empty();
  for (i64 row = 0; row < args->rows; ++row) {
    const bool ends_batch = (row + 1) % BATCH == 0 || row + 1 == args->rows;
    for (int at = 0; at < count; ++at) {
      recent[at].merge(widened(args->parts.load(row * args->columns + first + at)));
      if (ends_batch) totals[at].merge(recent[at]), recent[at] = Total::empty();
    }
  }
  for (int at = 0; at < count; ++at) args->sink.store(first + at, totals[at]);
}
