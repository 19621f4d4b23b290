#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "kernels/kernels.h"

namespace foredraft {

#ifdef FOREDRAFT_SANITIZE
constexpr bool kSanitize = true;  // AddressSanitizer guards only the heap, and only whole allocations
#else
constexpr bool kSanitize = false;
#endif

constexpr size_t kHugePage = size_t(2) << 20;
constexpr size_t kChunk = size_t(512) << 20;

std::shared_ptr<char> map_bytes(size_t size) {
    if (kSanitize) return std::shared_ptr<char>(new char[size](), std::default_delete<char[]>());
    size_t mapped = size + kHugePage + kPrefetchSlack;
    void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(base, mapped, MADV_HUGEPAGE);
#endif
    auto* start = reinterpret_cast<char*>(align_up(reinterpret_cast<uintptr_t>(base), kHugePage));
    return std::shared_ptr<char>(start, [base, mapped](char*) { munmap(base, mapped); });
}

std::shared_ptr<char> Arena::allocate(size_t size) {
    if (kSanitize) return map_bytes(size);
    size = align_up(size, 64);
    std::shared_ptr<char> chunk = chunk_.lock();
    if (!chunk || used_ + size > size_) {
        chunk_ = chunk = map_bytes(std::max(size, kChunk));
        size_ = std::max(size, kChunk);
        used_ = 0;
    }
    used_ += size;
    return std::shared_ptr<char>(chunk, chunk.get() + used_ - size);
}

float* Buffer::reserve(size_t count) {
    size_t lines = count / 16 + 1;
    if (lines > capacity_) {
        lines_ = std::make_unique<Line[]>(lines);
        capacity_ = lines;
    }
    return reinterpret_cast<float*>(lines_.get());
}

}  // namespace foredraft
