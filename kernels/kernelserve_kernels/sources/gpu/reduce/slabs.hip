// Reduces a dense tensor of small slabs, each `count` rows by `width` columns, down their columns.
// The slices are too short and unaligned for vector loads. So a block copies whole slabs to shared
// memory, 16 bytes at a time, and a thread walks through each slice there.
// Parameters: UNROLL, VECTOR.
#include "gpu/reduce/input.h"

using Vector = Pack<X, VECTOR>;

struct Args {
  i64 first_block;
  Input input;  // of one operand
  Output output;
  i64 elements, slices;
  i64 block_elements, block_slices;  // block_elements is a multiple of VECTOR
};

KS_FN void stage(const X* from, int elements, Vector* staged) {
  const int vectors = elements / VECTOR, own = threadIdx.x;
  auto packs = unspecified<Array<Vector, UNROLL>>();
  KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
    const int vector = own + u * BLOCK;
    if (vector < vectors) packs[u] = load<VECTOR, true>(from + vector * VECTOR);
  }
  KS_UNROLL for (int u = 0; u < UNROLL; ++u) {
    if (own + u * BLOCK < vectors) staged[own + u * BLOCK] = packs[u];
  }
  const int rest = vectors * VECTOR + own;
  if (rest < elements) reinterpret_cast<X*>(staged)[rest] = from[rest];
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(Args args) {
  __shared__ Vector staged[UNROLL * BLOCK];
  const Input& input = args.input;
  const auto& x = input.operands.first;
  const u32 block = u32(args.first_block) + blockIdx.x;
  const i64 first_element = block * args.block_elements;
  const i64 first_slice = block * args.block_slices;
  stage(x.data + first_element, int(smaller(args.elements - first_element, args.block_elements)),
        staged);

  const int slices = int(smaller(args.slices - first_slice, args.block_slices));
  const int count = int(args.output.count), width = int(x.columns.offset(1));
  KS_ROLLED for (int slice = threadIdx.x; slice < slices; slice += BLOCK) {
    const X* top = reinterpret_cast<const X*>(staged) + int(x.rows.offset(slice));
    State state = State::identity();
    KS_UNROLL_BY_4 for (int row = 0; row < count; ++row) {
      state.add(input.value(Tuple<const X*>{top}, row * width), row);
    }
    args.output.write(first_slice + slice, state);
  }
}
