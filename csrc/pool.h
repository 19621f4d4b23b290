// The threads that run the kernels.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace foredraft {

// Each thread works forward through its own range of tasks, which keeps its reads in one stream, and then takes
// tasks from the ends of the others'. The caller works too, and waits only for tasks that have begun: a thread
// that has lost its core holds up one task, not its whole share.
class Pool {
public:
    explicit Pool(int threads);
    ~Pool();

    int threads() const { return int(ranges_.size()); }
    // How long the calls that shared their tasks among the threads have taken. The rest of a step runs on one thread.
    double shared_seconds() const { return shared_seconds_; }

    // Calls body(task, thread) for every task below `count`. One caller at a time; `body` must not throw.
    template <class Body> void run(int count, const Body& body) {
        run_erased(count, &body, [](const void* erased, int task, int thread) {
            (*static_cast<const Body*>(erased))(task, thread);
        });
    }

    // The same for tasks that go through so many floats in all. With few, waking the threads costs more than it saves.
    template <class Body> void run(int count, size_t floats, const Body& body) {
        if (floats >= kParallelFloats) return run(count, body);
        for (int task = 0; task < count; ++task) body(task, 0);
    }

    // Calls body(row, first, count) for each piece of each row of floats. A row's last piece may be shorter.
    template <class Body> void run_pieces(int rows, int width, int piece, const Body& body) {
        int pieces = (width + piece - 1) / piece;
        run(rows * pieces, size_t(rows) * width, [&](int task, int) {
            int first = task % pieces * piece;
            body(task / pieces, first, std::min(piece, width - first));
        });
    }

private:
    static constexpr size_t kParallelFloats = 4096;

    using Call = void (*)(const void* body, int task, int thread);

    struct alignas(64) Range {
        std::atomic<uint64_t> bounds{0};  // begin << 32 | end
        int take(bool from_front);        // -1 when empty
    };

    // Waits by spinning for a moment, then by sleeping.
    class Signal {
    public:
        template <class Ready> void wait(int spin_microseconds, Ready ready);
        void notify();

    private:
        std::mutex mutex_;
        std::condition_variable changed_;
        std::atomic<int> sleepers_{0};
    };

    // Left alone in a forked child, where the threads are gone and cleaning up after them would hang.
    struct Crew {
        Signal work, finished;
        std::vector<std::thread> workers;
    };

    void run_erased(int count, const void* body, Call call);
    void serve(int thread);
    void drain(int thread);
    void stop();

    std::vector<Range> ranges_;
    std::unique_ptr<Crew> crew_ = std::make_unique<Crew>();
    pid_t owner_;
    std::atomic<double> shared_seconds_{0};
    alignas(64) std::atomic<uint64_t> generation_{0};
    std::atomic<bool> stopping_{false};
    const void* body_ = nullptr;  // read only by a thread that holds a task
    Call call_ = nullptr;
    alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace foredraft
