// The thread pool, linked into every CPU library in place of TVM's.
//
// TVM's pool gives each thread a fixed share and waits for all of them, so one thread that lost
// its core to another process stalls every kernel. Here a thread that finishes its share takes
// tasks from the end of the others', and the caller waits only for tasks that have begun. While the
// caller works alone between two kernels, the others fetch the weights that they will read next.
//
// A launch writes one word, however many threads there are: each works out its share from that.
//
// Nothing relies on x86's ordering of memory. A job reaches a worker through `job_`, and its
// results return through the release of `unfinished_`. `job_` and `sleepers_` are sequentially
// consistent, so either the caller sees a sleeper or the sleeper sees the job.
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>
#include <unordered_map>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

struct Group {  // TVMParallelGroupEnv
  void* barrier;
  int32_t tasks;
};
using Body = int (*)(int task, Group*, void* closure);
using Launch = int (*)(Body, void* closure, int extent);

struct Weights {
  uintptr_t start, bytes;
};
// In place of an extent: the closure is the Weights that will be read after the next launch. The
// pools of older libraries take it for a loop too short to share, so it comes with an empty body.
constexpr int kHint = -1;
// Likewise: the answer is the count of threads. An older pool gives the body's answer, a guess.
constexpr int kCount = -2, kGuessedThreads = 8;
constexpr uintptr_t kMostFetched = 128 << 10, kLine = 64;  // a small part of any core's L2

constexpr int kMaxThreads = 1024, kTasksPerThread = 32;
constexpr int kMostVisited = 8;  // shares that a worker takes from. The caller sees to them all
// Longer than the host's work between two kernels; after it an idle worker uses no CPU.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Returns false if `ready` stayed false for kSpinTime.
template <class Ready>
bool Spin(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 1024; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");  // `yield` does nothing on most cores.
#endif
    }
    std::this_thread::yield();  // The thread that we wait for may need this core.
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

class Pool {
 public:
  int Run(Body body, void* closure, int extent, int threads) {
    threads = std::min({threads, extent, kMaxThreads});
    std::unique_lock<std::mutex> turn(caller_, std::defer_lock);
    if (threads <= 1 || !turn.try_lock()) {  // Another engine may have the workers.
      Group whole{nullptr, 1};
      return body(0, &whole, closure);
    }
    threads = Start(threads);

    const int step = (extent - 1) / (threads * kTasksPerThread) + 1;
    const uint64_t tasks = (extent - 1) / step + 1;
    body_ = body, closure_ = closure, group_.tasks = tasks;
    unfinished_.store(tasks, std::memory_order_relaxed);
    const Job job{job_.load().number + uint64_t{1}, tasks, static_cast<uint64_t>(threads)};
    job_ = job;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Work(job, 0);
    while (!Spin([&] { return Finished(); })) {
    }
    return 0;  // Kernel bodies neither allocate nor assert, so they cannot fail.
  }

  // Two callers may mix their halves, but a prefetch never faults.
  void Expect(const Weights& next, int threads) {
    next_threads_.store(threads, std::memory_order_relaxed);
    next_start_.store(next.start, std::memory_order_relaxed);
    next_bytes_.store(next.bytes, std::memory_order_relaxed);
  }

 private:
  // One word, so that a thread that is late reads all of one job or all of another.
  struct alignas(8) Job {
    uint64_t number : 37, tasks : 16, threads : 11;
  };

  // How many tasks of job `number` were taken from each end. The first to come resets it.
  struct alignas(8) Taken {
    uint64_t number : 37, front : 13, back : 14;
  };
  struct alignas(64) Share {
    std::atomic<Taken> taken{Taken{}};
  };

  // The owner takes from the front, so that it streams its weights in order. -1: none left.
  int Take(Job job, int share, bool owner) {
    const int tasks = job.tasks, threads = job.threads;
    const int begin = tasks * share / threads, end = tasks * (share + 1) / threads;
    std::atomic<Taken>& taken = shares_[share].taken;
    for (Taken seen = taken.load();;) {
      Taken now = seen;
      if (seen.number != job.number) {
        if (job_.load().number != job.number) return -1;
        now = {job.number, 0, 0};
      }
      if (now.front + now.back == end - begin) return -1;
      const int task = owner ? begin + now.front++ : end - ++now.back;
      if (taken.compare_exchange_weak(seen, now)) return task;
    }
  }

  // Returns how many of them there are, since a container may limit threads.
  int Start(int threads) {
    try {
      for (; started_ < threads && !refused_; ++started_) {
        std::thread(&Pool::Serve, this, started_).detach();
      }
    } catch (const std::system_error&) {
      refused_ = true;
    }
    return std::min(threads, started_);
  }

  // The job's fields are read only while holding one of its tasks, which keeps the caller in Run.
  void Work(Job job, int self) {
    const int threads = job.threads, shares = self ? std::min(threads, kMostVisited) : threads;
    if (self >= threads) return;
    for (int i = 0; i < shares && (i == 0 || !Finished()); ++i) {
      int done = 0;
      for (int task; (task = Take(job, (self + i) % threads, i == 0)) >= 0; ++done) {
        body_(task, &group_, closure_);
      }
      if (done) unfinished_.fetch_sub(done, std::memory_order_release);
    }
  }

  bool Finished() { return unfinished_.load(std::memory_order_acquire) == 0; }

  template <class Stop>
  void FetchShare(int self, Stop stop) {
    const int threads = next_threads_.load(std::memory_order_relaxed);
    if (self >= threads) return;
    const uintptr_t share = next_bytes_.load(std::memory_order_relaxed) / threads;
    const uintptr_t start = next_start_.load(std::memory_order_relaxed) + share * self;
    for (uintptr_t done = 0; done < std::min(share, kMostFetched) && !stop(); done += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(start + done), 0, 2);  // read, into L2
    }
  }

  [[noreturn]] void Serve(int self) {
    for (Job seen{};;) {
      const auto launched = [&] { return job_.load().number != seen.number; };
      FetchShare(self, launched);
      if (!Spin(launched)) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, launched);
        --sleepers_;
      }
      seen = job_;
      Work(seen, self);
    }
  }

  Share shares_[kMaxThreads];
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<Job> job_{Job{}};
  std::atomic<int> sleepers_{0};
  Body body_ = nullptr;
  void* closure_ = nullptr;
  Group group_{};
  alignas(64) std::atomic<uintptr_t> next_start_{0}, next_bytes_{0};
  std::atomic<int> next_threads_{0};
  alignas(64) std::mutex caller_, sleep_;
  std::condition_variable wake_;
  int started_ = 1;
  bool refused_ = false;
};

thread_local int thread_count = 1, next_extent = 1;
Launch shared_launch;

}  // namespace

// TVM's generated code starts its parallel loops through this pointer.
extern "C" Launch __TVMBackendParallelLaunch;

// Kernels call this just before a parallel loop, whose extent TVM does not pass on.
extern "C" void mlcspec_announce(int extent) { next_extent = extent; }

// A matmul names its weights. Whichever followed them the last time are likely to follow again.
extern "C" void mlcspec_reads(const void* start, int64_t bytes) {
  thread_local std::unordered_map<const void*, Weights> successors;
  thread_local Weights* latest = &successors[nullptr];
  *latest = {reinterpret_cast<uintptr_t>(start), static_cast<uintptr_t>(bytes)};
  latest = &successors[start];
  if (shared_launch) shared_launch([](int, Group*, void*) { return 0; }, latest, kHint);
}

extern "C" int mlcspec_threads() {
  const Body guess = [](int, Group*, void*) { return kGuessedThreads; };
  return shared_launch ? shared_launch(guess, nullptr, kCount) : 1;
}

EXPORT void mlcspec_set_threads(int count) { thread_count = count; }

EXPORT int mlcspec_launch(Body body, void* closure, int extent) {
  static Pool* pool = new Pool;  // Never freed: its threads outlive static destructors.
  // A forked child has none of the workers, so it needs a pool of its own.
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  if (extent == kCount) return thread_count;
  if (extent != kHint) return pool->Run(body, closure, extent, thread_count);
  pool->Expect(*static_cast<Weights*>(closure), thread_count);
  return 0;
}

// Sends this library's loops to one library's mlcspec_launch, so that a process has one pool.
EXPORT void mlcspec_attach(Launch launch) {
  shared_launch = launch;
  __TVMBackendParallelLaunch = [](Body body, void* closure, int) {
    return shared_launch(body, closure, next_extent);
  };
}
