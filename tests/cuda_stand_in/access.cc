// Checks each of a kernel's reads and writes: bounds, alignment, and races in shared memory.
#include <algorithm>
#include <cstring>

#include "driver.h"

namespace stand_in {
namespace {

constexpr Size kSharedSpace = 1 << 20, kGap = 4096;  // a gap lies before each shared array

struct Range {
  const char* name;
  char* start;
  Size bytes;
  Allocation* allocation;
  bool is_cache;  // of keys and values

  bool Holds(const char* at, Size count) const {
    return Size(at - start) < bytes && count <= bytes - (at - start);
  }
};

// A time, and in its low bits a thread. Each barrier moves the time on.
using Stamp = uint64_t;
constexpr Stamp kOutside = 0, kUnused = 1, kTick = 1024;

// A word of shared memory. Of its readers since the block's barrier, two stand for all.
struct Word {
  Stamp written, first_read, last_read;
};

struct Transfer {
  char* to;
  int bytes;
  unsigned batch;
  char data[16];
};

struct Progress {
  std::vector<Transfer> copies;
  unsigned batches;
  bool early;  // earlier kernels may still be running
};

alignas(1024) char shared[kSharedSpace];
Word words[kSharedSpace / 4];
std::vector<Range> buffers, arrays;  // dynamic shared memory is the last array
Progress progress[1024];
Stamp now, block_barrier, warp_barriers[32];
long overlap;  // numbers each run of kernels that may overlap
const CUfunc_st* function;
bool starts_early, awaited;

const char* Verb(bool write) { return write ? "write" : "read"; }

[[noreturn]] void OutOfBounds(const char* at, Size bytes, bool write) {
  const Range* nearest = nullptr;
  auto distance = [&](const Range& range) {
    return std::min(labs(at - range.start), labs(at - range.start - long(range.bytes)));
  };
  for (const auto* ranges : {&buffers, &arrays}) {
    for (const Range& range : *ranges) {
      if (!nearest || distance(range) < distance(*nearest)) nearest = &range;
    }
  }
  Fail(kIllegalAddress, "a %s of %zu bytes is out of bounds, at byte %ld of the %zu of %s",
       Verb(write), bytes, at - nearest->start, nearest->bytes, nearest->name);
}

inline const Range& Find(const std::vector<Range>& ranges, const char* at, Size bytes, bool write) {
  for (const Range& range : ranges) {
    if (range.Holds(at, bytes)) return range;
  }
  OutOfBounds(at, bytes, write);
}

inline void UseGlobal(const char* at, Size bytes, bool write) {
  const Range& buffer = Find(buffers, at, bytes, write);
  if (progress[running].early && (write || buffer.allocation->written_in == overlap)) {
    Fail(kLaunchFailed, "a %s of %s does not await earlier kernels", Verb(write), buffer.name);
  }
  if (write) buffer.allocation->written_in = overlap;
  if (!write && buffer.is_cache) stand_in_counters.cache_bytes_read += bytes;
}

inline bool Races(Stamp use) {
  int thread = use % kTick, warp = running / kWarp;
  if (use < block_barrier || thread == running) return false;
  return thread / kWarp != warp || use >= warp_barriers[warp];
}

__attribute__((noinline)) void Examine(const Word& word, const char* at, Size bytes, bool write) {
  bool wrote = Races(word.written);
  bool races = wrote || (write && (Races(word.first_read) || Races(word.last_read)));
  if (!races && word.written != kOutside) return;
  const Range& array = Find(arrays, at, bytes, write);
  if (!races || bytes < 4) return;  // threads may share a word in parts
  Fail(kLaunchFailed, "a %s at byte %ld of %s races with another thread's %s", Verb(write),
       at - array.start, array.name, Verb(wrote));
}

inline void UseShared(const char* at, Size bytes, bool write) {
  Word* word = words + (at - shared) / 4;
  for (const Word* end = word + (bytes + 3) / 4; word < end; ++word) {
    // Most accesses read what was written before the barrier. kOutside wraps round.
    if (write || word->written - 1 >= block_barrier - 1) {
      Examine(*word, at, bytes, write);
      if (word->written == kOutside) continue;
    }
    (write ? word->written : word->last_read) = now + running;
    if (!write && word->first_read < block_barrier) word->first_read = now + running;
  }
}

void MarkArrays(Stamp stamp) {
  for (const Range& array : arrays) {
    std::fill_n(words + (array.start - shared) / 4, array.bytes / 4, Word{stamp});
  }
}

inline void CheckAligned(const void* at, Size bytes, bool write) {
  if (Size(at) % bytes) Fail(kMisaligned, "a %s of %zu bytes is misaligned", Verb(write), bytes);
}

__attribute__((always_inline)) inline void Access(const char* at, Size bytes, bool write) {
  if (Size(at - shared) < kSharedSpace) return UseShared(at, bytes, write);
  if (!InStack(at)) UseGlobal(at, bytes, write);
}

}  // namespace

void BeginLaunch(const Launch& given, bool early) {
  function = given.function, starts_early = early, awaited = false;
  overlap += !early;
  const Kernel& kernel = *given.function->kernel;
  MarkArrays(kOutside);
  buffers.clear(), arrays.clear();
  for (Size i = 0; i < given.memory.size(); ++i) {
    if (Allocation* held = given.memory[i].get(); held && held->card == current) {
      const char* name = kernel.parameters[i].name;
      buffers.push_back({name, held->start, held->bytes, held, !strncmp(name, "cache", 5)});
    }
  }
  Size end = 0;
  auto add = [&](const char* name, Size bytes, Size alignment) {
    Size start = (end / kGap + 2) * kGap + std::max<Size>(alignment, 4);  // and no better aligned
    arrays.push_back({name, shared + start, bytes});
    end = start + bytes;
  };
  for (auto* array = kernel.shared; array->name; ++array) {
    add(array->name, array->bytes, array->alignment);
  }
  add("dynamic shared memory", given.dynamic_shared, 16);
  MarkArrays(kUnused);
}

void EndLaunch() {
  if (starts_early && !awaited) {
    current->fault = Refuse(CUDA_ERROR_LAUNCH_FAILED, "%s does not await earlier kernels",
                            function->name.c_str());
  }
}

void BeginBlock() {
  for (const Range& array : arrays) memset(array.start, kPoison, array.bytes);
}

void BeginThread(int thread) {
  progress[thread].copies.clear();
  progress[thread].early = starts_early;
}

void PassBarrier() { block_barrier = now += kTick; }
void PassWarpBarrier() { warp_barriers[running / kWarp] = now += kTick; }
void AwaitEarlierKernels() { progress[running].early = false, awaited = true; }

void* StaticShared(int index) { return arrays[index].start; }
void* DynamicShared() { return arrays.back().start; }

unsigned SharedAddress(const void* pointer) {
  Size address = static_cast<const char*>(pointer) - shared;
  if (address >= kSharedSpace) Fail(kIllegalAddress, "a pointer is not into shared memory");
  return address;
}

const void* ReadShared(unsigned address, Size bytes) {
  CheckAligned(shared + address, bytes, false), UseShared(shared + address, bytes, false);
  return shared + address;
}

void CheckGlobal(const void* from, Size bytes) {
  Find(buffers, static_cast<const char*>(from), bytes, false);
}

// A copy may land at any time until it is awaited, so its place holds poison until then.
void StartCopy(unsigned to, const void* from, int bytes, int given) {
  Transfer copy{shared + to, bytes, progress[running].batches};
  CheckAligned(from, bytes, false), CheckAligned(copy.to, bytes, true);
  SharedAddress(copy.to);
  if (given) UseGlobal(static_cast<const char*>(from), given, false);
  UseShared(copy.to, bytes, true);
  memcpy(copy.data, from, given);
  memset(copy.to, kPoison, bytes);
  progress[running].copies.push_back(copy);
}

void CloseCopies() { ++progress[running].batches; }

void AwaitCopies(unsigned pending) {
  auto& [copies, batches, early] = progress[running];
  auto copy = copies.begin();
  for (; copy != copies.end() && batches - copy->batch > pending; ++copy) {
    UseShared(copy->to, copy->bytes, true);
    memcpy(copy->to, copy->data, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

// The compiler calls these, believing them to be its thread sanitizer's.
#define HOOKS(bytes)                                                                      \
  void __tsan_read##bytes(char* at) { CheckAligned(at, bytes, 0), Access(at, bytes, 0); } \
  void __tsan_write##bytes(char* at) { CheckAligned(at, bytes, 1), Access(at, bytes, 1); }

extern "C" {
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(char* at, Size bytes) { Access(at, bytes, false); }
void __tsan_write_range(char* at, Size bytes) { Access(at, bytes, true); }
void __tsan_init() {}
}

}  // namespace stand_in
