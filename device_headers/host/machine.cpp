// The emulator's machine, as one library, and its entry points for Python.
//
// A launch runs on an operating-system thread of its own. Whatever goes wrong on that thread, a
// fault that the checks find or a signal that they did not foresee, ends the launch with a report.
#ifdef __APPLE__
#define _XOPEN_SOURCE 600
#define _DARWIN_C_SOURCE
#endif
#undef _FORTIFY_SOURCE  // its longjmp refuses to leave a fibre
#include <pthread.h>

#include "endings.h"
#include "ptx_machine.h"
#include "tma.h"
#include "wgmma.h"

namespace pt::host {
namespace {

constexpr int stop_signal = SIGURG;  // ignored by default, so one that comes late is harmless
constexpr int signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, stop_signal};
struct sigaction previous_actions[NSIG];
alignas(16) char signal_stack[256 << 10];
pthread_t runner;
volatile sig_atomic_t running;

void on_signal(int number, siginfo_t* info, void* context) {
  if (!running || !pthread_equal(pthread_self(), runner)) {
    const struct sigaction& previous = previous_actions[number];
    if (previous.sa_handler == SIG_IGN || (previous.sa_handler == SIG_DFL && number == stop_signal)) return;
    if (previous.sa_handler == SIG_DFL) return (void)(signal(number, SIG_DFL), raise(number));
    return previous.sa_flags & SA_SIGINFO ? previous.sa_sigaction(number, info, context) : previous.sa_handler(number);
  }
  if (number == stop_signal) {
    if (stop_requested && in_kernel) fault(0, "interrupted");
    return;
  }
  if (number == SIGFPE) fault(0, "integer division by zero, or one that overflows, in %s at or after this line", me());
  if (self->fibre && self->fibre->guards(info->si_addr))
    fault(0, "stack overflow: the local arrays of %s need more memory than a thread has", me());
  fault(0, "%s crashed with signal %d at or after this line", me(), number);
}

// Catches this thread's signals for as long as it lives.
class SignalTrap {
 public:
  SignalTrap() {
    stack_t stack = {};
    stack.ss_sp = signal_stack;
    stack.ss_size = sizeof signal_stack;
    sigaltstack(&stack, &previous_stack);
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int number : signals) sigaction(number, &action, &previous_actions[number]);
  }
  ~SignalTrap() {
    for (int number : signals) sigaction(number, &previous_actions[number], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }

 private:
  stack_t previous_stack;
};

void add_blocks(const Request& request) {
  launch->thread_count = request.cluster * request.threads;
  launch->blocks.resize(request.cluster);
  for (int rank = 0; rank < request.cluster; ++rank) {
    Block& block = launch->blocks[rank];
    block.rank = rank;
    for (int id = 0; id < request.threads; ++id) {
      const int agent = rank * request.threads + id;
      block.threads.push_back({id, agent, &block, &fibres[agent]});
      if (!fibres[agent].reserve())
        fault(0, "the emulator has no memory for the stacks of %d threads", launch->thread_count);
    }
  }
}

void run_grid(const Request& request) try {
  if (request.shared_bytes > max_shared_bytes)
    fault(0, "a block cannot have %d bytes of shared memory", request.shared_bytes);
  const int* const dims = request.cluster_dims;
  for (int axis = 0; axis < 3; ++axis)
    if (request.cluster < 1 || request.cluster > max_cluster || request.grid[axis] % dims[axis])
      fault(0, "a cluster must have 1 to %d blocks and divide the grid, but it has %d and the grid has %u along %c",
            max_cluster, dims[axis], request.grid[axis], "xyz"[axis]);
  add_blocks(request);
  launch->shared_history.resize(((request.cluster - 1) * max_shared_bytes + request.shared_bytes) / page_bytes + 1);
  add_tensors(request);
  for (unsigned z = 0; z < request.grid[2]; z += dims[2])
    for (unsigned y = 0; y < request.grid[1]; y += dims[1])
      for (unsigned x = 0; x < request.grid[0]; x += dims[0]) run_cluster(x, y, z);
} catch (const std::bad_alloc&) {
  fault_memory();
}

}  // namespace

#pragma GCC visibility push(default)

// Run a grid to its end or its first fault. What `result` points at lasts until the next launch.
extern "C" void pt_launch(const Request* request, Report* result) {
  static std::string output;
  const auto state = std::make_unique<Launch>();
  launch = state.get();
  launch->request = *request;
  launch->random = request->seed;
  Thread nobody = {};
  self = &nobody;
  report = result;
  runner = pthread_self();
  in_kernel = stop_requested = false;
  SignalTrap trap;
  if (!sigsetjmp(abandon, true)) {
    running = true;
    run_grid(*request);
  }
  running = false;
  output = std::move(launch->output);
  result->output = output.data();
  result->output_bytes = output.size();
}

// Ask the launch to end, from another thread. Ask again until it has.
extern "C" void pt_stop() {
  stop_requested = true;
  if (running) pthread_kill(runner, stop_signal);
}

#pragma GCC visibility pop

}  // namespace pt::host
