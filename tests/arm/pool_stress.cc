// Built with ThreadSanitizer, which knows only the orderings that C++ promises and not x86's.
#include <vector>

#include "pool.cc"

Launch __TVMBackendParallelLaunch;

struct Job {
  const std::vector<int>& from;
  std::vector<int>& to;
};

// Each task reads what other threads wrote in the launch before.
int Step(int task, Group* group, void* closure) {
  auto& [from, to] = *static_cast<Job*>(closure);
  for (size_t i = task; i < to.size(); i += group->tasks) to[i] = from[to.size() - 1 - i] + 1;
  std::this_thread::yield();  // Lets the workers in, however few the cores.
  return 0;
}

bool Counts(int launches) {
  std::vector<int> from(64), to(64);
  for (int launch = 0; launch < launches; ++launch) {
    Job job{from, to};
    mlcspec_set_threads(launch % 10 ? 2 + launch % 3 : 12);
    mlcspec_reads(from.data(), from.size() * sizeof(int));
    mlcspec_launch(Step, &job, 2 + launch % 7 * 5);
    from.swap(to);
    if (launch % 50 == 0) std::this_thread::sleep_for(3 * kSpinTime);
  }
  return std::count(from.begin(), from.end(), launches) == 64;
}

int main() {
  mlcspec_attach(mlcspec_launch);
  bool other = false;
  std::thread second_engine([&] { other = Counts(200); });
  const bool right = Counts(400);
  second_engine.join();
  return right && other ? 0 : 1;
}
