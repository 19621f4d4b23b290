// The keys and values of every layer, in pages (see kernels.h). Which page is whose is decided in Python.
#pragma once

#include <memory>
#include <vector>

#include "device.h"

namespace foredraft {

class KVStore {
public:
    struct Layer {
        int kv_heads, head_dim;
        uint16_t* data;  // [page][kv_head][head_size]

        int value_stride() const { return int(align_up(head_dim, kValueAlign)); }
        size_t head_size() const { return size_t(kPage) * (head_dim + value_stride()); }
    };

    // `shapes` gives each layer's kv_heads and head_dim.
    KVStore(const std::vector<std::pair<int, int>>& shapes, int pages);

    // Copies slots in every layer, one pair after another. A slot here is page * kPage + offset.
    void copy(Device& device, const std::vector<int>& sources, const std::vector<int>& destinations);

    const Layer& layer(int index) const;

    const int pages;

private:
    std::vector<Layer> layers_;
    std::shared_ptr<char> memory_;
};

}  // namespace foredraft
