// Loads and stores, each of which is checked. Their operands are the data, and then the terms whose
// sum is the address.
#pragma once
#include <cstdio>
#include <cstring>

#include "opcodes.h"

// The top 16 bits of a flat address say which of the other spaces it is in.
enum Space { GLOBAL, LDS, SCRATCH, FLAT };
enum Direction { LOAD, STORE };

struct Access {
  Space space;
  Direction direction;
  u32 bytes;
  bool is_signed = false;

  // The compiler joins neighbouring words into one access, which then has a word's alignment.
  u32 alignment() const { return std::min(bytes, 4u); }

  [[noreturn]] void refuse(int lane, u64 address, const char* why) const {
    char message[128];
    snprintf(message, sizeof message, "lane %d %s %u bytes at %#lx, which is %s", lane,
             direction == LOAD ? "loads" : "stores", bytes, address, why);
    throw std::runtime_error(message);
  }

  u8* locate(Wave& w, int lane, u64 address) const {
    const u64 where = space == FLAT ? address >> 48 : u64(space);
    const bool is_local = where == LDS || where == SCRATCH;
    if (is_local) address = u32(address);
    if (address & (alignment() - 1)) refuse(lane, address, "misaligned");
    if (is_local) {
      const std::span<u32> words = where == LDS ? w.lds : w.scratch[lane];
      const char* outside = where == LDS ? "outside the block's LDS" : "outside the lane's scratch";
      if (address + bytes > words.size_bytes()) refuse(lane, address, outside);
      return reinterpret_cast<u8*>(words.data()) + address;
    }
    for (const Region& region : w.global) {
      if (region.size < bytes || address - region.start > region.size - bytes) continue;
      if (direction == STORE && !region.is_writable) refuse(lane, address, "read-only");
      return reinterpret_cast<u8*>(address);
    }
    refuse(lane, address, "outside the arguments and the buffers that they point into");
  }

  void transfer(Wave& w, const Operand& data, const Lanes<u64>& addresses) const {
    require(data.kind == Operand::VECTOR && data.words == (bytes + 3) / 4, "the wrong registers");
    w.each_active([&](int lane) {
      u8* memory = locate(w, lane, addresses[lane]);
      for (int n = 0; n < data.words; ++n, memory += 4) {
        u32& word = w.v[data.number + n][lane];
        if (bytes == 1) move<u8>(word, data.shift, memory);
        else if (bytes == 2) move<u16>(word, data.shift, memory);
        else move<u32>(word, 0, memory);
      }
    });
  }

  template <class T> void move(u32& word, int shift, u8* memory) const {
    T& value = *reinterpret_cast<T*>(memory);
    if (direction == STORE) value = word >> shift;
    else word = is_signed ? std::make_signed_t<T>(value) : value;
  }
};

inline Lanes<u64> sum_of(const Wave& w, u32 first, u32 end) {
  Lanes<u64> sums{};
  for (u32 n = first; n < end; ++n) {
    const auto widened = [](u32 x) { return u64(x); };
    const auto terms = w[n].words == 1 ? evaluate_lanes(widened, w, n) : w.read<u64>(n);
    for (int lane = 0; lane < LANES; ++lane) sums[lane] += terms[lane];
  }
  return sums;
}

inline Lanes<u64> addresses(const Wave& w) { return sum_of(w, 1, w.instruction->count); }

inline void access(const string& name, Access access) {
  define(name, [=](Wave& w) { access.transfer(w, w[0], addresses(w)); });
}

// The operands of these are two sets of data, then an offset, the base, and the other offset.
inline void access_twice(const string& name, Access access) {
  define(name, [=](Wave& w) {
    const auto first = sum_of(w, 2, 4), second = sum_of(w, 3, 5);
    access.transfer(w, w[0], first), access.transfer(w, w[1], second);
  });
}

// An atomic operation that returns nothing. Waves take turns, so a plain update is atomic.
template <class T> void update(const string& name, Space space, auto combine) {
  define(name, [=](Wave& w) {
    const Access access{space, STORE, sizeof(T)};
    const auto values = w.read<T>(0);
    const auto at = addresses(w);
    w.each_active([&](int lane) {
      if (at[lane] % sizeof(T)) access.refuse(lane, at[lane], "misaligned");
      T& target = *reinterpret_cast<T*>(access.locate(w, lane, at[lane]));
      target = combine(target, values[lane]);
    });
  });
}

inline void define_memory() {
  struct Kind {
    string name, lds_name;
    Direction direction;
    u32 bytes;
    bool is_signed = false;
  };
  const Kind KINDS[] = {
      {"load_ubyte", "read_u8", LOAD, 1},       {"load_sbyte", "read_i8", LOAD, 1, true},
      {"load_ushort", "read_u16", LOAD, 2},     {"load_sshort", "read_i16", LOAD, 2, true},
      {"store_byte", "write_b8", STORE, 1},     {"store_short", "write_b16", STORE, 2},
      {"load_dword", "read_b32", LOAD, 4},      {"store_dword", "write_b32", STORE, 4},
      {"load_dwordx2", "read_b64", LOAD, 8},    {"store_dwordx2", "write_b64", STORE, 8},
      {"load_dwordx3", "read_b96", LOAD, 12},   {"store_dwordx3", "write_b96", STORE, 12},
      {"load_dwordx4", "read_b128", LOAD, 16},  {"store_dwordx4", "write_b128", STORE, 16},
  };
  for (const auto& [name, lds_name, direction, bytes, is_signed] : KINDS) {
    access("global_" + name, {GLOBAL, direction, bytes, is_signed});
    access("flat_" + name, {FLAT, direction, bytes, is_signed});
    access("scratch_" + name, {SCRATCH, direction, bytes, is_signed});
    access("ds_" + lds_name, {LDS, direction, bytes, is_signed});
  }
  for (u32 bytes : {4, 8}) {
    access_twice("ds_read2_b" + std::to_string(8 * bytes), {LDS, LOAD, bytes});
    access_twice("ds_write2_b" + std::to_string(8 * bytes), {LDS, STORE, bytes});
  }
  update<u32>("ds_or_b32", LDS, std::bit_or{});
  update<u32>("ds_add_u32", LDS, std::plus{});
  update<u64>("global_atomic_add_x2", GLOBAL, std::plus{});
  for (u32 words : {1, 2, 4, 8, 16}) {
    define("s_load_dword" + (words > 1 ? "x" + std::to_string(words) : ""), [=](Wave& w) {
      const u8* memory = Access{GLOBAL, LOAD, 4 * words}.locate(w, 0, addresses(w)[0]);
      memcpy(&w.s[w[0].number], memory, 4 * words);
    });
  }
}
