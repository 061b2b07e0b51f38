// A pool of plain threads that sleep when idle, so they can live beside OpenMP's and BLAS's.
#include "cpu/pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

namespace ctrlfast::cpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kPollInterval = std::chrono::milliseconds(100);

std::atomic<int> thread_count{1};

// Ends a thread's share of a task that has failed elsewhere.
struct Abandoned {};

// What can stop the job that a thread is in.
struct Watch {
  const Poll* poll = nullptr;                 // on the caller's thread alone
  const std::atomic<bool>* failed = nullptr;  // inside a task of the pool
  double work = 0;                            // since the last look
  Clock::time_point due{};

  void look() {
    work = 0;
    if (failed && *failed) throw Abandoned{};
    if (!poll || !*poll || Clock::now() < due) return;
    if (due != Clock::time_point{}) (*poll)();
    due = Clock::now() + kPollInterval;
  }
};

thread_local Watch watch;

// The stages of one job follow each other within microseconds, and waking a thread takes tens.
template <class Condition>
void spin_briefly(const Condition& done) {
  const auto deadline = Clock::now() + std::chrono::microseconds(100);
  while (!done() && Clock::now() < deadline) std::this_thread::yield();
}

// Under a limit on address space, threads must leave the job some.
bool has_room_for_a_thread() {
  void* room = mmap(nullptr, kThreadHeadroomBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return room != MAP_FAILED && munmap(room, kThreadHeadroomBytes) == 0;
}

class Pool {
 public:
  void run(Index count, void (*task)(const void*, Index), const void* context) {
    std::unique_lock lock(mutex_);
    if (task_) {  // Another caller has the pool.
      lock.unlock();
      for (Index i = 0; i < count; ++i) task(context, i);
      return;
    }
    task_ = task;
    context_ = context;
    count_ = count;
    next_ = 0;
    failed_ = false;
    const int wanted = static_cast<int>(std::min<Index>(thread_count, count)) - 1;
    while (workers_ < wanted && start_worker(lock)) continue;
    seats_ = std::min(wanted, workers_);
    for (int i = 0; i < seats_; ++i) work_ready_.notify_one();
    drain(lock);
    seats_ = 0;
    lock.unlock();
    const auto finished = [&] { return running_ == 0; };
    spin_briefly(finished);
    lock.lock();
    while (!work_done_.wait_for(lock, kPollInterval, finished)) {
      attempt(lock, [] { watch.look(); });
    }
    task_ = nullptr;
    if (const auto error = std::exchange(error_, nullptr)) std::rethrow_exception(error);
  }

 private:
  // If the system refuses a thread, the others take its share. They start one at a time, because
  // each takes memory of its own that the next must reckon with.
  bool start_worker(std::unique_lock<std::mutex>& lock) {
    if (!has_room_for_a_thread()) return false;
    try {
      std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      return false;
    }
    const int before = workers_;
    work_done_.wait(lock, [&] { return workers_ > before; });
    return true;
  }

  // Runs `body` unlocked. The first error stops the other threads, and the poll's outranks theirs.
  template <class Body>
  void attempt(std::unique_lock<std::mutex>& lock, const Body& body) {
    lock.unlock();
    watch.failed = &failed_;
    std::exception_ptr error;
    try {
      body();
    } catch (const Abandoned&) {
    } catch (...) {
      error = std::current_exception();
    }
    watch.failed = nullptr;
    lock.lock();
    if (error && (!error_ || watch.poll)) error_ = error;
    failed_ = error_ != nullptr;
  }

  void drain(std::unique_lock<std::mutex>& lock) {
    ++running_;
    attempt(lock, [&] {
      for (Index i; !failed_ && (i = next_++) < count_;) task_(context_, i);
    });
    if (--running_ == 0) work_done_.notify_one();
  }

  void serve() {
    // Thread-local storage is made at its first use, and the process aborts if that fails. So use
    // ours, and that of exceptions, while there is room.
    try {
      watch = {};
      throw Abandoned{};
    } catch (const Abandoned&) {
      const std::lock_guard lock(mutex_);
      ++workers_;
      work_done_.notify_one();
    }
    for (;;) {
      spin_briefly([&] { return seats_ > 0; });
      std::unique_lock lock(mutex_);
      work_ready_.wait(lock, [&] { return seats_ > 0; });
      --seats_;
      drain(lock);
    }
  }

  std::mutex mutex_;
  std::condition_variable work_ready_, work_done_;
  int workers_ = 0;
  // These change under the mutex, and are watched without it.
  std::atomic<int> seats_{0}, running_{0};
  std::atomic<bool> failed_{false};
  void (*task_)(const void*, Index) = nullptr;
  const void* context_ = nullptr;
  Index count_ = 0;
  std::atomic<Index> next_{0};
  std::exception_ptr error_;
};

// Never destroyed, as its threads outlive main. A forked child has none of them, and starts afresh.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void note_work(double operations) {
  Watch& own = watch;
  own.work += operations + kWorkPerTerm;
  if (own.work > kWorkPerLook) own.look();
}

void run_job(const Poll& poll, void (*job)(const void*, int), const void* context) {
  // A poll may run a signal handler that starts a job of its own.
  struct Restore {
    const Watch outer;
    ~Restore() { watch = outer; }
  } restore{std::exchange(watch, Watch{&poll})};
  const int threads = thread_count;
  try {
    job(context, threads);
  } catch (const std::bad_alloc&) {
    if (threads == 1) throw;
    job(context, 1);
  }
}

void run_on_pool(Index count, void (*task)(const void*, Index), const void* context) {
  pool->run(count, task, context);
}

int threads() { return thread_count; }

void set_threads(int count) { thread_count = count; }

}  // namespace ctrlfast::cpu

// By this symbol, threadpoolctl tells the extension from other libraries of its name.
extern "C" __attribute__((visibility("default"))) void ctrlfast_thread_pool() {}
