// Map, gather and fill on a GPU. A block takes a tile of consecutive elements of the output, and
// each thread has PACKS loads of LANES elements of each input in flight before it uses any.
#include "gpu/prelude.h"
#include "elementwise/mapping.h"

constexpr int ROUND = THREADS * LANES;
constexpr int TILE = PACKS * ROUND;

template <class T> KS_FN Pack<T, LANES> read(const Dense<T>& input, i64 first) {
  return load<LANES, STREAMS_COPIES>(input.data + first);
}

KS_FN Pack<f32, LANES> read(const Noise& input, i64 first) {
  Array<f32, LANES> values;
  KS_UNROLL for (int lane = 0; lane < LANES; ++lane) values[lane] = input[first + lane];
  return Pack<f32, LANES>::of(values);
}

template <class T, class Index, int DEPTH, int RANK>
KS_FN Pack<T, LANES> read(const Staged<T, Index, DEPTH, RANK>& input, i64 first) {
  Run<T> run = input.locate(first);
  Array<T, LANES> elements{};
  if (run.length >= LANES) {
    const bool is_aligned = reinterpret_cast<u64>(run.next) % sizeof elements == 0;
    if (run.step == 1 && is_aligned) return load<LANES>(run.next);
    KS_UNROLL for (int lane = 0; lane < LANES; ++lane) elements[lane] = run.take();
  } else {
    // A rolled loop compiles faster. It cannot index registers, so it shifts each element in.
    KS_ROLLED for (int lane = 0; lane < LANES; ++lane) {
      if (run.length == 0) run = input.locate(first + lane);
      KS_UNROLL for (int at = 1; at < LANES; ++at) elements[at - 1] = elements[at];
      elements[LANES - 1] = run.take();
    }
  }
  return Pack<T, LANES>::of_bits(elements);
}

// A thread's elements of one input.
template <class Input> struct Share {
  Array<Pack<typename Input::Element, LANES>, PACKS> packs;

  KS_FN auto operator[](int at) const { return packs[at / LANES][at % LANES]; }
};

KS_FN void map_tile(const Args& args, i64 start) {
  const i64 first = start + threadIdx.x * LANES;
  Inputs::Each<Share> shares;
  const auto read_share = [=](auto& share, const auto& input) KS_INLINE {
    KS_UNROLL for (int at = 0; at < PACKS; ++at) share.packs[at] = read(input, first + at * ROUND);
  };
  // The compiler would otherwise put off each load until the pack before it is worked out.
  const auto materialize = [](auto& share) KS_INLINE {
    KS_UNROLL for (int at = 0; at < PACKS; ++at) share.packs[at].materialize();
  };
  for_each(read_share, shares, args.inputs);
  for_each(materialize, shares);
  KS_UNROLL for (int pack = 0; pack < PACKS; ++pack) {
    Array<Value, LANES> results, sines;
    KS_UNROLL for (int lane = 0; lane < LANES; ++lane) {
      const Value value = call_on_lane(args.head, shares, pack * LANES + lane);
      results[lane] = args.tail(value);
      sines[lane] = sine_of(value);
    }
    const i64 at = first + pack * ROUND;
    store<STREAMS_COPIES>(args.y + at, Pack<Y, LANES>::of(results));
    if (HAS_SINE) store<STREAMS_COPIES>(args.sine + at, Pack<Y, LANES>::of(sines));
  }
}

KS_FN void map_remainder(const Args& args, i64 start) {
  KS_ROLLED for (i64 at = start + threadIdx.x; at < args.size; at += THREADS) {
    map_element(args, at, call_on_lane(args.head, args.inputs, at));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(Args args) {
  const i64 start = (args.first_block + blockIdx.x) * TILE;
  if (start + TILE <= args.size) map_tile(args, start);
  else map_remainder(args, start);
}
