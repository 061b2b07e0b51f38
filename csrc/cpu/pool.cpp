// A pool of plain threads that sleep when idle, so they can live beside OpenMP's and BLAS's.
#include "cpu/pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "cpu/backend.h"

namespace ctrlfast::cpu {
namespace {

std::atomic<int> thread_count{1};

// The stages of one job follow each other within microseconds, and waking a thread takes tens.
template <class Condition>
void spin_briefly(const Condition& done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!done() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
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
    const int helpers = static_cast<int>(std::min<Index>(thread_count, count)) - 1;
    for (; workers_ < helpers; ++workers_) std::thread([this] { serve(); }).detach();
    task_ = task;
    context_ = context;
    count_ = count;
    next_ = 0;
    seats_ = helpers;
    for (int i = 0; i < helpers; ++i) work_ready_.notify_one();
    drain(lock);
    seats_ = 0;
    lock.unlock();
    spin_briefly([&] { return running_ == 0; });
    lock.lock();
    work_done_.wait(lock, [&] { return running_ == 0; });
    task_ = nullptr;
    if (const auto error = std::exchange(error_, nullptr)) std::rethrow_exception(error);
  }

 private:
  void drain(std::unique_lock<std::mutex>& lock) {
    ++running_;
    lock.unlock();
    std::exception_ptr error;
    try {
      for (Index i; (i = next_++) < count_;) task_(context_, i);
    } catch (...) {
      error = std::current_exception();
      next_ = count_;
    }
    lock.lock();
    if (!error_) error_ = error;
    if (--running_ == 0) work_done_.notify_one();
  }

  void serve() {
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
  std::atomic<int> seats_{0}, running_{0};  // changed under the mutex, and watched without it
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

void run_on_pool(Index count, void (*task)(const void*, Index), const void* context) {
  pool->run(count, task, context);
}

int threads() { return thread_count; }

void set_threads(int count) { thread_count = count; }

}  // namespace ctrlfast::cpu
