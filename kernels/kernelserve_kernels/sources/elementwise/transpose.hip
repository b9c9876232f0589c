// Map and gather of a transposed view on a GPU. A block reads a patch down its columns into shared
// memory, and writes it along its rows.
// Parameters: THREADS, a multiple of the patch's side.
#include "gpu/prelude.h"
#include "elementwise/mapping.h"

constexpr int SIDE = decltype(Inputs::first)::SIDE, LINES = THREADS / SIDE, ROUNDS = SIDE / LINES;
// One more word in each column puts a row's elements in different banks.
constexpr int PITCH = SIDE + (sizeof(X) < 4 ? 4 / sizeof(X) : 1);

extern "C" __global__ void __launch_bounds__(THREADS) kernel(Args args) {
  __shared__ X staged[SIDE][PITCH];
  const Patch<X> patch = args.inputs.first.patch(u32(args.first_block) + blockIdx.x);
  const int lane = threadIdx.x % SIDE, line = threadIdx.x / SIDE;

  // Past the patch's edges a thread reads the last element again, which spares its loads a test.
  Array<X, ROUNDS> elements;
  KS_UNROLL for (int round = 0; round < ROUNDS; ++round) {
    const int column = smaller(line + round * LINES, patch.columns - 1);
    elements[round] = patch.at(smaller(lane, patch.rows - 1), column);
  }
  KS_UNROLL for (int round = 0; round < ROUNDS; ++round) {
    staged[line + round * LINES][lane] = elements[round];
  }
  __syncthreads();

  if (lane >= patch.columns) return;
  KS_UNROLL_BY_4 for (int row = line; row < patch.rows; row += LINES) {
    const i64 position = patch.position + row * patch.row_spacing + lane;
    map_element(args, position, args.head(staged[lane][row]));
  }
}
