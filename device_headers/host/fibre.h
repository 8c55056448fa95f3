// Fibres: stacks, and switching between them. x86-64 has its own switch, which spares ucontext's system call.
#pragma once
#if !defined(__x86_64__) && !defined(PT_UCONTEXT)
#define PT_UCONTEXT
#endif
#ifdef PT_UCONTEXT
#include <ucontext.h>
#endif
#include <sys/mman.h>

#include <cstddef>
#include <cstring>
#include <string>

namespace pt::host {

// CUDA gives a thread 512 KiB; the checks need about as much again. Pages cost nothing until touched.
constexpr size_t stack_bytes = 1280 << 10, guard_bytes = 128 << 10;

#ifndef PT_UCONTEXT
#ifdef __APPLE__
#define PT_SWITCH_SYMBOL "_pt_switch"
#else
#define PT_SWITCH_SYMBOL "pt_switch"
#endif
extern "C" __attribute__((visibility("hidden"))) void pt_switch(void** save, void* resume);
asm(".text\n" PT_SWITCH_SYMBOL
    ":\n"
    "push %rbp\n push %rbx\n push %r12\n push %r13\n push %r14\n push %r15\n"
    "mov %rsp, (%rdi)\n mov %rsi, %rsp\n"
    "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbx\n pop %rbp\n ret\n");
#endif

class Fibre {
#ifdef PT_UCONTEXT
  using Context = ucontext_t;
#else
  using Context = void*;
#endif

 public:
  // All of a fibre that is not running, so that its stack can serve another meanwhile.
  struct Image {
    Context context;
    std::string stack;
  };
  Image save() const { return {context, std::string(deepest, guard + guard_bytes + stack_bytes)}; }
  void restore(const Image& image) {
    context = image.context;
    deepest = guard + guard_bytes + stack_bytes - image.stack.size();
    memcpy(deepest, image.stack.data(), image.stack.size());
  }

  // Give it a stack, which it keeps for the life of the process. False if there is no memory.
  bool reserve() {
    if (guard) return true;
    void* mapping =
        mmap(nullptr, guard_bytes + stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return false;
    guard = (char*)mapping;
    mprotect(guard, guard_bytes, PROT_NONE);
    return true;
  }

  bool guards(const void* address) const { return (size_t)address - (size_t)guard < guard_bytes; }

  // Make it begin at `entry`, which must not return. Each `colour` keeps its stack in other cache sets.
  void prepare(void (*entry)(), int colour) {
    const size_t size = stack_bytes - colour % 128 * 448;
#ifdef PT_UCONTEXT
    getcontext(&context);
    context.uc_stack.ss_sp = guard + guard_bytes;
    context.uc_stack.ss_size = size;
    makecontext(&context, entry, 0);
#else
    void** top = (void**)(guard + guard_bytes + size);
    top[-2] = (void*)entry;  // what pt_switch returns to, with the alignment that a call would leave
    context = top - 8;
#endif
  }

  __attribute__((noinline)) void switch_to(Fibre& next) {
    deepest = (char*)__builtin_frame_address(0) - 512;  // with room for the switch itself
#ifdef PT_UCONTEXT
    swapcontext(&context, &next.context);
#else
    pt_switch(&context, next.context);
#endif
  }

 private:
  char *guard = nullptr, *deepest = nullptr;
  Context context = {};
};

}  // namespace pt::host
