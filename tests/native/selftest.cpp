// Checks the kernels where there is no Python to run tests/ops, as under qemu. Every instruction set is compared
// with naive arithmetic or with the portable kernels, and must be row-invariant.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <map>
#include <numeric>
#include <random>

#include "program.h"

using namespace foredraft;
using Floats = std::vector<float>;

static int passed = 0, failed = 0;

static void expect(bool condition, const Device& device, const char* what) {
    ++(condition ? passed : failed);
    if (!condition) std::printf("FAILED: %s: %s\n", device.kernels.name, what);
}

static bool close(const Floats& actual, const Floats& expected, float tolerance) {
    return std::ranges::equal(actual, expected, [&](float a, float b) { return std::abs(a - b) <= tolerance; });
}

// Numbers that every float format holds exactly.
static Floats random_floats(size_t count, unsigned seed) {
    std::mt19937 generator(seed);
    Floats values(count);
    for (float& value : values) value = (2 * int(generator() % 128) - 127) / 128.0f;
    return values;
}

// For each format without a quantiser: where a block has the exponents of its factors, and values that keep weights small.
static const std::map<std::string, std::vector<std::pair<int, int>>> kSmallFactors = {
    {"MXFP4", {{0, 122}}},  {"Q5_0", {{1, 40}}},          {"IQ4_NL", {{1, 28}}},        {"Q2_K", {{81, 28}, {83, 28}}},
    {"Q3_K", {{109, 24}}},  {"Q4_K", {{1, 12}, {3, 24}}}, {"Q5_K", {{1, 8}, {3, 24}}},  {"Q6_K", {{209, 4}}},
    {"IQ4_XS", {{1, 4}}}};

// For each format with a quantiser: how far it may move a weight of at most 1.
static const std::map<std::string, float> kWeightErrors = {{"Q8_0", 1.0f / 250}, {"Q4_0", 1.0f / 4}, {"Q8_H", 1.0f / 40}, {"Q4_H", 1.0f / 4}};

static std::shared_ptr<Matrix> pack(std::shared_ptr<Device> device, const std::string& format, const Floats& values,
                                    int inputs, bool gated = false) {
    auto matrix = std::make_shared<Matrix>(device, format, values.size() / inputs / (1 + gated), inputs, gated);
    if (!matrix->format.widen_row && !matrix->format.quantize_row) {  // It has no quantiser, so its blocks are made up.
        const Layout& layout = matrix->format.layout;
        std::vector<char> bytes(values.size() / layout.file_weights * layout.file_bytes);
        for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = char(int(values[i] * 128) ^ int(i / 7));
        for (size_t block = 0; block < bytes.size(); block += layout.file_bytes)
            for (auto [at, byte] : kSmallFactors.at(format)) bytes[block + at] = char(byte + block % 3);
        matrix->load(0, format, bytes);
        return matrix;
    }
    if (format == "F32" || matrix->format.quantize_row) {
        matrix->load(0, "F32", {reinterpret_cast<const char*>(values.data()), 4 * values.size()});
        return matrix;
    }
    std::vector<uint16_t> halves;
    for (float value : values) {
        auto bits = std::bit_cast<uint32_t>(value);
        halves.push_back(format == "BF16" ? bits >> 16 : (bits >> 16 & 0x8000) | (((bits >> 13) - (112 << 10)) & 0x7fff));
    }
    matrix->load(0, format, {reinterpret_cast<const char*>(halves.data()), 2 * halves.size()});
    return matrix;
}

// Causal rows for the tokens [begin, end), where token i is at position i.
static Rows causal(int begin, int end) {
    Rows rows;
    rows.tables = {{2, 0, 3, 1, 4}};
    for (int i = begin; i < end; ++i) {
        for (auto* field : {&rows.tokens, &rows.positions, &rows.slots}) field->push_back(i);
        rows.sequences.push_back(0);
        rows.prefixes.push_back(i + 1);
        rows.ancestor_slots.emplace_back();
    }
    return rows;
}

static Program program_with(LayerShape layer) { return Program(std::make_shared<KVStore>(std::vector{layer}, 5, 5, 1)); }

static Floats run(Device& device, Program& program, const Rows& rows, int width) {
    Floats result(rows.size() * width);
    program.run(device, rows, {}, {result}, [] {});
    return result;
}

// Rounds as the 8-bit kernels round their input, in groups of `size`. `Pairs` says what else of two
// neighbours must fit a byte.
enum class Pairs { nothing, sum, sum_of_sizes };

static void round_in_groups(Floats& values, size_t size, Pairs pairs) {
    for (size_t begin = 0; begin < values.size(); begin += size) {
        std::span group(&values[begin], std::min(size, values.size() - begin));
        float largest = 0;
        for (float value : group) largest = std::max(largest, std::abs(value));
        for (size_t i = 0; pairs != Pairs::nothing && i + 1 < group.size(); i += 2)
            largest = std::max(largest, pairs == Pairs::sum ? std::abs(group[i] + group[i + 1]) : std::abs(group[i]) + std::abs(group[i + 1]));
        float step = largest / 127;
        for (float& value : group) value = std::nearbyint(value / step) * step;
    }
}

// Without VNNI, x86 adds each pair of products in 16 bits, which weights that fill a byte could overflow.
static Pairs bounds_pairs(const std::string& instruction_set, const std::string& format) {
    if (instruction_set != "avx2" && instruction_set != "avx512") return Pairs::nothing;
    return format.starts_with("Q8") ? Pairs::sum : format.starts_with("IQ4") ? Pairs::sum_of_sizes : Pairs::nothing;
}

// The Hadamard transform of 256 numbers, which is its own inverse.
static void rotate(Floats& values) {
    Floats given = values;
    for (unsigned i = 0; i < 256; ++i) {
        double sum = 0;
        for (unsigned j = 0; j < 256; ++j) sum += std::popcount(i & j) % 2 ? -given[j] : given[j];
        values[i] = float(sum / 16);
    }
}

static void check_linear(std::shared_ptr<Device> device, const std::string& format) {
    bool rotated = format.ends_with("_H");
    const int rows = 30, inputs = rotated || kSmallFactors.contains(format) ? 256 : 150, outputs = 45;
    Floats x = random_floats(rows * inputs, 1), weights = random_floats(2 * outputs * inputs, 2);
    Floats norm = random_floats(inputs, 3), stored = weights, expected;
    auto matrix = pack(device, format, weights, inputs, true);
    for (int row = 0; row < 2 * outputs; ++row) matrix->read_row(row, &stored[row * inputs]);
    if (!kSmallFactors.contains(format))
        expect(close(stored, weights, kWeightErrors.contains(format) ? kWeightErrors.at(format) : 0), *device, "packed weights");

    for (int row = 0; row < rows; ++row) {
        Floats in(&x[row * inputs], &x[row * inputs] + inputs);
        double scale = 1 / std::sqrt(std::inner_product(in.begin(), in.end(), in.begin(), 0.0) / inputs + 0.01);
        for (int i = 0; i < inputs; ++i) in[i] *= scale * norm[i];
        if (rotated) rotate(in);
        if (!matrix->format.widen_row)
            round_in_groups(in, matrix->format.layout.staged_inputs, bounds_pairs(device->kernels.name, format));
        if (rotated) rotate(in);
        auto product = [&](int output) { return std::inner_product(in.begin(), in.end(), &stored[output * inputs], 0.0); };
        for (int i = 0; i < outputs; ++i)
            expected.push_back(product(i) / (1 + std::exp(-product(i))) * product(outputs + i));
    }
    Program program = program_with({1, 2});
    program.keep(program.linear(program.embed(pack(device, "F32", x, inputs), false), matrix, norm, 0.01f, std::nullopt,
                                Activation::silu));
    Floats all = run(*device, program, causal(0, rows), outputs);
    expect(close(all, expected, 1e-4f), *device, "linear values");  // they reach about 100
    for (int count = 1; count < rows; ++count)
        expect(run(*device, program, causal(rows - count, rows), outputs) == Floats(all.end() - count * outputs, all.end()),
               *device, "linear row invariance");
}

constexpr int kLength = 70;

// Returns a layer's results for a text, after checking that single rows and the nodes of a tree get the same bits.
static Floats check_paths(Device& device, Program& program, int result) {
    int width = program.keep(result).first;
    Floats all = run(device, program, causal(0, kLength), width);
    for (int row = 0; row < kLength; ++row)
        expect(run(device, program, causal(row, row + 1), width) == Floats(&all[row * width], &all[row * width] + width), device,
               "row invariance of a layer");
    Rows tree = causal(kLength - 3, kLength);
    tree.slots = {79, 67, 72};
    tree.prefixes = {67, 67, 67};
    tree.ancestor_slots = {{79}, {79, 67}, {79, 67, 72}};
    expect(run(device, program, tree, width) == Floats(all.end() - 3 * width, all.end()), device, "the nodes of a tree");
    return all;
}

static int random_input(std::shared_ptr<Device> device, Program& program, int width) {
    return program.embed(pack(device, "F32", random_floats(kLength * width, width), width), false);
}

static Floats check_attention(std::shared_ptr<Device> device, int window, bool quantized) {
    constexpr int head_dim = 40;
    Program program = program_with({.kv_heads = 2, .head_dim = head_dim, .window = window, .quantized = quantized});
    int rope_table = program.rope_table(random_floats(window ? 5 : head_dim / 2, 5), 1, false);
    AttentionSettings settings{.query_norm = Floats(head_dim, 2), .sinks = random_floats(window ? 6 : 0, 6), .eps = 0.01f, .scale = 0.2f};
    return check_paths(*device, program, program.attention(random_input(device, program, 10 * head_dim), rope_table, 0, settings));
}

// A row that sees only itself gives its value as the cache holds it, and so does a copy of its slot.
static void check_cached_codes(std::shared_ptr<Device> device) {
    constexpr int head_dim = 70;
    auto store = std::make_shared<KVStore>(std::vector{LayerShape{.kv_heads = 1, .head_dim = head_dim, .quantized = true}}, 5, 5, 1);
    Program program(store);
    Floats qkv = random_floats(3 * head_dim, 12), expected(qkv.end() - head_dim, qkv.end());
    program.keep(program.attention(program.embed(pack(device, "F32", qkv, 3 * head_dim), false), program.rope_table({1}, 1, false), 0, {}));
    Rows rows = causal(0, 1);
    Floats first = run(*device, program, rows, head_dim);
    expect(first != expected && close(first, expected, 1.5f / 127), *device, "a value in 8 bits");
    store->copy(*device, {2 * kPage}, {5}, false);
    rows.prefixes = {0}, rows.ancestor_slots = {{kPage + 5}};
    expect(run(*device, program, rows, head_dim) == first, *device, "a copied value in 8 bits");
}

static Floats check_short_conv(std::shared_ptr<Device> device) {
    Program program = program_with({.window = 3, .record_width = 21});
    return check_paths(*device, program, program.short_conv(random_input(device, program, 3 * 21), 0, random_floats(4 * 21, 7)));
}

static Floats check_gated_delta(std::shared_ptr<Device> device) {
    constexpr int heads = 2, key_dim = 12, value_dim = 22, channels = 2 * key_dim + heads * value_dim;
    Program program = program_with({0, 0, 4, channels + 2 * heads, heads, key_dim, value_dim});
    int mixed = random_input(device, program, channels + heads * value_dim), controls = random_input(device, program, 2 * heads);
    DeltaSettings settings{1, false, random_floats(4 * channels, 8), {0.1f, 1}, {-3, 1}, random_floats(value_dim, 9), 0.01f};
    return check_paths(*device, program, program.gated_delta(mixed, controls, 0, settings));
}

static Floats check_experts(std::shared_ptr<Device> device) {
    constexpr int experts = 4, width = 32, inner = 16;
    Program program = program_with({1, 2});
    auto gate_up = pack(device, "F32", random_floats(2 * experts * inner * width, 10), width, true);
    auto down = pack(device, "F32", random_floats(experts * width * inner, 11), inner);
    int x = random_input(device, program, width), logits = random_input(device, program, experts);
    int sum = program.experts(x, logits, gate_up, down, {}, 0, Activation::clamped_swiglu, {2, true, {}});
    return check_paths(*device, program, program.soft_cap(program.scale(sum, 0.1f), 2));
}

static Floats ranking(const Device& device) {
    Floats logits = random_floats(1001, 6), scratch(1001 + kBlock), result(5);
    int32_t tokens[5] = {};
    device.kernels.rank({logits.data(), 1001, 0.7f, 0x123456789abcdef, 1.5f, 5, scratch.data(), tokens, result.data()});
    result.insert(result.end(), tokens, tokens + 5);
    return result;
}

int main() {
    auto portable = std::make_shared<Device>("portable", 1, 1);
    for (const Kernels* kernels : supported_kernels()) {
        std::printf("checking %s\n", kernels->name);
        auto device = std::make_shared<Device>(kernels->name, 3, kStreams);
        for (const Format& format : std::span(kernels->formats, kernels->format_count))
            check_linear(device, format.layout.name);
        for (int window : {0, 19})
            for (bool quantized : {false, true})
                expect(close(check_attention(device, window, quantized), check_attention(portable, window, quantized), 1e-5f),
                       *device, "attention values");
        check_cached_codes(device);
        for (auto check : {check_short_conv, check_gated_delta, check_experts})
            expect(close(check(device), check(portable), 1e-5f), *device, "the values of a recurrent layer or of experts");
        expect(close(ranking(*device), ranking(*portable), 1e-5f), *device, "ranking");
    }
    std::printf("%d passed, %d failed\n", passed, failed);
    return failed != 0;
}
