// The checks that the compiler's sanitizers call before each of a kernel's memory accesses.
#pragma once
#include <string.h>
#include "sim/races.h"

#define CALL Address(__builtin_return_address(0))

// Between the end of the launch's dynamic shared memory and that of the room for it, there is none.
static bool is_shared(Address address, Address size) {
  const Range dynamic = block->dynamic;
  if (address + size <= dynamic.start || address >= dynamic.start + dynamic.bytes)
    return block->shared.holds(address, size);
  return Range{dynamic.start, Address(block->launch->dynamic_bytes)}.holds(address, size);
}

[[noreturn]] static void fail_overflow() {
  fail("stack overflow: a simulated thread has %lu KiB for arrays and calls", STACK_BYTES >> 10);
}

[[noreturn]] static void fail_outside(Address address, Address size, bool is_write) {
  const Launch& launch = *block->launch;
  const char* access = is_write ? "write" : "read";
  if (Address(__builtin_frame_address(0)) < block->stack.start) fail_overflow();
  if (address < 1 << 20) fail("out-of-bounds %s at offset %lu of a null pointer", access, address);
  const auto distance = [&](Range range) {
    if (address < range.start) return range.start - address;
    return address - range.start < range.bytes ? 0 : address - range.start - range.bytes;
  };
  Buffer nearest = {block->shared, "shared memory"};
  const auto consider = [&](Buffer other) {
    if (distance(other) < distance(nearest)) nearest = other;
  };
  if (!launch.is_strict) {
    if (launch.dynamic_bytes || block->dynamic.holds(address, 1))
      nearest = {{block->dynamic.start, Address(launch.dynamic_bytes)}, "dynamic shared memory"};
    consider({block->stack, "the thread's stack"});
    consider({block->library, "the source's code and variables"});
  }
  for (i64 at = 0; at < launch.buffer_count; ++at) consider(launch.buffers[at]);
  fail("out-of-bounds %s of %lu bytes at offset %ld of %s of %lu bytes", access, size,
       long(address - nearest.start), nearest.name, nearest.bytes);
}

__attribute__((noinline)) static void check_slowly(Address address, Address size, bool is_write,
                                                   Address call) {
  const Launch& launch = *block->launch;
  block->call = call;
  for (i64 at = 0; at < launch.buffer_count; ++at)
    if (launch.buffers[at].holds(address, size)) {
      block->recent[is_write] = launch.buffers[at];
      return;
    }
  if (is_shared(address, size))
    return (is_write ? check_race<&Touches::writer> : check_race<&Touches::reader>)(address, size);
  if (!is_write && (launch.arguments.holds(address, size) || block->library.holds(address, size)))
    return;
  if (size && !block->globals.holds(address, size)) fail_outside(address, size, is_write);
}

// Inlined, so that `CALL` is in the kernel.
__attribute__((always_inline)) static inline void check(Address address, Address size,
                                                        bool is_write) {
  if (!block->stack.holds(address, size) && !block->recent[is_write].holds(address, size))
    check_slowly(address, size, is_write, CALL);
}

__attribute__((always_inline)) static inline void check_alignment(Address address, int bytes) {
  block->call = CALL;
  if (address % bytes)
    fail("misaligned access: the address is %lu past a multiple of %d", address % bytes, bytes);
}

// The start of what the sanitizer knows about a misaligned access.
struct Mismatch {
  const char* file;
  unsigned line, column;
  const void* type;
  unsigned char log2_alignment;
};

// What it knows about an index outside an array.
struct Overrun {
  struct Type {
    unsigned short kind, info;  // of an integer: twice the log of its bits, plus one if signed
    char name[];
  };
  const char* file;
  unsigned line, column;
  const Type *array, *index;
};

// A caller's line is found from `failed_call`, because this one may be in a header.
struct Line {
  char text[24] = "";

  explicit Line(const Mismatch* where) {
    if (block->launch->is_strict) snprintf(text, sizeof text, " on line %u", where->line);
  }
};

// Clang checks the alignment of a struct only if it is bound to a reference, and not when it is
// copied from a pointer. Such a copy could crash the host, so Clang's vector accesses come here.
__attribute__((always_inline)) static inline void check_vector(Address address, bool is_write) {
  check_alignment(address, 16);
  check(address, 16, is_write);
}

// The address sanitizer's calls, and the thread sanitizer's.
#define SIZED_CHECKS(SIZE)                                                           \
  void __asan_load##SIZE##_noabort(Address address) { check(address, SIZE, false); } \
  void __asan_store##SIZE##_noabort(Address address) { check(address, SIZE, true); } \
  void __tsan_read##SIZE(Address address) { check(address, SIZE, false); }           \
  void __tsan_write##SIZE(Address address) { check(address, SIZE, true); }

extern "C" {
SIZED_CHECKS(1) SIZED_CHECKS(2) SIZED_CHECKS(4) SIZED_CHECKS(8) SIZED_CHECKS(16)
void __asan_loadN_noabort(Address address, Address size) { check(address, size, false); }
void __asan_storeN_noabort(Address address, Address size) { check(address, size, true); }
void __tsan_read_range(Address address, Address size) { check(address, size, false); }
void __tsan_write_range(Address address, Address size) { check(address, size, true); }
void __tsan_vptr_update(Address address, void*) { check(address, sizeof(void*), true); }
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_init() {}
void __asan_handle_no_return() {}
void __wrap___asan_load16_noabort(Address address) { check_vector(address, false); }
void __wrap___asan_store16_noabort(Address address) { check_vector(address, true); }

void* __wrap_memmove(void* to, const void* from, Address size) {
  check(Address(from), size, false);
  check(Address(to), size, true);
  return memmove(to, from, size);
}

__attribute__((alias("__wrap_memmove"))) void* __wrap_memcpy(void*, const void*, Address);

void* __wrap_memset(void* to, int byte, Address size) {
  check(Address(to), size, true);
  return memset(to, byte, size);
}

ks_sim_Word ks_sim_atomic_add(void* counter, int bytes, ks_sim_Word amount) {
  const Address address = Address(counter);
  check_alignment(address, bytes);
  if (is_shared(address, bytes)) check_race<&Touches::adder>(address, bytes);
  else check(address, bytes, true);
  const auto add = [&](auto* to) { return __atomic_fetch_add(to, amount, __ATOMIC_SEQ_CST); };
  if (bytes == 2) return add(static_cast<unsigned short*>(counter));
  if (bytes == 4) return add(static_cast<unsigned*>(counter));
  return add(static_cast<ks_sim_Word*>(counter));
}

// It races with nothing, because the usual loop around it starts with a plain read.
ks_sim_Word ks_sim_compare_and_swap(void* word, int bytes, ks_sim_Word expected, ks_sim_Word next) {
  const Address address = Address(word);
  check_alignment(address, bytes);
  if (!is_shared(address, bytes)) check(address, bytes, true);
  const auto swap = [&](auto* at) { return __sync_val_compare_and_swap(at, expected, next); };
  if (bytes == 2) return swap(static_cast<unsigned short*>(word));
  if (bytes == 4) return swap(static_cast<unsigned*>(word));
  return swap(static_cast<ks_sim_Word*>(word));
}

void ks_sim_trap(int line, const char* what) {
  block->call = 0;
  fail("line %d: %s", line, what);
}

void __ubsan_handle_type_mismatch_v1_abort(const Mismatch* mismatch, Address address) {
  const Address alignment = Address(1) << mismatch->log2_alignment;
  block->call = CALL;
  fail("misaligned access%s: the address is %lu past a multiple of %lu", Line(mismatch).text,
       address % alignment, alignment);
}

void __ubsan_handle_divrem_overflow_abort(const Mismatch* where) {
  block->call = CALL;
  fail("integer division by zero%s", Line(where).text);
}

void __ubsan_handle_out_of_bounds_abort(const Overrun* overrun, Address index) {
  block->call = CALL;
  const bool is_int = overrun->index->info == (5 << 1 | 1);
  fail("out-of-bounds index %ld of an array of type %s", is_int ? int(index) : long(index),
       overrun->array->name);
}

void __ubsan_handle_missing_return(const void*) {
  block->call = CALL;
  fail("a function ended without returning a value");
}
}
