// What every layer keeps of earlier tokens, in pages (see kernels.h). Which page is whose is decided in Python.
#pragma once

#include <memory>
#include <vector>

#include "device.h"

namespace foredraft {

// An attention layer has the first fields, and a recurrent layer the others. A layer that keeps nothing has none.
struct LayerShape {
    int kv_heads = 0, head_dim = 0, window = 0;
    int record_width = 0, state_heads = 0, key_dim = 0, value_dim = 0;
};

// A layer that sees only recent tokens keeps them in transient pages, which are numbered apart from the others.
class KVStore {
public:
    struct Layer : LayerShape {
        uint16_t* data = nullptr;  // [page][kv_head][head_size]
        Records records{};
        float* states = nullptr;  // [state][state_size]

        bool is_transient() const { return window || record_width; }
        int value_stride() const { return int(align_up(head_dim, kValueAlign)); }
        size_t head_size() const { return size_t(kPage) * (head_dim + value_stride()); }
        size_t state_size() const { return size_t(state_heads) * key_dim * align_up(value_dim, kValueAlign); }
    };

    KVStore(const std::vector<LayerShape>& shapes, int pages, int transient_pages, int states);

    // Copies slots in every layer of one kind, one pair after another. A slot here is page * kPage + offset.
    void copy(Device& device, const std::vector<int>& sources, const std::vector<int>& destinations, bool transient);

    const Layer& layer(int index) const;
    bool has_transient_layers() const;

    const int pages, transient_pages, states;

private:
    template <class T> T* allocate(size_t count);

    std::vector<Layer> layers_;
    std::vector<std::shared_ptr<char>> memory_;
};

}  // namespace foredraft
