// What a simulated kernel asks of the scheduler.
#pragma once

struct SimPlace { unsigned thread, block, threads, blocks; };

// What each lane receives: lane `operand`'s value, that of its own lane xor `operand`, or a vote.
enum SimExchange : int { SIM_FROM_LANE, SIM_FROM_XOR, SIM_ANY, SIM_ALL };

extern "C" {
// Constant for as long as a thread runs, which is all that its code can see.
__attribute__((const)) SimPlace ks_sim_place();
// `site` tells apart the places in the source, so that threads at different ones are caught.
int ks_sim_barrier(int site, int vote);
unsigned ks_sim_exchange(int site, SimExchange kind, unsigned value, unsigned operand);
// Adds to an integer of 4 or 8 bytes, and gives its old value.
unsigned long long ks_sim_atomic_add(void* counter, int bytes, unsigned long long amount);
}
