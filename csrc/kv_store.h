// The keys and values of every layer, in pages (see kernels.h). Which page is whose is decided in Python.
#pragma once

#include <memory>
#include <vector>

#include "device.h"

namespace foredraft {

class KVStore {
public:
    KVStore(int layers, int pages, int kv_heads, int head_dim);

    // Copies slots in every layer, one pair after another. A slot here is page * kPage + offset.
    void copy(Device& device, const std::vector<int>& sources, const std::vector<int>& destinations);

    int value_stride() const { return int(align_up(head_dim, kValueAlign)); }
    size_t head_size() const { return size_t(kPage) * (head_dim + value_stride()); }
    size_t page_bytes() const { return head_size() * kv_heads * layers * sizeof(uint16_t); }
    uint16_t* layer(int index) const {
        return reinterpret_cast<uint16_t*>(memory_.get()) + size_t(index) * pages * kv_heads * head_size();
    }

    const int layers, pages, kv_heads, head_dim;

private:
    std::shared_ptr<char> memory_;
};

}  // namespace foredraft
