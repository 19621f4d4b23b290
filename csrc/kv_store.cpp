#include "kv_store.h"

#include <cstring>

#include "check.h"

namespace foredraft {

KVStore::KVStore(const std::vector<std::pair<int, int>>& shapes, int pages) : pages(pages) {
    check(shapes.size() >= 1 && shapes.size() <= 1024, "the number of layers is out of range");
    check(pages >= 1 && pages <= 1 << 24, "the number of pages is out of range");
    std::vector<size_t> starts{0};
    for (auto [kv_heads, head_dim] : shapes) {
        check(kv_heads >= 1 && kv_heads <= 1024, "the number of heads is out of range");
        check(head_dim >= 2 && head_dim <= kMaxHeadDim && head_dim % 2 == 0, "head_dim must be even and at most 512");
        layers_.push_back({kv_heads, head_dim, nullptr});
        starts.push_back(starts.back() + layers_.back().head_size() * kv_heads * pages);
    }
    memory_ = map_bytes(starts.back() * sizeof(uint16_t));
    for (size_t i = 0; i < layers_.size(); ++i) layers_[i].data = reinterpret_cast<uint16_t*>(memory_.get()) + starts[i];
}

const KVStore::Layer& KVStore::layer(int index) const {
    check(index >= 0 && size_t(index) < layers_.size(), "the cache has no such layer");
    return layers_[index];
}

void KVStore::copy(Device& device, const std::vector<int>& sources, const std::vector<int>& destinations) {
    check(sources.size() == destinations.size(), "every source needs a destination");
    for (const auto* slots : {&sources, &destinations})
        for (int slot : *slots) check(slot >= 0 && slot < pages * kPage, "a slot lies outside the cache");
    std::lock_guard lock(device.busy);
    device.pool.run(int(layers_.size()), [&](int index, int) {
        const Layer& layer = layers_[index];
        int head_dim = layer.head_dim, stride = layer.value_stride();
        for (int head = 0; head < layer.kv_heads; ++head)
            for (size_t pair = 0; pair < sources.size(); ++pair) {
                auto page = [&](size_t slot) { return layer.data + (slot / kPage * layer.kv_heads + head) * layer.head_size(); };
                uint16_t *from = page(sources[pair]), *to = page(destinations[pair]);
                int source = sources[pair] % kPage, destination = destinations[pair] % kPage;
                for (int i = 0; i < head_dim; ++i) to[i * kPage + destination] = from[i * kPage + source];
                std::memmove(to + head_dim * kPage + destination * stride, from + head_dim * kPage + source * stride,
                             head_dim * sizeof(uint16_t));
            }
    });
}

}  // namespace foredraft
