// What a simulated kernel asks of the scheduler.
#pragma once

// Threads and blocks are numbered with x changing fastest.
struct ks_sim_Place { unsigned thread, block, threads, blocks; };
struct ks_sim_Extent { unsigned x, y, z; };

// What each lane receives: lane `operand`'s value, that of its own lane xor `operand`, or a bit
// for each lane whose value is not zero.
enum ks_sim_Exchange : int { KS_SIM_FROM_LANE, KS_SIM_FROM_XOR, KS_SIM_BALLOT };

using ks_sim_Word = unsigned long long;
constexpr int KS_SIM_DYNAMIC_BYTES = 64 << 10;

extern "C" {
// Constant for as long as a thread runs, which is all that its code can see.
__attribute__((const)) ks_sim_Place ks_sim_place();
__attribute__((const)) ks_sim_Extent ks_sim_block_extent();
__attribute__((const)) ks_sim_Extent ks_sim_grid_extent();
// `site` tells apart the places in the source, so that threads at different ones are caught.
// A barrier counts the votes.
int ks_sim_barrier(int site, bool vote);
ks_sim_Word ks_sim_exchange(int site, ks_sim_Exchange kind, ks_sim_Word value, unsigned operand);
// These give the old value of an integer of 2, 4 or 8 bytes.
ks_sim_Word ks_sim_atomic_add(void* counter, int bytes, ks_sim_Word amount);
ks_sim_Word ks_sim_compare_and_swap(void* word, int bytes, ks_sim_Word expected, ks_sim_Word next);
__attribute__((format(printf, 1, 2))) int ks_sim_printf(const char* format, ...);
[[noreturn]] void ks_sim_trap(int line, const char* what);
}
