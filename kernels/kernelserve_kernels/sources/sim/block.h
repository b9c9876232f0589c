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
constexpr Address MAX_SHARED_BYTES = (48 << 10) + 16;
// A caller's library holds the shared memory of all its kernels.
constexpr Address MAX_CALLERS_SHARED_BYTES = 4 << 20;
constexpr int MESSAGE_BYTES = 512;
// Not a power of two, or the tops of all the stacks would fall into one set of the cache.
constexpr Address STACK_BYTES = (64 << 10) + 320;

struct Range {
  Address start, bytes;

  bool holds(Address address, Address size) const {
    return address - start <= bytes && size <= bytes - (address - start);
  }
};

struct Buffer : Range {
  const char* name;
};

// `devices/simulator.py` has the same layout.
struct Launch {
  void (*entry)(const void* arguments);
  void* (*prepare)(int wave_size);  // gives the place of dynamic shared memory
  Range arguments;
  const Buffer* buffers;
  i64 buffer_count, dynamic_bytes, wave_size;
  ks_sim_Extent grid, extent;
  i64 blocks, threads;
  i64 is_strict;  // for built-in kernels, which do without much that a GPU tolerates
  i64 serial;     // differs between launches
  i64 has_failed;
  Address failed_call;  // where in the library a failed check would have returned to, or zero
  char message[MESSAGE_BYTES];
};

enum class State { AT_EXCHANGE, AT_BARRIER, FINISHED };

struct Thread {
  void* stack;
  State state;
  int site;
  Address call;
  ks_sim_Exchange kind;
  unsigned operand;
  ks_sim_Word value, result;
};

// The first thread that touched a byte of shared memory in some way, when, and one other or itself.
struct Touch {
  Address time : 44, first : 10, second : 10;
};

struct Touches {
  Touch writer, reader, adder;
};

// Two threads' accesses to a byte of shared memory, with nothing to order them.
struct Race {
  Touch Touches::*earlier, Touches::*later;
  unsigned other;
  Address offset, call;
};

// A write that races only if it changes the bytes, which is not known until it is done.
struct Suspect {
  Race race;
  Range bytes;
  char before[16];
};

struct Block {
  Launch* launch;
  i64 serial;
  unsigned index, current;
  ks_sim_Word ready;  // the lanes of the current wave that have yet to get their turn
  Range stack;        // the current thread's
  Range recent[2];    // the buffers that were last read and last written
  Range shared, dynamic, library, globals;
  Address call;                     // where the check that is under way returns to
  Address wave_time, barrier_time;  // when the wave, and the block, last met
  Suspect suspect;
  void* scheduler;
  Range stacks, touches;
  Thread threads[MAX_THREADS];
};

static thread_local Block* block __attribute__((tls_model("initial-exec")));

// A thread or a block as its kernel knows it.
struct Name {
  char text[40];

  Name(unsigned at, ks_sim_Extent of) {
    if (of.y == 1 && of.z == 1) snprintf(text, sizeof text, "%u", at);
    else snprintf(text, sizeof text, "(%u, %u, %u)", at % of.x, at / of.x % of.y, at / of.x / of.y);
  }
};

static Name thread_name(unsigned thread) { return {thread, block->launch->extent}; }
static Name block_name() { return {block->index, block->launch->grid}; }

// Only a launch's first failure is kept, and for that one this gives true.
__attribute__((format(printf, 2, 3))) static bool report(Launch* launch, const char* format, ...) {
  if (__atomic_exchange_n(&launch->has_failed, 1, __ATOMIC_RELAXED)) return false;
  va_list values;
  va_start(values, format);
  vsnprintf(launch->message, MESSAGE_BYTES, format, values);
  va_end(values);
  return true;
}

static bool has_failed(const Launch* launch) {
  return __atomic_load_n(&launch->has_failed, __ATOMIC_RELAXED);
}

// Leaves the current thread for good, before it does the harm.
__attribute__((format(printf, 1, 2), noreturn, cold)) static void fail(const char* format, ...) {
  char what[MESSAGE_BYTES * 3 / 4];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  const Name thread = thread_name(block->current);
  if (report(block->launch, "%s, in thread %s of block %s", what, thread.text, block_name().text))
    block->launch->failed_call = block->call ? block->call - block->library.start : 0;
  ks_sim_switch(&block->threads[block->current].stack, block->scheduler);
  __builtin_unreachable();
}
