// A team of threads that share out the tasks of one launch at a time.
//
// The caller keeps the first task and competes for the rest. It waits only for the workers that
// joined in: one that is slow to wake costs nothing.
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

namespace {

using i64 = long long;

// Its arguments follow it in memory.
struct Launch {
  void (*function)(const void* arguments, i64 task);
  i64 tasks;
  i64 argument_bytes;
};

// Long enough to bridge the launches of a request, and short enough to leave the cores to the network.
constexpr i64 SPIN_NS = 50'000;
constexpr size_t STACK_BYTES = 8 << 20;
constexpr int ORDER = __ATOMIC_SEQ_CST;

i64 now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000LL + now.tv_nsec;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A number that threads can wait on: first spinning, then asleep.
struct alignas(64) Signal {
  unsigned value, sleepers;

  unsigned load() const { return __atomic_load_n(&value, ORDER); }
  unsigned add(int amount) { return __atomic_add_fetch(&value, amount, ORDER); }

  void wait_while(unsigned seen) {
    for (const i64 deadline = now_ns() + SPIN_NS; now_ns() < deadline; relax())
      if (load() != seen) return;
    __atomic_add_fetch(&sleepers, 1, ORDER);
    while (load() == seen) syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, seen, nullptr);
    __atomic_sub_fetch(&sleepers, 1, ORDER);
  }

  void wake(int most) {
    if (__atomic_load_n(&sleepers, ORDER)) syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, most);
  }
};

struct Team {
  Signal posted;  // counts the launches
  Signal inside;  // counts the workers that may be looking at `launch`
  Signal started;
  alignas(64) i64 next_task;
  alignas(64) const Launch* launch;
  bool stopping;
  pthread_mutex_t turn;
  pid_t process;
  int workers;
  pthread_t* threads;

  void work(const Launch* on) {
    for (i64 task; (task = __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED)) < on->tasks;)
      on->function(on + 1, task);
  }

  void serve() {
    started.add(1);
    started.wake(1);
    for (unsigned seen = posted.load(); !__atomic_load_n(&stopping, ORDER); seen = posted.load()) {
      inside.add(1);
      if (const Launch* on = __atomic_load_n(&launch, ORDER)) work(on);
      if (inside.add(-1) == 0) inside.wake(1);
      posted.wait_while(seen);
    }
  }

  void share(const Launch* on) {
    next_task = 1;
    __atomic_store_n(&launch, on, ORDER);
    posted.add(1);
    posted.wake(on->tasks - 1 < workers ? on->tasks - 1 : workers);
    on->function(on + 1, 0);
    work(on);
    __atomic_store_n(&launch, nullptr, ORDER);
    while (const unsigned busy = inside.load()) inside.wait_while(busy);
  }

  void stop() {
    __atomic_store_n(&stopping, true, ORDER);
    posted.add(1);
    posted.wake(INT_MAX);
  }
};

void* serve(void* team) {
  static_cast<Team*>(team)->serve();
  return nullptr;
}

}  // namespace

extern "C" void ks_threads_stop(Team* team) { team->stop(); }

extern "C" void ks_threads_free(Team* team) {
  team->stop();
  // A forked child has the team but not its threads.
  if (team->process == getpid())
    for (int worker = 0; worker < team->workers; ++worker)
      pthread_join(team->threads[worker], nullptr);
  free(team->threads);
  free(team);
}

extern "C" Team* ks_threads_start(int count) {
  auto* team = static_cast<Team*>(aligned_alloc(alignof(Team), sizeof(Team)));
  if (!team) return nullptr;
  *team = Team{};
  pthread_mutex_init(&team->turn, nullptr);
  team->process = getpid();
  team->threads = static_cast<pthread_t*>(calloc(count, sizeof(pthread_t)));

  // Workers inherit a mask that leaves signals to the threads that Python knows about.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  while (team->threads && team->workers < count - 1 &&
         pthread_create(&team->threads[team->workers], &attributes, serve, team) == 0)
    pthread_setname_np(team->threads[team->workers++], "kernelserve-cpu");
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);

  // A new thread makes system calls of its own, which its process may be about to forbid.
  for (int seen; (seen = team->started.load()) < team->workers;) team->started.wait_while(seen);
  if (team->workers == count - 1) return team;
  ks_threads_free(team);
  return nullptr;
}

// Returns the milliseconds that the launches took, without any wait for another caller's.
extern "C" double ks_threads_run(Team* team, const char* launches, i64 bytes) {
  i64 elapsed_ns = 0;
  for (const char* at = launches; at < launches + bytes;) {
    const auto* launch = reinterpret_cast<const Launch*>(at);
    at += sizeof(Launch) + launch->argument_bytes;
    if (launch->tasks < 1) continue;
    const bool is_shared = launch->tasks > 1;
    if (is_shared) pthread_mutex_lock(&team->turn);
    const i64 start = now_ns();
    if (is_shared) team->share(launch);
    else launch->function(launch + 1, 0);
    elapsed_ns += now_ns() - start;
    if (is_shared) pthread_mutex_unlock(&team->turn);
  }
  return elapsed_ns * 1e-6;
}
