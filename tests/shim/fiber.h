// Switches between stacks.
#pragma once

#include <cstddef>

#if !(defined(__x86_64__) && defined(__ELF__))
#include <ucontext.h>
#endif

namespace shim {

#if defined(__x86_64__) && defined(__ELF__)

// swapcontext makes a system call, which would be most of the tests' time.
struct Context {
  void* stack_pointer;
};

extern "C" void shim_switch(void** save, void* resume);
asm(R"(
.pushsection .text
.hidden shim_switch
.type shim_switch, @function
shim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection
)");

inline void switch_context(Context& from, Context& to) {
  shim_switch(&from.stack_pointer, to.stack_pointer);
}

// `entry` must not return.
inline void prepare_context(Context& context, char* stack, std::size_t bytes, void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  void** top = reinterpret_cast<void**>(stack + bytes);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(entry);
  context.stack_pointer = top - 2 - kSavedRegisters;
}

#else

using Context = ucontext_t;

inline void switch_context(Context& from, Context& to) { swapcontext(&from, &to); }

inline void prepare_context(Context& context, char* stack, std::size_t bytes, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = bytes;
  makecontext(&context, entry, 0);
}

#endif

}  // namespace shim
