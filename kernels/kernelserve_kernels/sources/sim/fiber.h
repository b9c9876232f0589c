// Switching stacks by hand. `swapcontext` would make a system call for each switch.
#pragma once

// Saves the callee-saved registers on this stack and its pointer in `from`, then resumes `to`.
extern "C" __attribute__((visibility("hidden"))) void ks_sim_switch(void** from, void* to);

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl ks_sim_switch
  .hidden ks_sim_switch
  .p2align 4
ks_sim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
// Six registers, where to return, and the slot of the call that a function expects to come from.
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .globl ks_sim_switch
  .hidden ks_sim_switch
  .p2align 4
ks_sim_switch:
  stp x29, x30, [sp, #-160]!
  stp x19, x20, [sp, #16];  stp x21, x22, [sp, #32];  stp x23, x24, [sp, #48]
  stp x25, x26, [sp, #64];  stp x27, x28, [sp, #80];  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x9, sp
  str x9, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #16];  ldp x21, x22, [sp, #32];  ldp x23, x24, [sp, #48]
  ldp x25, x26, [sp, #64];  ldp x27, x28, [sp, #80];  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  ldp x29, x30, [sp], #160
  ret
  .popsection
)");
constexpr int FRAME_WORDS = 20, RETURN_WORD = 1;
#else
#error "the sim device runs on x86-64 and aarch64 only"
#endif

// The pointer of a new stack that, once switched to, runs `start`, which must never return.
inline void* new_stack(char* top, void (*start)()) {
  void** frame = reinterpret_cast<void**>(top) - FRAME_WORDS;
  frame[RETURN_WORD] = reinterpret_cast<void*>(start);
  return frame;
}
