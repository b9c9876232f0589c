// Map, gather and fill on the CPU. A task is TASK_SIZE consecutive elements of the output, or a
// patch of a transposed view. With STREAMING, results bypass the caches.
#include "cpu/formulas.h"
#include "elementwise/mapping.h"

using V = Vec<Value>;
constexpr int LANES = lanes<V>, PREFETCH_BYTES = 2048;
constexpr int CHUNK = 1024;  // elements, few enough that the staged inputs stay in the first cache
constexpr bool ONLY_MOVES = is_same<X, Y> && Head::length + Tail::length == 0;

template <class T> KS_INLINE void repeat(T value, i64 count, T* to) {
  constexpr int N = VECTOR_BYTES / sizeof(T);
  const auto copies = splat<Stored<T, N>>(bit_cast<Element<Stored<T, N>>>(value));
  for (; count >= N; count -= N, to += N) __builtin_memcpy(to, &copies, sizeof copies);
  while (count > 0) to[--count] = value;
}

// Each gives `count` elements of an input. They are copied `to` a buffer unless they lie in a row.
template <class T> const T* read(const Dense<T>& input, i64 first, i64, T*) {
  return input.data + first;
}

inline const f32* read(const Noise& input, i64 first, i64 count, f32* to) {
  for (i64 at = 0; at < count; ++at) to[at] = input[first + at];
  return to;
}

template <class T, class Index, int DEPTH, int RANK>
const T* read(const Staged<T, Index, DEPTH, RANK>& input, i64 first, i64 count, T* to) {
  for (i64 done = 0; done < count;) {
    const Run<T> run = input.locate(first + done);
    const i64 length = smaller(run.length, count - done);
    if (!run.next || run.step == 0) repeat(run.next ? *run.next : run.fill, length, to + done);
    else if (run.step == 1 && length == count) return run.next;
    else if (run.step == 1) __builtin_memcpy(to + done, run.next, length * sizeof(T));
    else for (i64 at = 0; at < length; ++at) to[done + at] = run.next[at * run.step];
    done += length;
  }
  return to;
}

template <class Input> using Buffer = typename Input::Element[CHUNK];
template <class Input> using Start = const typename Input::Element*;
template <class Input> using Loaded = Vec<Wide<typename Input::Element>, LANES>;

KS_INLINE void write(Y* to, V result, int used) {
  const bool is_aligned = u64(to) % (LANES * sizeof(Y)) == 0;
  if (STREAMING && used == LANES && is_aligned) stream(to, stored_as<Y>(result));
  else store_first(to, result, used);
}

// Computes `count` outputs from `position` on. It has one loop, so each formula is inlined once.
template <class Starts>
KS_INLINE void map_run(const Args& args, Starts starts, i64 position, i64 count) {
  Y *const y = args.y + position, *const sine = args.sine;
  if constexpr (ONLY_MOVES) {
    if ((const void*)starts.first != y) __builtin_memcpy(y, starts.first, count * sizeof(Y));
  } else {
    const Head head = args.head;
    const Tail tail = args.tail;
    for (i64 at = 0; at < count; at += LANES) {
      const int used = smaller<i64>(LANES, count - at);
      Inputs::Each<Loaded> loaded;
      const auto load_vector = [=](auto& vector, auto start) KS_LAMBDA {
        prefetch(start + at, PREFETCH_BYTES);
        vector = load<decltype(+vector)>(start + at, used);
      };
      for_each(load_vector, loaded, starts);
      const V value = apply<V>(head, loaded);
      write(y + at, apply<V>(tail, Tuple<V>{value}), used);
      if (HAS_SINE) write(sine + position + at, each_lane(value, sine_of<Value>), used);
    }
  }
}

template <class Sources> void run_task(const Args& args, const Sources& inputs, i64 task) {
  alignas(LINE_BYTES) typename Sources::template Each<Buffer> buffers;
  const i64 end = smaller((task + 1) * TASK_SIZE, args.size), chunk = ONLY_MOVES ? TASK_SIZE : CHUNK;
  for (i64 first = task * TASK_SIZE; first < end; first += chunk) {
    const i64 count = smaller(chunk, end - first);
    Inputs::Each<Start> starts;
    const auto read_chunk = [&](auto& start, const auto& input, auto* buffer) KS_LAMBDA {
      start = read(input, first, count, ONLY_MOVES ? decltype(buffer)(args.y + first) : buffer);
    };
    for_each(read_chunk, starts, inputs, buffers);
    map_run(args, starts, first, count);
  }
}

// Exchanges rows and columns. Each round of interleaving does so for one bit of their numbers.
template <int N> struct Square {
  template <int HALF> struct Interleaved {
    static constexpr int source(int lane) { return lane % 2 * N + HALF * N / 2 + lane / 2; }
  };

  static KS_INLINE void transpose(const X* from, i64 stride, X* to, int pitch) {
    Stored<X, N> lines[N], next[N];
#pragma GCC unroll 16
    for (int at = 0; at < N; ++at) __builtin_memcpy(&lines[at], from + at * stride, sizeof *lines);
#pragma GCC unroll 4
    for (int bit = 1; bit < N; bit *= 2) {
#pragma GCC unroll 8
      for (int at = 0; at < N / 2; ++at) {
        next[2 * at] = shuffle<Interleaved<0>>(lines[at], lines[at + N / 2]);
        next[2 * at + 1] = shuffle<Interleaved<1>>(lines[at], lines[at + N / 2]);
      }
#pragma GCC unroll 16
      for (int at = 0; at < N; ++at) lines[at] = next[at];
    }
#pragma GCC unroll 16
    for (int at = 0; at < N; ++at) __builtin_memcpy(to + at * pitch, &lines[at], sizeof *lines);
  }
};

template <int SIDE, int RANK>
void run_task(const Args& args, const Tuple<Transposed<X, SIDE, RANK>>& inputs, i64 task) {
  constexpr int N = 16 / sizeof(X), PITCH = SIDE + LINE_BYTES / sizeof(X);
  alignas(LINE_BYTES) X staged[SIDE][PITCH];
  const Patch<X> patch = inputs.first.patch(task);
  // A patch at an edge may be ragged.
  const int rows = patch.rows / N * N, columns = patch.columns / N * N;
  for (int column = 0; column < columns; column += N) {
    const X* top = patch.corner + column * patch.column_stride;
    for (int row = 0; row < rows; row += N) {
      Square<N>::transpose(top + row, patch.column_stride, &staged[row][column], PITCH);
    }
  }
  for (int row = 0; row < patch.rows; ++row) {
    for (int column = row < rows ? columns : 0; column < patch.columns; ++column) {
      staged[row][column] = patch.at(row, column);
    }
    const Tuple<const X*> start{staged[row]};
    map_run(args, start, patch.position + row * patch.row_spacing, patch.columns);
  }
}

extern "C" void kernel(const Args* args, i64 task) {
  run_task(*args, args->inputs, args->first_block + task);
  if constexpr (STREAMING) finish_streaming();
}
