// Runs GPU kernels on the host: a block at a time on each core, with a fiber for each thread.
//
// A thread runs until it needs others. Then it waits for the rest of its wave (a shuffle or a vote)
// or of its block (a barrier), all of which must arrive at the same place. In a caller's kernel,
// the lanes of a wave may part and shuffle among themselves.
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#include "sim/checks.h"

struct ThreadLocal { size_t library, offset; };
extern "C" void* __tls_get_addr(ThreadLocal*);

namespace {

constexpr int POISON = 0xff;  // NaN in every float type, and -1 in every signed integer
constexpr Address CANARY = 0x5ca1ab1e0ddba115;  // at the bottom of each stack
// Below the first stack, so that it overflows as harmlessly as the others, up to a closed page.
constexpr Address MARGIN_BYTES = 1 << 20;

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
    unmap(static_cast<Block*>(memory)->touches);
    unmap({Address(memory), sizeof(Block)});
  });
}

bool grow(Range& range, Address bytes) {
  if (range.bytes >= bytes) return true;
  void* memory = map(bytes);
  if (!memory) return false;
  unmap(range);
  range = {Address(memory), bytes};
  return true;
}

Range stack_of(unsigned thread) {
  return {block->stacks.start + MARGIN_BYTES + thread * STACK_BYTES, STACK_BYTES};
}

Address& canary_of(Range stack) { return *reinterpret_cast<Address*>(stack.start); }

// Hands over to the next lane of the wave that is ready, or from the last to the scheduler.
void switch_from(void** stack) {
  if (!block->ready) return ks_sim_switch(stack, block->scheduler);
  block->current = first_of_wave() + __builtin_ctzll(block->ready);
  block->ready &= block->ready - 1;
  block->stack = stack_of(block->current);
  ks_sim_switch(stack, block->threads[block->current].stack);
}

void suspend(State state) {
  if (canary_of(block->stack) != CANARY) block->call = 0, fail_overflow();
  judge_suspect();
  Thread& self = block->threads[block->current];
  self.state = state;
  switch_from(&self.stack);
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
    report(block->launch, "divergent %s in block %s: thread %s %s, but thread %s %s",
           Whereabouts::name_of(leader.state < other.state ? leader : other), block_name().text,
           thread_name(first).text, Whereabouts(leader).text, thread_name(at).text,
           Whereabouts(other).text);
    return false;
  }
  return true;
}

// The lanes that exchange next. Those that are earliest in the code go first, to catch up with the
// rest. They are matched by line, because the compiler may have copied a call.
ks_sim_Word next_group(const Thread* lanes, unsigned count) {
  const Thread* earliest = nullptr;
  for (const Thread* lane = lanes; lane < lanes + count; ++lane)
    if (lane->state == State::AT_EXCHANGE && (!earliest || lane->call < earliest->call))
      earliest = lane;
  ks_sim_Word group = 0;
  for (unsigned at = 0; earliest && at < count; ++at) {
    const Thread& lane = lanes[at];
    if (lane.state == earliest->state && lane.site == earliest->site && lane.kind == earliest->kind)
      group |= 1ull << at;
  }
  return group;
}

bool exchange(Thread* lanes, unsigned count, ks_sim_Word group) {
  const auto takes_part = [&](unsigned lane) { return lane < count && group >> lane & 1; };
  ks_sim_Word ballot = 0;
  if (lanes[__builtin_ctzll(group)].kind == KS_SIM_BALLOT)
    for (unsigned lane = 0; lane < count; ++lane)
      if (lanes[lane].value) ballot |= 1ull << lane;
  for (unsigned lane = 0; lane < count; ++lane) {
    if (!takes_part(lane)) continue;
    Thread& self = lanes[lane];
    const unsigned source = self.kind == KS_SIM_FROM_XOR ? lane ^ self.operand : self.operand;
    if (source >= count && block->launch->is_strict) {
      report(block->launch, "the shuffle on line %d reads lane %u of a wave of %u, in block %u",
             self.site, source, count, block->index);
      return false;
    }
    if (self.kind == KS_SIM_BALLOT) self.result = ballot & group;
    else self.result = takes_part(source) ? lanes[source].value : ~0ull;
  }
  return true;
}

// Runs a wave up to its next barrier, or to its end.
bool run_wave(unsigned first, unsigned end) {
  Thread* const lanes = block->threads + first;
  const unsigned count = end - first;
  const bool is_strict = block->launch->is_strict;
  for (ks_sim_Word group = ~0ull >> (64 - count);;) {
    block->current = first;
    block->ready = group;
    switch_from(&block->scheduler);
    if (has_failed(block->launch) || (is_strict && !are_together(first, end))) return false;
    if (!is_strict) group = next_group(lanes, count), ++block->wave_time;
    else if (lanes->state != State::AT_EXCHANGE) return true;
    if (!group) return true;
    if (!exchange(lanes, count, group)) return false;
  }
}

// Finds the kernel's library, whose thread-local data is the block's shared memory.
int find_kernel(dl_phdr_info* library, size_t, void* data) {
  const ElfW(Phdr) *last = nullptr, *shared = nullptr;
  for (auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
    if (part->p_type == PT_LOAD) last = part;
    if (part->p_type == PT_TLS) shared = part;
  }
  if (!last) return 0;
  block->library = {library->dlpi_addr, last->p_vaddr + last->p_memsz};
  if (!block->library.holds(Address(block->launch->entry), 1)) return 0;
  block->shared.bytes = shared ? shared->p_memsz : 0;
  static_cast<ThreadLocal*>(data)->library = library->dlpi_tls_modid;
  const Range variables = {library->dlpi_addr + last->p_vaddr, last->p_memsz};
  block->globals = block->launch->is_strict ? Range{} : variables;
  return 1;
}

// Readies this host thread for the blocks of a launch.
bool join(Launch* launch) {
  if (!block && (block = static_cast<Block*>(map(sizeof(Block)))))
    pthread_setspecific(block_key, block);
  if (!block) return report(launch, "no memory for a block"), false;
  block->launch = launch;
  if (block->serial == launch->serial) return true;
  block->recent[0] = block->recent[1] = block->suspect.bytes = {};
  const Address dynamic = Address(launch->prepare(launch->wave_size));
  block->dynamic = launch->is_strict ? Range{} : Range{dynamic, KS_SIM_DYNAMIC_BYTES};
  // glibc's `dlpi_tls_data` can be null if another library has just been loaded.
  ThreadLocal data{};
  dl_iterate_phdr(find_kernel, &data);
  block->shared.start = data.library ? Address(__tls_get_addr(&data)) : 0;
  const Address shared = block->shared.bytes, old_stacks = block->stacks.start;
  if (shared > (launch->is_strict ? MAX_SHARED_BYTES : MAX_CALLERS_SHARED_BYTES))
    return report(launch, "%lu bytes of shared memory are more than a GPU has", shared), false;
  if (!grow(block->touches, shared * sizeof(Touches)) ||
      !grow(block->stacks, MARGIN_BYTES + launch->threads * STACK_BYTES))
    return report(launch, "no memory for a block of %lld threads", launch->threads), false;
  if (block->stacks.start != old_stacks)
    mprotect(reinterpret_cast<void*>(block->stacks.start), 64 << 10, PROT_NONE);
  block->serial = launch->serial;
  return true;
}

}  // namespace

extern "C" ks_sim_Place ks_sim_place() {
  const Launch& launch = *block->launch;
  return {block->current, block->index, unsigned(launch.threads), unsigned(launch.blocks)};
}

extern "C" ks_sim_Extent ks_sim_block_extent() { return block->launch->extent; }
extern "C" ks_sim_Extent ks_sim_grid_extent() { return block->launch->grid; }

extern "C" int ks_sim_barrier(int site, bool vote) {
  Thread& self = block->threads[block->current];
  self.site = site;
  self.value = vote;
  suspend(State::AT_BARRIER);
  return self.result;
}

extern "C" ks_sim_Word ks_sim_exchange(int site, ks_sim_Exchange kind, ks_sim_Word value,
                                       unsigned operand) {
  Thread& self = block->threads[block->current];
  self.site = site;
  self.call = CALL;
  self.kind = kind;
  self.value = value;
  self.operand = operand;
  suspend(State::AT_EXCHANGE);
  return self.result;
}

// One write for each call, so that blocks do not mix their text and no buffer holds it back.
extern "C" int ks_sim_printf(const char* format, ...) {
  char text[4096];
  va_list values;
  va_start(values, format);
  const int bytes = vsnprintf(text, sizeof text, format, values);
  va_end(values);
  return bytes < 0 ? bytes : write(STDOUT_FILENO, text, strlen(text));
}

// A task for `host/threads.cpp`.
extern "C" void ks_sim_run_block(Launch* const* arguments, i64 index) {
  Launch* const launch = *arguments;
  if (has_failed(launch) || !join(launch)) return;
  const unsigned threads = launch->threads, wave_size = launch->wave_size;
  block->index = index;
  memset(reinterpret_cast<void*>(block->shared.start), POISON, block->shared.bytes);
  for (unsigned at = 0; at < threads; ++at) {
    const Range stack = stack_of(at);
    canary_of(stack) = CANARY;
    block->threads[at].stack =
        new_stack(reinterpret_cast<char*>(stack.start + stack.bytes), start_thread);
  }

  for (;;) {
    block->barrier_time = ++block->wave_time;
    for (unsigned first = 0; first < threads; first += wave_size)
      if (!run_wave(first, first + wave_size < threads ? first + wave_size : threads)) return;
    if (!are_together(0, threads) || block->threads[0].state == State::FINISHED) return;
    unsigned votes = 0;
    for (unsigned at = 0; at < threads; ++at) votes += block->threads[at].value;
    for (unsigned at = 0; at < threads; ++at) block->threads[at].result = votes;
  }
}
