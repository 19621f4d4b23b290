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
    bool quantized = false;  // whether keys and values take 8 bits

    int value_stride() const { return int(align_up(head_dim, kValueAlign)); }
    HeadLayout layout() const { return head_layout(head_dim, value_stride(), quantized); }
    size_t heads_bytes() const { return kv_heads * layout().size; }  // of one page
    size_t page_bytes() const { return heads_bytes() + sizeof(float) * kPage * record_width; }
};

// A layer that sees only recent tokens keeps them in transient pages, which are numbered apart from the others.
class KVStore {
public:
    struct Layer : LayerShape {
        char* data = nullptr;  // [page][kv_head][layout().size]
        Records records{};
        float* states = nullptr;  // [state][state_size]

        bool is_transient() const { return window || record_width; }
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
