// Map, gather and fill on the CPU. A task is TASK_SIZE consecutive elements of the output, or a
// patch of a transposed view.
#include "cpu/memory.h"
#include "elementwise/mapping.h"

// A fixed number of elements is worked on at a time, so that the compiler vectorises the chains.
constexpr int BLOCK = 64;

template <class To, class From> KS_INLINE void convert_block(const From* from, To* to) {
  using V = Vec<Value>;
  for (int at = 0; at < BLOCK; at += lanes<V>) store(to + at, load<V>(from + at));
}

inline void read(const Dense<X>& input, i64 first, i64 count, X* to) {
  __builtin_memcpy(to, input.data + first, count * sizeof(X));
}

inline void read(const Noise& input, i64 first, i64 count, f32* to) {
  for (i64 at = 0; at < count; ++at) to[at] = input.at(first + at);
}

template <class Index, int DEPTH, int RANK>
void read(const Staged<X, Index, DEPTH, RANK>& input, i64 first, i64 count, X* to) {
  for (i64 done = 0; done < count;) {
    const Run<X> run = input.locate(first + done);
    const i64 length = smaller(run.length, count - done);
    if (!run.next) for (i64 at = 0; at < length; ++at) to[done + at] = run.fill;
    else if (run.step == 1) __builtin_memcpy(to + done, run.next, length * sizeof(X));
    else for (i64 at = 0; at < length; ++at) to[done + at] = run.next[at * run.step];
    done += length;
  }
}

template <class Function>
KS_INLINE void write(Y* to, i64 count, const Value (&values)[BLOCK], const Function& function) {
  Value results[BLOCK];
  for (int at = 0; at < BLOCK; ++at) results[at] = function(values[at]);
  Y rounded[BLOCK];
  convert_block(results, count == BLOCK ? to : rounded);
  if (count < BLOCK) __builtin_memcpy(to, rounded, count * sizeof(Y));
}

// Works out the input's elements from `first` to `last`, and writes them `shift` positions later.
template <class Source>
KS_INLINE void map_run(const Args& args, const Source& input, i64 first, i64 last, i64 shift) {
  if constexpr (is_same<X, Y> && Head::length + Tail::length == 0) {
    read(input, first, last - first, args.y + shift + first);
  } else {
    const Head head = args.head;
    const Tail tail = args.tail;
    X elements[BLOCK] = {};
    for (; first < last; first += BLOCK) {
      const i64 count = smaller<i64>(BLOCK, last - first);
      if (count == BLOCK) read(input, first, BLOCK, elements);  // a copy of known size
      else read(input, first, count, elements);
      Value values[BLOCK];
      convert_block(elements, values);
      for (Value& value : values) value = head(value);
      write(args.y + shift + first, count, values, tail);
      if (HAS_SINE) write(args.sine + shift + first, count, values, sine_of<Value>);
    }
  }
}

template <class Source> void run_task(const Args& args, const Source& input, i64 task) {
  map_run(args, input, task * TASK_SIZE, smaller(args.size, (task + 1) * TASK_SIZE), 0);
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
void run_task(const Args& args, const Transposed<X, SIDE, RANK>& input, i64 task) {
  constexpr int N = 16 / sizeof(X), PITCH = SIDE + LINE_BYTES / sizeof(X);
  alignas(LINE_BYTES) X staged[SIDE][PITCH];
  const Patch<X> patch = input.patch(task);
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
    const i64 position = patch.position + row * patch.row_spacing;
    map_run(args, Dense<X>{staged[row]}, 0, patch.columns, position);
  }
}

extern "C" void kernel(const Args* args, i64 task) { run_task(*args, args->input, task); }
