// What a compiled kernel and the driver know of each other. It includes nothing, for speed.
#pragma once

namespace stand_in {

using Size = __SIZE_TYPE__;
constexpr int kWarp = 32;

struct Dim {
  unsigned x, y, z;
};

struct Parameter {
  const char* name;
  Size bytes;
  bool is_pointer;
};

struct SharedArray {
  const char* name;
  Size bytes;
  Size alignment;
};

// Each compiled kernel exports one. Both lists end with an entry that has no name.
struct Kernel {
  void (*run)(void* const* arguments);
  const Parameter* parameters;
  const SharedArray* shared;
  unsigned launch_bound;
};

struct Place {
  Dim thread, block, block_size, grid_size;
};

struct Counters {
  long kernel_launches, graph_launches, programmatic_launches, mma_calls, cache_bytes_read;
  long uploads, downloads, waits;
};

// The values are CUDA's.
enum Fault { kIllegalAddress = 700, kMisaligned = 716, kLaunchFailed = 719 };

extern Place place;  // of the running thread
extern "C" Counters stand_in_counters;

// Ends the launch, and leaves the card in error.
[[noreturn]] void Fail(Fault fault, const char* format, ...);

void* StaticShared(int index);
void* DynamicShared();
unsigned SharedAddress(const void* pointer);
const void* ReadShared(unsigned address, Size bytes);  // checks the access
void CheckGlobal(const void* from, Size bytes);

void Barrier(int line);

// Waits for the lanes in `mask`. The last to come calls `combine` with each lane's `operands`.
using Combine = void (*)(void* const* operands, unsigned mask);
void Meet(unsigned mask, Combine combine, void* operands);
void SyncWarp(unsigned mask);

// The first `given` bytes come from the source, and the rest are zeros.
void StartCopy(unsigned to, const void* from, int bytes, int given);
void CloseCopies();
void AwaitCopies(unsigned pending);

void AwaitEarlierKernels();

}  // namespace stand_in
