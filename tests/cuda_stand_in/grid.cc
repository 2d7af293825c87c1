// Runs a launch: a block at a time, with a fiber for each thread.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>

#include "driver.h"

namespace stand_in {

Place place;
Counters stand_in_counters;
int running;

namespace {

constexpr int kMostThreads = 1024;
constexpr Size kStack = (128 << 10) + 320;  // uneven, so that the stacks share no cache sets

enum State { kReady, kAtBarrier, kInWarp, kDone };

// Unlike swapcontext, a jump makes no system call.
using Context = void* [5];

struct Thread {
  Context context;
  State state;
  Dim index;
  int barrier;
  unsigned mask;
  Combine combine;
};

Thread threads[kMostThreads];
void* operands[kMostThreads];
unsigned waiting[kMostThreads / kWarp];  // each warp's lanes that are in `Meet`
int started, count;
Context scheduler;
const Launch* launch;
bool failed;
std::vector<void*> arguments;

[[noreturn]] __attribute__((noipa)) void Jump(Context to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void Switch(Context from, Context to) {
  if (!__builtin_setjmp(from)) Jump(to);
}

void Pause(State state) {
  threads[running].state = state;
  Switch(threads[running].context, scheduler);
}

void Fiber() {
  for (;;) {
    launch->function->kernel->run(arguments.data());
    Pause(kDone);
  }
}

char* const stacks = static_cast<char*>(mmap(nullptr, kMostThreads* kStack, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

// Leaves the next fiber paused at its start.
__attribute__((noipa)) void StartFiber() {
  ucontext_t context;
  getcontext(&context);
  running = started++;
  context.uc_stack = {stacks + running * kStack, 0, kStack};
  makecontext(&context, [] { Pause(kDone), Fiber(); }, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Until none of its lanes can go on.
void RunWarp(int first) {
  for (bool moved = true; moved;) {
    moved = false;
    for (running = first; running < std::min(first + kWarp, count); ++running) {
      if (threads[running].state != kReady) continue;
      place.thread = threads[running].index;
      Switch(scheduler, threads[running].context);
      if (failed) return;
      moved = true;
    }
  }
}

void Report(Fault fault, const char* reason) {
  Dim block = place.block;
  failed = true;
  current->fault = Refuse(CUresult(fault), "%s, in %s, block (%u, %u, %u), thread %d", reason,
                          launch->function->name.c_str(), block.x, block.y, block.z, running);
}

// Whether the threads, of which none can go on, have all ended or are all at one barrier.
bool Agree() {
  for (running = 0; running < count; ++running) {
    const Thread& thread = threads[running];
    if (thread.state == kInWarp) {
      return Report(kLaunchFailed, "not all lanes reach a warp's instruction"), false;
    }
    if (thread.state != threads[0].state ||
        (thread.state == kAtBarrier && thread.barrier != threads[0].barrier)) {
      return Report(kLaunchFailed, "not all threads reach a barrier"), false;
    }
  }
  return true;
}

void RunBlock() {
  BeginBlock();
  for (int thread = 0; thread < count; ++thread) BeginThread(thread);
  do {
    PassBarrier();
    for (int thread = 0; thread < count; ++thread) threads[thread].state = kReady;
    for (int first = 0; first < count && !failed; first += kWarp) RunWarp(first);
  } while (!failed && Agree() && threads[0].state == kAtBarrier);
}

Dim Unravel(uint64_t index, Dim size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y),
          unsigned(index / size.x / size.y)};
}

}  // namespace

void Run(const Launch& given, bool early) {
  launch = &given, failed = false;
  place.grid_size = given.grid, place.block_size = given.block;
  count = given.block.x * given.block.y * given.block.z;
  while (started < count) StartFiber();
  for (int thread = 0; thread < count; ++thread)
    threads[thread].index = Unravel(thread, given.block);
  arguments.clear();
  for (const uint64_t& value : given.values) arguments.push_back(const_cast<uint64_t*>(&value));

  // Every other launch goes backwards, so that results which depend on the blocks' order differ.
  bool backwards = stand_in_counters.kernel_launches++ % 2;
  stand_in_counters.programmatic_launches += early;
  uint64_t blocks = uint64_t{given.grid.x} * given.grid.y * given.grid.z;
  BeginLaunch(given, early);
  for (uint64_t block = 0; block < blocks && !failed; ++block) {
    place.block = Unravel(backwards ? blocks - 1 - block : block, given.grid);
    RunBlock();
  }
  if (!failed) return EndLaunch();
  started = 0;  // the fibers are left in mid-kernel, and another card may need them
  for (unsigned& lanes : waiting) lanes = 0;
}

bool InStack(const void* pointer) {
  return Size(static_cast<const char*>(pointer) - stacks - running * kStack) < kStack;
}

void Fail(Fault fault, const char* format, ...) {
  char reason[256];
  va_list values;
  va_start(values, format);
  vsnprintf(reason, sizeof reason, format, values);
  va_end(values);
  Report(fault, reason);
  Jump(scheduler);
}

void Barrier(int line) {
  threads[running].barrier = line;
  Pause(kAtBarrier);
}

void Meet(unsigned mask, Combine combine, void* own) {
  int lane = running % kWarp, first = running - lane;
  if (!(mask >> lane & 1)) Fail(kLaunchFailed, "a lane is not in its own mask");
  threads[running].mask = mask, threads[running].combine = combine, operands[running] = own;
  unsigned& lanes = waiting[running / kWarp];
  lanes |= 1u << lane;
  if ((lanes & mask) != mask) return Pause(kInWarp);
  for (int other = 0; other < kWarp; ++other) {
    if (!(mask >> other & 1)) continue;
    Thread& thread = threads[first + other];
    if (thread.mask != mask || thread.combine != combine) return Pause(kInWarp);
  }
  combine(operands + first, mask);
  lanes &= ~mask;
  for (int other = 0; other < kWarp; ++other) {
    if (mask >> other & 1) threads[first + other].state = kReady;
  }
}

void SyncWarp(unsigned mask) {
  Meet(mask, [](void* const*, unsigned) { PassWarpBarrier(); }, nullptr);
}

}  // namespace stand_in
