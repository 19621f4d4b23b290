#include "kv_store.h"

#include <algorithm>
#include <cstring>

#include "check.h"

namespace foredraft {

static bool within(int value, int low, int high) { return value >= low && value <= high; }

template <class T> T* KVStore::allocate(size_t count) {
    return count ? reinterpret_cast<T*>(memory_.emplace_back(map_bytes(count * sizeof(T))).get()) : nullptr;
}

KVStore::KVStore(const std::vector<LayerShape>& shapes, int pages, int transient_pages, int states)
    : pages(pages), transient_pages(transient_pages), states(states) {
    check(shapes.size() >= 1 && shapes.size() <= 1024, "the number of layers is out of range");
    for (int count : {pages, transient_pages, states}) check(within(count, 1, 1 << 24), "the number of pages is out of range");
    size_t bytes = 0;
    auto size_of = [&](const Layer& layer) { return layer.heads_bytes() * (layer.window ? transient_pages : pages); };
    for (const LayerShape& shape : shapes) {
        check(within(shape.kv_heads, 0, 1024) && within(shape.state_heads, 0, 1024), "the number of heads is out of range");
        for (int size : {shape.head_dim, shape.key_dim, shape.value_dim}) check(within(size, 0, kMaxHeadDim), "a head may have at most 512 dimensions");
        check(shape.head_dim % 2 == 0 && !shape.head_dim == !shape.kv_heads, "head_dim must be even, and 0 only without heads");
        check(shape.window >= 0 && within(shape.record_width, 0, 1 << 22), "a window or a record is out of range");
        check(!shape.kv_heads || !shape.record_width, "a layer keeps either keys and values or records");
        Layer& layer = layers_.emplace_back(Layer{shape});
        layer.records = {allocate<float>(size_t(transient_pages) * kPage * shape.record_width), size_t(shape.record_width)};
        layer.states = allocate<float>(states * layer.state_size());
        bytes += size_of(layer);
    }
    char* next = allocate<char>(bytes);
    for (Layer& layer : layers_) next = (layer.data = next) + size_of(layer);
}

const KVStore::Layer& KVStore::layer(int index) const {
    check(index >= 0 && size_t(index) < layers_.size(), "the cache has no such layer");
    return layers_[index];
}

bool KVStore::has_transient_layers() const { return std::ranges::any_of(layers_, &Layer::is_transient); }

// Copies `count` elements that lie kPage apart, as one slot's keys and scales do.
template <class T> static void copy_column(const char* from, size_t from_offset, char* to, size_t to_offset, size_t count) {
    for (size_t at = 0; at < count * kPage; at += kPage)
        reinterpret_cast<T*>(to)[at + to_offset] = reinterpret_cast<const T*>(from)[at + from_offset];
}

static void copy_heads(const KVStore::Layer& layer, size_t source, size_t destination) {
    HeadLayout layout = layer.layout();
    size_t from_offset = source % kPage, to_offset = destination % kPage, width = layer.value_stride();
    for (int head = 0; head < layer.kv_heads; ++head) {
        auto page = [&](size_t slot) { return layer.data + (slot / kPage * layer.kv_heads + head) * layout.size; };
        char *from = page(source), *to = page(destination);
        if (!layer.quantized) {
            copy_column<uint16_t>(from, from_offset, to, to_offset, layer.head_dim);
            auto value = [&](char* head, size_t offset) { return head + layout.values + offset * width * sizeof(uint16_t); };
            std::memmove(value(to, to_offset), value(from, from_offset), layer.head_dim * sizeof(uint16_t));
            continue;
        }
        copy_column<int32_t>(from, from_offset, to, to_offset, width / 4);
        auto value = [&](char* head, size_t offset) { return head + layout.values + offset / 4 * 4 * width + offset % 4; };
        char *from_value = value(from, from_offset), *to_value = value(to, to_offset);
        for (size_t at = 0; at < 4 * width; at += 4) to_value[at] = from_value[at];
        copy_column<float>(from + layout.scales, from_offset, to + layout.scales, to_offset, 2);
    }
}

static void copy_slot(const KVStore::Layer& layer, size_t source, size_t destination) {
    if (auto [records, width] = layer.records; width)
        std::memmove(records + destination * width, records + source * width, width * sizeof(float));
    copy_heads(layer, source, destination);
}

void KVStore::copy(Device& device, const std::vector<int>& sources, const std::vector<int>& destinations, bool transient) {
    check(sources.size() == destinations.size(), "every source needs a destination");
    for (const auto* slots : {&sources, &destinations})
        for (int slot : *slots) check(slot >= 0 && slot < (transient ? transient_pages : pages) * kPage, "a slot lies outside the cache");
    std::lock_guard lock(device.busy);
    device.pool.run(int(layers_.size()), [&](int index, int) {
        if (layers_[index].is_transient() != transient) return;
        for (size_t pair = 0; pair < sources.size(); ++pair) copy_slot(layers_[index], sources[pair], destinations[pair]);
    });
}

}  // namespace foredraft
