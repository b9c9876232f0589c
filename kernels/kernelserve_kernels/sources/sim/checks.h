// The checks that the compiler's sanitizers call before each of a kernel's memory accesses.
#pragma once
#include <string.h>
#include "sim/block.h"

static const char* name_of(bool is_write) { return is_write ? "write" : "read"; }

// Reads do not race with reads, nor atomic additions with each other. All other pairs do.
static void check_race(Address offset, Address size, unsigned short Touches::*kind) {
  const auto name = [](auto touch) {
    return touch == &Touches::adder ? "atomic addition" : name_of(touch == &Touches::writer);
  };
  const unsigned short self = block->current + 1;
  for (Touches* byte = block->touches + offset; size--; ++byte) {
    const auto check_against = [&](unsigned short Touches::*earlier) {
      if (!(byte->*earlier) || byte->*earlier == self) return;
      if (earlier == kind && kind != &Touches::writer) return;
      fail("race in shared memory: the %s of byte %ld follows another thread's %s with no barrier",
           name(kind), byte - block->touches, name(earlier));
    };
    check_against(&Touches::writer);
    check_against(&Touches::reader);
    check_against(&Touches::adder);
    byte->*kind = !(byte->*kind) || byte->*kind == self ? self : Touches::SEVERAL;
  }
}

[[noreturn]] static void fail_outside(Address address, Address size, bool is_write) {
  const auto distance = [&](Range range) {
    if (address < range.start) return range.start - address;
    return address - range.start < range.bytes ? 0 : address - range.start - range.bytes;
  };
  Range nearest = block->shared;
  const char* what = "shared memory";
  for (i64 at = 0; at < block->launch->buffer_count; ++at)
    if (distance(block->launch->buffers[at]) < distance(nearest))
      nearest = block->launch->buffers[at], what = "a buffer";
  fail("out-of-bounds %s of %lu bytes at offset %ld of %s of %lu bytes", name_of(is_write), size,
       long(address - nearest.start), what, nearest.bytes);
}

__attribute__((noinline)) static void check_slowly(Address address, Address size, bool is_write) {
  const Launch& launch = *block->launch;
  for (i64 at = 0; at < launch.buffer_count; ++at)
    if (launch.buffers[at].holds(address, size)) {
      block->recent[is_write] = launch.buffers[at];
      return;
    }
  if (block->shared.holds(address, size)) {
    const auto kind = is_write ? &Touches::writer : &Touches::reader;
    return check_race(address - block->shared.start, size, kind);
  }
  if (!is_write && (launch.arguments.holds(address, size) || block->constants.holds(address, size)))
    return;
  if (size) fail_outside(address, size, is_write);
}

static inline void check(Address address, Address size, bool is_write) {
  if (!block->stack.holds(address, size) && !block->recent[is_write].holds(address, size))
    check_slowly(address, size, is_write);
}

// The start of what the sanitizer knows about a misaligned access.
struct Mismatch {
  const char* file;
  unsigned line, column;
  const void* type;
  unsigned char log2_alignment;
};

// Clang checks the alignment of a struct only if it is bound to a reference, and not when it is
// copied from a pointer. Such a copy could crash the host, so Clang's vector accesses come here.
static void check_vector(Address address, bool is_write) {
  if (address % 16)
    fail("misaligned access: the address is %lu past a multiple of 16", address % 16);
  check(address, 16, is_write);
}

#define SIZED_CHECKS(SIZE)                                                           \
  void __asan_load##SIZE##_noabort(Address address) { check(address, SIZE, false); } \
  void __asan_store##SIZE##_noabort(Address address) { check(address, SIZE, true); }

extern "C" {
SIZED_CHECKS(1) SIZED_CHECKS(2) SIZED_CHECKS(4) SIZED_CHECKS(8) SIZED_CHECKS(16)
void __asan_loadN_noabort(Address address, Address size) { check(address, size, false); }
void __asan_storeN_noabort(Address address, Address size) { check(address, size, true); }
void __asan_handle_no_return() {}
void __wrap___asan_load16_noabort(Address address) { check_vector(address, false); }
void __wrap___asan_store16_noabort(Address address) { check_vector(address, true); }

void* __wrap_memmove(void* to, const void* from, Address size) {
  check(Address(from), size, false);
  check(Address(to), size, true);
  return memmove(to, from, size);
}

void* __wrap_memcpy(void* to, const void* from, Address size) {
  return __wrap_memmove(to, from, size);
}

void* __wrap_memset(void* to, int byte, Address size) {
  check(Address(to), size, true);
  return memset(to, byte, size);
}

unsigned long long ks_sim_atomic_add(void* counter, int bytes, unsigned long long amount) {
  const Address address = Address(counter);
  if (address % bytes)
    fail("misaligned access: the address is %lu past a multiple of %d", address % bytes, bytes);
  if (!block->shared.holds(address, bytes)) check(address, bytes, true);
  else check_race(address - block->shared.start, bytes, &Touches::adder);
  const auto add = [&](auto* to) { return __atomic_fetch_add(to, amount, __ATOMIC_SEQ_CST); };
  if (bytes == 4) return add(static_cast<unsigned*>(counter));
  return add(static_cast<unsigned long long*>(counter));
}

void __ubsan_handle_type_mismatch_v1_abort(const Mismatch* mismatch, Address address) {
  const Address alignment = Address(1) << mismatch->log2_alignment;
  fail("misaligned access on line %u: the address is %lu past a multiple of %lu", mismatch->line,
       address % alignment, alignment);
}

void __ubsan_handle_divrem_overflow_abort(const Mismatch* where) {
  fail("integer division by zero on line %u", where->line);
}
}
