// Runs GPU kernels on the host: a block at a time on each core, with a fiber for each thread.
//
// A thread runs until it needs others. Then it waits for the rest of its wave (a shuffle or a vote)
// or of its block (a barrier), all of which must arrive at the same place.
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include "sim/checks.h"

namespace {

constexpr int POISON = 0xff;  // NaN in every float type, and -1 in every signed integer

void* map(Address bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  return memory == MAP_FAILED ? nullptr : memory;
}

void unmap(Range range) {
  if (range.start) munmap(reinterpret_cast<void*>(range.start), range.bytes);
}

pthread_key_t block_key;

__attribute__((constructor)) void free_blocks_with_their_threads() {
  pthread_key_create(&block_key, [](void* memory) {
    unmap(static_cast<Block*>(memory)->stacks);
    unmap({Address(memory), sizeof(Block)});
  });
}

bool reserve(i64 threads) {
  if (!block) {
    if (!(block = static_cast<Block*>(map(sizeof(Block))))) return false;
    pthread_setspecific(block_key, block);
  }
  if (const Address bytes = threads * STACK_BYTES; block->stacks.bytes < bytes) {
    void* stacks = map(bytes);
    if (!stacks) return false;
    unmap(block->stacks);
    block->stacks = {Address(stacks), bytes};
  }
  return true;
}

Range stack_of(unsigned thread) {
  return {block->stacks.start + thread * STACK_BYTES, STACK_BYTES};
}

// Hands over to the next lane of the wave, or from its last lane to the scheduler.
void suspend(State state) {
  Thread& self = block->threads[block->current];
  self.state = state;
  const unsigned next = block->current + 1;
  if ((next & (block->launch->wave_size - 1)) == 0 || next == block->launch->threads)
    return ks_sim_switch(&self.stack, block->scheduler);
  block->current = next;
  block->stack = stack_of(next);
  ks_sim_switch(&self.stack, block->threads[next].stack);
}

void start_thread() {
  block->launch->entry(reinterpret_cast<const void*>(block->launch->arguments.start));
  block->threads[block->current].site = 0;
  suspend(State::FINISHED);
}

struct Whereabouts {
  char text[48];

  explicit Whereabouts(const Thread& thread) {
    if (thread.state == State::FINISHED) snprintf(text, sizeof text, "has returned");
    else snprintf(text, sizeof text, "is at the %s on line %d", name_of(thread), thread.site);
  }

  static const char* name_of(const Thread& thread) {
    return thread.state == State::AT_BARRIER ? "barrier" : "shuffle";
  }
};

bool are_together(unsigned first, unsigned end) {
  const Thread& leader = block->threads[first];
  for (unsigned at = first + 1; at < end; ++at) {
    const Thread& other = block->threads[at];
    if (other.state == leader.state && other.site == leader.site) continue;
    report(block->launch, "divergent %s in block %u: thread %u %s, but thread %u %s",
           Whereabouts::name_of(leader.state < other.state ? leader : other), block->index, first,
           Whereabouts(leader).text, at, Whereabouts(other).text);
    return false;
  }
  return true;
}

bool exchange(Thread* lanes, unsigned count) {
  unsigned votes = 0;
  if (lanes->kind == SIM_ANY || lanes->kind == SIM_ALL)
    for (unsigned lane = 0; lane < count; ++lane) votes += lanes[lane].value;
  for (unsigned lane = 0; lane < count; ++lane) {
    Thread& self = lanes[lane];
    const unsigned source = self.kind == SIM_FROM_XOR ? lane ^ self.operand : self.operand;
    if (source >= count) {
      report(block->launch, "the shuffle on line %d reads lane %u of a wave of %u, in block %u",
             self.site, source, count, block->index);
      return false;
    }
    if (self.kind == SIM_ANY) self.result = votes > 0;
    else if (self.kind == SIM_ALL) self.result = votes == count;
    else self.result = lanes[source].value;
  }
  return true;
}

// Runs a wave up to its next barrier, or to its end.
bool run_wave(unsigned first, unsigned end) {
  for (;;) {
    block->current = first;
    block->stack = stack_of(first);
    ks_sim_switch(&block->scheduler, block->threads[first].stack);
    if (has_failed(block->launch) || !are_together(first, end)) return false;
    if (block->threads[first].state != State::AT_EXCHANGE) return true;
    if (!exchange(block->threads + first, end - first)) return false;
  }
}

// Finds the kernel's library, whose thread-local data is the block's shared memory.
int find_kernel(dl_phdr_info* library, size_t, void*) {
  Address end = 0;
  const ElfW(Phdr)* shared = nullptr;
  for (auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
    if (part->p_type == PT_LOAD) end = part->p_vaddr + part->p_memsz;
    if (part->p_type == PT_TLS) shared = part;
  }
  block->constants = {library->dlpi_addr, end};
  if (!block->constants.holds(Address(block->launch->entry), 1)) return 0;
  block->shared = shared ? Range{Address(library->dlpi_tls_data), shared->p_memsz} : Range{};
  return 1;
}

}  // namespace

extern "C" SimPlace ks_sim_place() {
  const Launch& launch = *block->launch;
  return {block->current, block->index, unsigned(launch.threads), unsigned(launch.blocks)};
}

extern "C" int ks_sim_barrier(int site, int vote) {
  Thread& self = block->threads[block->current];
  self.site = site;
  self.value = vote;
  suspend(State::AT_BARRIER);
  return self.result;
}

extern "C" unsigned ks_sim_exchange(int site, SimExchange kind, unsigned value, unsigned operand) {
  Thread& self = block->threads[block->current];
  self.site = site;
  self.kind = kind;
  self.value = value;
  self.operand = operand;
  suspend(State::AT_EXCHANGE);
  return self.result;
}

// A task for `host/threads.cpp`.
extern "C" void ks_sim_run_block(Launch* const* arguments, i64 index) {
  Launch* const launch = *arguments;
  if (has_failed(launch)) return;
  const unsigned threads = launch->threads, wave_size = launch->wave_size;
  if (!reserve(threads)) return report(launch, "no memory for the stacks of %u threads", threads);
  block->launch = launch;
  block->index = index;
  if (block->serial != launch->serial) {
    block->serial = launch->serial;
    block->recent[0] = block->recent[1] = {};
    launch->touch_shared();
    dl_iterate_phdr(find_kernel, nullptr);
  }
  const Range shared = block->shared;
  if (shared.bytes > MAX_SHARED_BYTES)
    return report(launch, "%lu bytes of shared memory are more than a GPU has", shared.bytes);
  memset(reinterpret_cast<void*>(shared.start), POISON, shared.bytes);
  for (unsigned at = 0; at < threads; ++at)
    block->threads[at].stack =
        new_stack(reinterpret_cast<char*>(stack_of(at).start + STACK_BYTES), start_thread);

  for (;;) {
    memset(block->touches, 0, shared.bytes * sizeof(Touches));
    for (unsigned first = 0; first < threads; first += wave_size)
      if (!run_wave(first, first + wave_size < threads ? first + wave_size : threads)) return;
    if (!are_together(0, threads) || block->threads[0].state == State::FINISHED) return;
    bool any = false;
    for (unsigned at = 0; at < threads; ++at) any |= block->threads[at].value != 0;
    for (unsigned at = 0; at < threads; ++at) block->threads[at].result = any;
  }
}
