// Memory for weights, caches and activations.
#pragma once

#include <cstddef>
#include <memory>

namespace foredraft {

constexpr size_t align_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

// Zeroed bytes, on huge pages where the system has them. They take up memory only once they are touched.
std::shared_ptr<char> map_bytes(size_t size);

// Lays allocations end to end, so that small matrices share huge pages and one's prefetch runs into the next.
class Arena {
public:
    std::shared_ptr<char> allocate(size_t size);

private:
    std::weak_ptr<char> chunk_;  // lives as long as anything allocated from it
    size_t used_ = 0, size_ = 0;
};

// Scratch floats on a cache-line boundary.
class Buffer {
public:
    // Room for `count` floats. Growing loses the contents.
    float* reserve(size_t count);

private:
    struct alignas(64) Line {
        float values[16];
    };
    std::unique_ptr<Line[]> lines_;
    size_t capacity_ = 0;
};

}  // namespace foredraft
