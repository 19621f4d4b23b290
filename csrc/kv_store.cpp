#include "kv_store.h"

#include <cstring>

#include "check.h"

namespace foredraft {

KVStore::KVStore(int layers, int pages, int kv_heads, int head_dim)
    : layers(layers), pages(pages), kv_heads(kv_heads), head_dim(head_dim) {
    check(layers >= 1 && layers <= 1024 && kv_heads >= 1 && kv_heads <= 1024, "layers or heads are out of range");
    check(pages >= 1 && pages <= 1 << 24, "the number of pages is out of range");
    check(head_dim >= 2 && head_dim <= kMaxHeadDim && head_dim % 2 == 0, "head_dim must be even and at most 512");
    memory_ = map_bytes(page_bytes() * pages);
}

void KVStore::copy(Device& device, const std::vector<int>& sources, const std::vector<int>& destinations) {
    check(sources.size() == destinations.size(), "every source needs a destination");
    for (const auto* slots : {&sources, &destinations})
        for (int slot : *slots) check(slot >= 0 && slot < pages * kPage, "a slot lies outside the cache");
    std::lock_guard lock(device.busy);
    device.pool.run(layers, [&](int index, int) {
        for (int head = 0; head < kv_heads; ++head)
            for (size_t pair = 0; pair < sources.size(); ++pair) {
                auto page = [&](int slot) { return layer(index) + (size_t(slot / kPage) * kv_heads + head) * head_size(); };
                uint16_t *from = page(sources[pair]), *to = page(destinations[pair]);
                int source = sources[pair] % kPage, destination = destinations[pair] % kPage;
                for (int i = 0; i < head_dim; ++i) to[i * kPage + destination] = from[i * kPage + source];
                std::memmove(to + head_dim * kPage + destination * value_stride(),
                             from + head_dim * kPage + source * value_stride(), head_dim * sizeof(uint16_t));
            }
    });
}

}  // namespace foredraft
