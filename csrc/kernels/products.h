// A tile of whole numbers: some rows of inputs times some vectors of a panel's columns. Every quantised format spends
// its time here. The sums are exact, so neither the tile's shape nor the order of the products can change them.
// K-quants' scales are applied in 32 bits under VNNI. In 16 bits, prompts gain up to 13%, but 6 or 8 rows lose up to 10%.
#pragma once

#include "codes.h"
#include "prefetch.h"

namespace foredraft {
namespace {

constexpr int kVectors = kPanel / kLanes;  // of a panel's columns

// The most rows of a tile that unpacks its own codes. Codes with high bits take more registers to unpack.
template <class Traits> constexpr int kStreamedRows = kAccumulators / 2 - (BitPlanes<Traits::kBits>::kHigh ? 3 : 0);

// The most rows of the tiles that share unpacked codes. They leave registers for a second set of sums.
// Three rows over two panels need fewer loads, but on an Ice Lake that gains 4% for int8 and loses 8% for Q4_K.
constexpr int kSharingRows = 6;

// A tile is so many vectors wide, and so takes so many passes to cover a panel.
template <int Rows> constexpr int kWidth = Rows == 1 ? kVectors : 2;
template <int Rows> constexpr int kPasses = kVectors / kWidth<Rows>;

// Hides where a pointer points. The compiler would load what it points to before a loop over passes, and spill it.
template <class T> INLINE T* opaque(T* pointer) {
    asm volatile("" : "+r"(pointer));
    return pointer;
}

// The codes of one group of a panel. A single tile of rows unpacks them as it goes.
template <class Traits> struct PackedGroup {
    const char* codes;
    INLINE Ints quad(int index, int vector) const { return Traits::bytes(BitPlanes<Traits::kBits>::quad(codes, vector * kLanes, index)); }
};

// Several tiles share one unpacked copy.
struct UnpackedGroup {
    Ints quads[kQuads][kVectors];
    INLINE Ints quad(int index, int vector) const { return quads[index][vector]; }

    template <class Traits> INLINE void unpack(PackedGroup<Traits> packed) {
        ROLLED for (int vector = 0; vector < kVectors; ++vector)
            UNROLLED for (int index = 0; index < kQuads; ++index) quads[index][vector] = packed.quad(index, vector);
    }

    // Replaces each byte by (byte - offset) * its column's scale + kByteOffset. No byte carries into the next, if that fits.
    INLINE void fold(const Ints (&scales)[kVectors], int offset) {
        ROLLED for (int vector = 0; vector < kVectors; ++vector) {
            UnsignedShorts scale = UnsignedShorts((Words(scales[vector]) & 0xffff) | Words(scales[vector]) << 16);
            UnsignedShorts shift = (128 - uint16_t(offset) * scale) * 0x0101;
            UNROLLED for (auto& quad : quads)
                quad[vector] = Ints(Words(UnsignedShorts(quad[vector]) * scale + shift) ^ in_each_byte(128 - kByteOffset));
        }
    }
};

constexpr auto unscaled = [](int) { return splat(kShortProducts ? 0x10001 : 1); };

template <int Rows> struct ProductTile {
    Ints totals[Rows][kWidth<Rows>];

    ProductTile() = default;
    template <class Start> INLINE explicit ProductTile(Start start_of_row) {
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (Ints& total : totals[r]) total = splat(start_of_row(r));
    }

    // Adds the products of so many quads with Dot, and ticks so many times in between. `weights(quad, vector)` gives
    // a vector of the tile, and the rows of `inputs` lie `stride` bytes apart.
    template <int Quads, int Ticks, Ints Dot(Ints, Ints, Ints), class Weights>
    INLINE void add(Weights weights, const int8_t* inputs, int stride, Prefetcher& ahead) {
#if defined(FOREDRAFT_NEON) && defined(__ARM_FEATURE_MATMUL_INT8)
        if constexpr (Rows > 1) return add_in_pairs<Quads, Ticks>(weights, inputs, stride, ahead);
#endif
        UNROLLED for (int quad = 0; quad < Quads; ++quad) {
            ahead.tick((quad + 1) * Ticks / Quads - quad * Ticks / Quads);
            Ints held[kWidth<Rows>];
            UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) held[v] = weights(quad, v);
            UNROLLED for (int r = 0; r < Rows; ++r) {
                Ints x = splat(load<int32_t>(inputs + r * stride + 4 * quad));
                UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) totals[r][v] = Dot(totals[r][v], held[v], x);
            }
        }
    }

    // The same for quads that dot2 can add up from `start(row)`. Their sums are multiplied by `scale(vector)`.
    template <int Quads, int Ticks, Ints Dot(Ints, Ints, Ints), class Weights, class Start, class Scale>
    INLINE void add_scaled(Weights weights, const int8_t* inputs, int stride, Start start, Scale scale, Prefetcher& ahead) {
        ProductTile run(start);
        run.template add<Quads, Ticks, Dot>(weights, inputs, stride, ahead);
        UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) {
            Ints factor = scale(v);
            UNROLLED for (int r = 0; r < Rows; ++r) totals[r][v] += multiplied(run.totals[r][v], factor);
        }
    }

    // The same with no scale and no ticks. Only short products need their own sums, and so their `start`.
    template <int Quads, Ints Dot(Ints, Ints, Ints), class Weights, class Start>
    INLINE void add_run(Weights weights, const int8_t* inputs, int stride, Start start) {
        Prefetcher idle{};
        if constexpr (kShortProducts) add_scaled<Quads, 0, Dot>(weights, inputs, stride, start, unscaled, idle);
        else add<Quads, 0, Dot>(weights, inputs, stride, idle);
    }

#if defined(FOREDRAFT_NEON) && defined(__ARM_FEATURE_MATMUL_INT8)
    // Arm's i8mm multiplies two rows by two columns over two quads. An odd last row is paired with itself.
    template <int Quads, int Ticks, class Weights>
    INLINE void add_in_pairs(Weights weights, const int8_t* inputs, int stride, Prefetcher& ahead) {
        static_assert(Quads % 2 == 0);
        Ints squares[(Rows + 1) / 2][kWidth<Rows>][2] = {};
        UNROLLED for (int quad = 0; quad < Quads; quad += 2) {
            ahead.tick((quad + 2) * Ticks / Quads - quad * Ticks / Quads);
            int8x16_t columns[kWidth<Rows>][2];
            UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) {
                int32x4x2_t zipped = vzipq_s32(weights(quad, v), weights(quad + 1, v));
                UNROLLED for (int half = 0; half < 2; ++half) columns[v][half] = vreinterpretq_s8_s32(zipped.val[half]);
            }
            UNROLLED for (int r = 0; r < Rows; r += 2) {
                int8x16_t x = vcombine_s8(vld1_s8(inputs + r * stride + 4 * quad), vld1_s8(inputs + lesser(r + 1, Rows - 1) * stride + 4 * quad));
                UNROLLED for (int v = 0; v < kWidth<Rows>; ++v)
                    UNROLLED for (int half = 0; half < 2; ++half) squares[r / 2][v][half] = vmmlaq_s32(squares[r / 2][v][half], x, columns[v][half]);
            }
        }
        UNROLLED for (int r = 0; r < Rows; ++r)
            UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) {
                auto [left, right] = squares[r / 2][v];
                totals[r][v] += r % 2 ? __builtin_shufflevector(left, right, 2, 3, 6, 7) : __builtin_shufflevector(left, right, 0, 1, 4, 5);
            }
    }
#endif
};

}  // namespace
}  // namespace foredraft
