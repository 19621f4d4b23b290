// The Python module. Its types are described in src/foredraft/ops/_native.pyi.
//
// Every call that takes a lock lets go of the GIL first, because a running pass holds that lock while it
// asks for the GIL to look for Ctrl-C.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "check.h"
#include "program.h"
#include "table.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace foredraft;

using Memory = nb::ndarray<nb::numpy, uint8_t, nb::ndim<2>>;
template <class T, size_t Dimensions> using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

static int narrowed(int64_t value) {
    check(value == int32_t(value), "rows must be made of 32-bit integers");
    return int32_t(value);
}

// Each `copy_array` reads one kind of field of `RowArrays`. With `is_padded`, its padding is left out.
static void copy_array(nb::handle source, bool is_padded, std::vector<int>& list) {
    IntTable table(source, {kAny});
    list.resize(table.shape[0]);
    for (int64_t index = 0; int& value : list) value = narrowed(table(index++));
    if (is_padded) std::erase_if(list, [](int value) { return value < 0; });
}

static void copy_array(nb::handle source, bool is_padded, std::vector<std::vector<int>>& lists) {
    IntTable table(source, {kAny, kAny});
    lists.resize(table.shape[0]);
    for (int64_t row = 0; row < table.shape[0]; ++row) {
        int64_t length = table.shape[1];
        while (is_padded && length && table(row, length - 1) < 0) --length;
        lists[row].resize(length);
        for (int64_t index = 0; int& value : lists[row]) value = narrowed(table(row, index++));
    }
}

static void copy_array(nb::handle source, bool is_padded, std::vector<std::vector<std::pair<int, int>>>& lists) {
    IntTable table(source, {kAny, kAny, 2});
    lists.resize(table.shape[0]);
    for (int64_t row = 0; row < table.shape[0]; ++row)
        for (int64_t index = 0; index < table.shape[1]; ++index)
            if (!is_padded || table(row, index, 0) >= 0)
                lists[row].emplace_back(narrowed(table(row, index, 0)), narrowed(table(row, index, 1)));
}

// `Rows` or `RowArrays`, copied so that no other Python thread can change an index after it is checked.
// The result's input_embeds point into `input_embeds`.
static Rows copy_rows(nb::handle source, Array<const float, 2>& input_embeds) {
    Rows rows;
    if (source.is_none()) return rows;
    constexpr bool kPadded = true;
    bool has_arrays = nb::isinstance<nb::tuple>(source);
    auto copy = [&](const char* name, auto& field, bool is_padded = false) {
        nb::object given = source.attr(name);
        if (!has_arrays) check(nb::try_cast(given, field), "rows must be made of lists of 32-bit integers");
        else if (!given.is_none()) copy_array(given, is_padded, field);
    };
    copy("tokens", rows.tokens);
    copy("positions", rows.positions);
    copy("sequences", rows.sequences);
    copy("slots", rows.slots);
    copy("prefixes", rows.prefixes);
    copy("ancestor_slots", rows.ancestor_slots, kPadded);
    copy("tables", rows.tables);
    copy("outputs", rows.outputs);
    copy("transient_tables", rows.transient_tables);
    copy("states", rows.states, kPadded);
    copy("blocks", rows.blocks, kPadded);
    if (nb::object given = source.attr("input_embeds"); !given.is_none()) {
        check(nb::try_cast(given, input_embeds, has_arrays), "input_embeds must be one contiguous float32 matrix");
        rows.input_embeds = {input_embeds.data(), input_embeds.size()};
    }
    return rows;
}

static void run(Program& program, Device& device, nb::handle source, const std::vector<Array<float, 2>>& results) {
    using Clock = std::chrono::steady_clock;
    constexpr auto interval = std::chrono::milliseconds(250);
    Array<const float, 2> input_embeds, aux_embeds;
    Rows rows = copy_rows(source, input_embeds), aux_rows = copy_rows(nb::object(source.attr("aux_rows")), aux_embeds);
    std::vector<std::span<float>> spans;
    for (const auto& result : results) spans.emplace_back(result.data(), result.size());
    nb::gil_scoped_release release;
    auto due = Clock::now() + interval;
    program.run(device, rows, aux_rows, spans, [&] {
        if (Clock::now() < due) return;
        nb::gil_scoped_acquire acquire;
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        due = Clock::now() + interval;
    });
}

static auto gumbel_top_k(const Device& device, Array<const float, 1> logits, float temperature, uint64_t key,
                         int count, float inverse_temperature) {
    check(logits.size() <= 1 << 24, "the vocabulary is too large");
    check(count >= 1 && count <= 1024, "count must be between 1 and 1024");
    thread_local Buffer scratch;
    std::pair result{std::vector<int32_t>(count), std::vector<float>(count)};
    int found = device.kernels.rank({logits.data(), int(logits.size()), temperature, key, inverse_temperature, count,
                                     scratch.reserve(logits.size() + kBlock), result.first.data(), result.second.data()});
    result.first.resize(found);
    result.second.resize(found);
    return result;
}

static void matrix_over(Matrix* self, std::shared_ptr<Device> device, const std::string& format, int outputs, int inputs,
                        bool gated, Array<const uint8_t, 1> memory) {
    check(memory.size() > 0, "the memory is too small for the matrix");
    std::shared_ptr<const char> kept(reinterpret_cast<const char*>(memory.data()), [memory](const char*) {});
    nb::gil_scoped_release release;
    new (self) Matrix(device, format, outputs, inputs, gated, kept, memory.size());
}

void bind_trees(nb::module_& module);         // in trees.cpp
void bind_verification(nb::module_& module);  // in verification.cpp

NB_MODULE(_native, module) {
    nb::set_leak_warnings(false);  // a model may well be alive when the interpreter exits
    module.attr("PAGE_SIZE") = kPage;
    module.attr("BLOCK_OUTPUTS") = kPanel;
    module.attr("PACKING_VERSION") = kPackingVersion;
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
        return names;
    });

    nb::enum_<Activation>(module, "Activation")
        .value("silu", Activation::silu)
        .value("gelu_tanh", Activation::gelu_tanh)
        .value("sigmoid", Activation::sigmoid)
        .value("clamped_swiglu", Activation::clamped_swiglu);

    using Floats = std::vector<float>;
    nb::class_<AttentionSettings>(module, "AttentionSettings")
        .def(nb::init<Floats, Floats, Floats, Floats, float, float, float, int, bool>(), "query_norm"_a = Floats(),
             "key_norm"_a = Floats(), "value_norm"_a = Floats(), "sinks"_a = Floats(), "eps"_a = 0, "scale"_a = 1,
             "growth"_a = 0, "growth_period"_a = 1, "writes"_a = true);
    nb::class_<Routing>(module, "Routing").def(nb::init<int, bool, Floats>());
    nb::class_<DeltaSettings>(module, "DeltaSettings").def(nb::init<int, bool, Floats, Floats, Floats, Floats, float>());
    nb::class_<LayerShape>(module, "LayerShape")
        .def(nb::init<int, int, int, int, int, int, int, bool>(), "kv_heads"_a = 0, "head_dim"_a = 0, "window"_a = 0,
             "record_width"_a = 0, "state_heads"_a = 0, "key_dim"_a = 0, "value_dim"_a = 0, "quantized"_a = false)
        .def_prop_ro("page_bytes", &LayerShape::page_bytes);

    module.def("preferred_streams", preferred_streams);
    bind_trees(module);
    bind_verification(module);

    nb::class_<Device>(module, "Device")
        .def(nb::init<const std::string&, int, int>())
        .def_prop_ro("shared_seconds", [](const Device& device) { return device.pool.shared_seconds(); })
        .def("gumbel_top_k", gumbel_top_k, "logits"_a.noconvert(), "temperature"_a, "key"_a, "count"_a, "inverse_temperature"_a);

    nb::class_<Matrix>(module, "Matrix")
        .def(nb::init<std::shared_ptr<Device>, const std::string&, int, int, bool>(), WithoutGil())
        .def("__init__", matrix_over)
        .def("load",
             [](Matrix& matrix, int first_row, const std::string& format, const Array<const uint8_t, 2>& rows,
                const std::vector<float>& input_scales) {
                 matrix.load(first_row, format, {reinterpret_cast<const char*>(rows.data()), rows.size()}, input_scales);
             },
             "first_row"_a, "format"_a, "rows"_a.noconvert(), "input_scales"_a = std::vector<float>(), WithoutGil())
        .def("contents",
             [](const Matrix& matrix) { return nb::ndarray<nb::numpy, const uint8_t>(matrix.weights(), {matrix.bytes()}); },
             nb::rv_policy::reference_internal)
        .def("load_bias", [](Matrix& matrix, const std::vector<float>& bias) { matrix.load_bias(bias); }, WithoutGil())
        .def("load_balance", [](Matrix& matrix, const std::vector<float>& factors) { matrix.load_balance(factors); }, WithoutGil())
        .def_static("size", [](const std::string& format, size_t rows, size_t inputs) { return Matrix::bytes(format, rows, inputs); })
        .def_prop_ro("nbytes", [](const Matrix& matrix) { return matrix.bytes(); });

    nb::class_<KVStore>(module, "KVStore")
        .def(nb::init<const std::vector<LayerShape>&, int, int, int>())
        .def("copy", &KVStore::copy, WithoutGil())
        .def("page_memory",
             [](const KVStore& store, int index) {
                 const KVStore::Layer& layer = store.layer(index);
                 size_t pages = layer.is_transient() ? store.transient_pages : store.pages;
                 return Memory(layer.record_width ? static_cast<void*>(layer.records.data) : layer.data, {pages, layer.page_bytes()});
             },
             nb::rv_policy::reference_internal)
        .def("state_memory",
             [](const KVStore& store, int index) {
                 const KVStore::Layer& layer = store.layer(index);
                 return Memory(layer.states, {size_t(store.states), layer.state_size() * sizeof(float)});
             },
             nb::rv_policy::reference_internal);

    nb::class_<Program>(module, "Program")
        .def(nb::init<std::shared_ptr<KVStore>>())
        .def("embed", &Program::embed, WithoutGil())
        .def("input_embeds", &Program::input_embeds, WithoutGil())
        .def("rope_table", &Program::rope_table, WithoutGil())
        .def("rms_norm", &Program::rms_norm, WithoutGil())
        .def("silu", &Program::silu, WithoutGil())
        .def("scale", &Program::scale, WithoutGil())
        .def("add", &Program::add, WithoutGil())
        .def("soft_cap", &Program::soft_cap, WithoutGil())
        .def("gate", &Program::gate, WithoutGil())
        .def("convolve", &Program::convolve, WithoutGil())
        .def("linear", &Program::linear, "input"_a, "matrix"_a, "norm"_a, "eps"_a, "residual"_a.none(), "activation"_a,
             WithoutGil())
        .def("linear_blocks", &Program::linear_blocks, WithoutGil())
        .def("experts", &Program::experts, WithoutGil())
        .def("short_conv", &Program::short_conv, WithoutGil())
        .def("gated_delta", &Program::gated_delta, WithoutGil())
        .def("attention", &Program::attention, WithoutGil())
        .def("write_kv", &Program::write_kv, WithoutGil())
        .def("gather_output_rows", &Program::gather_output_rows, WithoutGil())
        .def("concat", &Program::concat, WithoutGil())
        .def("columns", &Program::columns, WithoutGil())
        .def("stack", &Program::stack, WithoutGil())
        .def("unstack", &Program::unstack, WithoutGil())
        .def("keep", &Program::keep, WithoutGil())
        .def("run", run, "device"_a, "rows"_a, "results"_a.noconvert());
}
