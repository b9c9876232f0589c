// The state of a launch, and of the block that a host thread is running.
#pragma once
#include <stdarg.h>
#include <stdio.h>
#include "sim/calls.h"
#include "sim/fiber.h"

using i64 = long long;
using Address = unsigned long;

constexpr int MAX_THREADS = 1024;
// The least that any supported GPU has, and the anchor in `sim/entry.h`.
constexpr int MAX_SHARED_BYTES = (48 << 10) + 16;
constexpr int MESSAGE_BYTES = 512;
// Not a power of two, or the tops of all the stacks would fall into one set of the cache.
constexpr Address STACK_BYTES = (64 << 10) + 320;

struct Range {
  Address start, bytes;

  bool holds(Address address, Address size) const {
    return address - start <= bytes && size <= bytes - (address - start);
  }
};

// `devices/sim.py` has the same layout.
struct Launch {
  void (*entry)(const void* arguments);
  void* (*touch_shared)();
  Range arguments;
  const Range* buffers;
  i64 buffer_count, blocks, threads, wave_size;
  i64 serial;  // differs between launches
  i64 has_failed;
  char message[MESSAGE_BYTES];
};

enum class State { AT_EXCHANGE, AT_BARRIER, FINISHED };

struct Thread {
  void* stack;
  State state;
  int site;
  SimExchange kind;
  unsigned value, operand, result;
};

// Who touched a byte of shared memory since the last barrier: a thread's number plus one, or none.
struct Touches {
  static constexpr unsigned short SEVERAL = 0xffff;
  unsigned short writer, reader, adder;
};

struct Block {
  Launch* launch;
  i64 serial;
  unsigned index, current;
  Range stack;      // the current thread's
  Range recent[2];  // the buffers that were last read and last written
  Range shared, constants;
  void* scheduler;
  Range stacks;
  Thread threads[MAX_THREADS];
  Touches touches[MAX_SHARED_BYTES];
};

static thread_local Block* block __attribute__((tls_model("initial-exec")));

// Only a launch's first failure is kept.
__attribute__((format(printf, 2, 3))) static void report(Launch* launch, const char* format, ...) {
  if (__atomic_exchange_n(&launch->has_failed, 1, __ATOMIC_RELAXED)) return;
  va_list values;
  va_start(values, format);
  vsnprintf(launch->message, MESSAGE_BYTES, format, values);
  va_end(values);
}

static bool has_failed(const Launch* launch) {
  return __atomic_load_n(&launch->has_failed, __ATOMIC_RELAXED);
}

// Leaves the current thread for good, before it does the harm.
__attribute__((format(printf, 1, 2), noreturn, cold)) static void fail(const char* format, ...) {
  char what[MESSAGE_BYTES / 2];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  report(block->launch, "%s, in thread %u of block %u", what, block->current, block->index);
  ks_sim_switch(&block->threads[block->current].stack, block->scheduler);
  __builtin_unreachable();
}
