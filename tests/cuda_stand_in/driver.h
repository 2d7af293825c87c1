// What the parts of the driver share. Work is done when it is asked for, under one lock.
#pragma once
#include <cuda.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "thread.h"

namespace stand_in {

constexpr int kPoison = 0xFF;  // NaN in every float format, and -1 as an index
constexpr Size kUsualShared = 48 << 10;

struct Card {
  int arch;
  Size memory;
  int integrated;
  Size used = 0;
  CUresult fault = CUDA_SUCCESS;  // never cleared

  Size MostShared() const;
};

struct Allocation {
  char* start;
  Size bytes;
  Card* card;
  bool freed = false;
  long written_in = -1;  // the last `overlap` in which a kernel wrote here
};

struct Launch {
  const CUfunc_st* function;
  Dim grid, block;
  Size dynamic_shared;
  std::vector<uint64_t> values;
  std::vector<std::shared_ptr<Allocation>> memory;  // what each value points into, if anything
};

// A kernel or a copy. It is told whether it may start before the work before it has ended.
struct Work {
  bool is_kernel;
  std::function<void(bool early)> run;
};

extern std::recursive_mutex driver_lock;
extern thread_local Card* current;  // null until the runtime gives this thread a context

std::vector<Card>& Cards();
// Logs the reason, which CUDA's own errors lack, and keeps it for the error's text.
CUresult Refuse(CUresult error, const char* format, ...);
std::shared_ptr<Allocation> Holder(const void* pointer);

// streams.cc
CUresult Submit(CUstream stream, Work work);
CUresult CheckOutsideCapture();
void FinishCopies();

// grid.cc
void Run(const Launch& launch, bool early);

// access.cc
void BeginLaunch(const Launch& launch, bool early);
void EndLaunch();
void BeginBlock();
void BeginThread(int thread);
void PassBarrier();
void PassWarpBarrier();
bool InStack(const void* pointer);
extern int running;  // the thread's index in its block

}  // namespace stand_in

struct CUfunc_st : std::enable_shared_from_this<CUfunc_st> {
  std::string name;
  const stand_in::Kernel* kernel;
  stand_in::Size static_shared, most_dynamic_shared = stand_in::kUsualShared - static_shared;

  CUfunc_st(const char* name, const stand_in::Kernel* kernel, stand_in::Size shared)
      : name(name), kernel(kernel), static_shared(shared) {}
};

// Opens each call that needs a context in working order.
#define ENTER()                                                                      \
  std::lock_guard held(stand_in::driver_lock);                                       \
  if (!stand_in::current) return Refuse(CUDA_ERROR_INVALID_CONTEXT, "%s", __func__); \
  if (stand_in::current->fault) return stand_in::current->fault

#define TRY(call) \
  if (CUresult error = (call)) return error
