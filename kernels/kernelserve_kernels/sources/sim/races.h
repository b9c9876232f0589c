// Finds races in shared memory. Reads do not race with reads, nor atomic operations with each
// other. All other pairs do, unless their block or their wave met in between.
#pragma once
#include <string.h>
#include "sim/block.h"

static unsigned first_of_wave() { return block->current & -block->launch->wave_size; }

[[noreturn]] static void fail_race(const Race& race) {
  const auto name = [](Touch Touches::*kind) {
    if (kind != &Touches::adder) return kind == &Touches::writer ? "write" : "read";
    return block->launch->is_strict ? "atomic addition" : "atomic operation";
  };
  const bool needs_wave_only = !block->launch->is_strict && race.other >= first_of_wave();
  block->call = race.call;
  fail("race in shared memory: the %s of byte %lu follows another thread's %s (thread %s) with no "
       "barrier%s", name(race.later), race.offset, name(race.earlier), thread_name(race.other).text,
       needs_wave_only ? " or __syncwarp()" : "");
}

// Many threads may set one flag to one value.
static void judge_suspect() {
  Suspect& suspect = block->suspect;
  if (!suspect.bytes.bytes) return;
  if (memcmp(suspect.before, reinterpret_cast<void*>(suspect.bytes.start), suspect.bytes.bytes))
    fail_race(suspect.race);
  suspect.bytes = {};
}

__attribute__((cold)) static void found(const Race& race, Range bytes) {
  Suspect& suspect = block->suspect;
  if (block->launch->is_strict || race.later != &Touches::writer ||
      bytes.bytes > sizeof suspect.before)
    fail_race(race);
  judge_suspect();
  suspect = {race, bytes};
  memcpy(suspect.before, reinterpret_cast<void*>(bytes.start), bytes.bytes);
}

template <Touch Touches::*KIND> static void check_race(Address address, Address size) {
  const unsigned self = block->current, wave = first_of_wave();
  // Waves run in order, so any other that has been here since the barrier is an earlier one.
  const auto is_recent = [&](Touch touch) {
    return touch.time >= (touch.first < wave ? block->barrier_time : block->wave_time);
  };
  const Address start = address - block->shared.start;
  Touches* const touches = reinterpret_cast<Touches*>(block->touches.start);
  for (Address offset = start, end = start + size; offset < end;) {
    // Bytes with one history, as those of a value nearly always have, are judged once.
    Touches byte = touches[offset];
    Address next = offset + 1;
    while (next < end && !memcmp(touches + next, touches + offset, sizeof byte)) ++next;
    const auto check_against = [&](Touch Touches::*earlier) {
      const Touch touch = byte.*earlier;
      if ((earlier == KIND && KIND != &Touches::writer) || !is_recent(touch)) return;
      const unsigned other = touch.first == self ? touch.second : touch.first;
      if (other != self) found({earlier, KIND, other, offset, block->call}, {address, size});
    };
    check_against(&Touches::writer);
    check_against(&Touches::reader);
    check_against(&Touches::adder);
    Touch& touch = byte.*KIND;
    if (KIND == &Touches::writer || !is_recent(touch)) touch = {block->wave_time, self, self};
    else if (touch.first != self) touch.second = self;
    while (offset < next) touches[offset++] = byte;
  }
}
