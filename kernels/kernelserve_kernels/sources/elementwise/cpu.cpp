// Map, gather and fill on the CPU. A task is TASK_SIZE consecutive elements of the output.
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

template <class Output> void run_task(const Args& args, Output* y, i64 first, i64 last) {
  if constexpr (is_same<X, Output> && Head::length + Tail::length == 0) {
    read(args.input, first, last - first, y + first);
  } else {
    const Head head = args.head;
    const Tail tail = args.tail;
    X elements[BLOCK] = {};
    for (; first < last; first += BLOCK) {
      const i64 count = smaller<i64>(BLOCK, last - first);
      if (count == BLOCK) read(args.input, first, BLOCK, elements);  // a copy of known size
      else read(args.input, first, count, elements);
      Value values[BLOCK];
      convert_block(elements, values);
      for (Value& value : values) value = head(value);
      write(y + first, count, values, tail);
      if (HAS_SINE) write(args.sine + first, count, values, sine_of<Value>);
    }
  }
}

extern "C" void kernel(const Args* args, i64 task) {
  run_task(*args, args->y, task * TASK_SIZE, smaller(args->size, (task + 1) * TASK_SIZE));
}
