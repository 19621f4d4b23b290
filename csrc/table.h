// Python's arrays, read and written in place. They hold indices into each other, so every access is checked.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "check.h"

namespace foredraft {

namespace nb = nanobind;

constexpr int64_t kAny = -1;

using Shape = std::initializer_list<int64_t>;

inline int64_t below(int64_t index, int64_t limit) {
    check(index >= 0 && index < limit, "an index is out of range");
    return index;
}

template <class T> bool has_type(const Py_buffer& view) {
    std::string_view format = view.format;
    if constexpr (std::is_same_v<T, int64_t>) return view.itemsize == 8 && (format == "l" || format == "q");
    return format == (std::is_same_v<T, bool> ? "?" : "f");
}

// An array of up to three dimensions. The buffer protocol opens one in a fraction of `nb::ndarray`'s time.
template <class T> class Table {
  public:
    Table(nb::handle source, Shape wanted) {
        Py_buffer& view = buffer_.view;
        int flags = std::is_const_v<T> ? PyBUF_RECORDS_RO : PyBUF_RECORDS;
        if (PyObject_GetBuffer(source.ptr(), &view, flags) != 0) throw nb::python_error();
        check(has_type<std::remove_const_t<T>>(view), "an array has the wrong type");
        check(view.ndim == std::ssize(wanted) && view.strides, "an array has the wrong shape");
        for (size_t axis = 0; int64_t size : wanted) {
            shape[axis] = view.shape[axis];
            strides_[axis] = view.strides[axis];
            check(size == kAny || size == shape[axis], "an array has the wrong shape");
            ++axis;
        }
    }
    Table(nb::handle tuple, const char* field, Shape wanted) : Table(nb::getattr(tuple, field), wanted) {}
    Table(const Table&) = delete;

    T& operator()(int64_t i, int64_t j = 0, int64_t k = 0) const {
        int64_t offset =
            below(i, shape[0]) * strides_[0] + below(j, shape[1]) * strides_[1] + below(k, shape[2]) * strides_[2];
        return *reinterpret_cast<T*>(static_cast<char*>(buffer_.view.buf) + offset);
    }

    std::array<int64_t, 3> shape{1, 1, 1};

  private:
    std::array<int64_t, 3> strides_{};
    struct Held {
        ~Held() { PyBuffer_Release(&view); }
        Py_buffer view{};
    } buffer_;
};

using IntTable = Table<const int64_t>;
using FloatTable = Table<const float>;
using Mask = Table<const bool>;

// A `Tree` of src/foredraft/ops/tree.py.
struct Tree {
    explicit Tree(nb::handle source) : source(source), ancestors(source, "ancestors", {kAny, kAny, kAny}) {}
    template <class T = int64_t> Table<T> field(const char* name) const { return {source, name, {requests, columns}}; }

    nb::handle source;
    Table<int64_t> ancestors;
    int64_t requests = ancestors.shape[0], columns = ancestors.shape[1], depth = ancestors.shape[2];
};

// A sort key with `index` in its low half. Positive floats sort as their bits do, and integers have no NaN.
inline uint64_t likeliest_first(float prob, int64_t index) {
    return uint64_t(~std::bit_cast<uint32_t>(prob)) << 32 | index;
}

}  // namespace foredraft
