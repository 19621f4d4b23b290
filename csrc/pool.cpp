#include "pool.h"

#include <unistd.h>

#include <chrono>

#include "check.h"

namespace foredraft {

// A worker stays awake through the Python between two passes. The caller sleeps sooner: its wait is long only when
// a worker has lost its core, and sleeping offers that worker this one.
constexpr int kWorkerSpinMicroseconds = 1000;
constexpr int kCallerSpinMicroseconds = 50;

static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

template <class Ready> void Pool::Signal::wait(int spin_microseconds, Ready ready) {
    auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(spin_microseconds);
    do {
        for (int spin = 0; spin < 512; ++spin, relax())
            if (ready()) return;
        std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
}

void Pool::Signal::notify() {
    if (sleepers_ == 0) return;
    mutex_.lock();  // a sleeper that has seen the old state is asleep once this is free
    mutex_.unlock();
    changed_.notify_all();
}

int Pool::Range::take(bool from_front) {
    for (uint64_t seen = bounds;;) {
        uint32_t begin = uint32_t(seen >> 32), end = uint32_t(seen);
        if (begin == end) return -1;
        if (bounds.compare_exchange_weak(seen, from_front ? seen + (uint64_t(1) << 32) : seen - 1))
            return int(from_front ? begin : end - 1);
    }
}

static size_t checked_threads(int threads) {
    check(threads >= 1 && threads <= 1024, "threads must be between 1 and 1024");
    return size_t(threads);
}

Pool::Pool(int threads) : ranges_(checked_threads(threads)), owner_(getpid()) {
    try {
        for (int thread = 1; thread < threads; ++thread) crew_->workers.emplace_back(&Pool::serve, this, thread);
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() {
    if (getpid() == owner_) stop();
    else static_cast<void>(crew_.release());
}

void Pool::stop() {
    stopping_ = true;
    ++generation_;
    crew_->work.notify();
    for (std::thread& worker : crew_->workers) worker.join();
}

void Pool::run_erased(int count, const void* body, Call call) {
    if (count <= 1 || threads() == 1) {
        for (int task = 0; task < count; ++task) call(body, task, 0);
        return;
    }
    auto started = std::chrono::steady_clock::now();
    body_ = body;
    call_ = call;
    unfinished_.store(count, std::memory_order_relaxed);
    auto border = [&](int thread) { return (uint64_t(count) * thread + threads() - 1) / threads(); };
    for (int thread = 0; thread < threads(); ++thread)
        ranges_[thread].bounds.store(border(thread) << 32 | border(thread + 1), std::memory_order_release);
    ++generation_;
    crew_->work.notify();
    drain(0);
    crew_->finished.wait(kCallerSpinMicroseconds, [&] { return unfinished_ == 0; });
    shared_seconds_ = shared_seconds_ + std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

void Pool::serve(int thread) {
    for (uint64_t served = 0; !stopping_;) {
        crew_->work.wait(kWorkerSpinMicroseconds, [&] { return generation_ != served; });
        served = generation_;
        drain(thread);
    }
}

void Pool::drain(int thread) {
    int done = 0;
    for (int step = 0; step < threads(); ++step) {
        Range& range = ranges_[(thread + step) % threads()];
        for (int task; (task = range.take(step == 0)) >= 0; ++done) call_(body_, task, thread);
    }
    if (done > 0 && (unfinished_ -= done) == 0) crew_->finished.notify();
}

}  // namespace foredraft
