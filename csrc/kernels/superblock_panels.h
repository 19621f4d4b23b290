// A panel of K-quants times some rows. A superblock of 256 weights has one float factor, and each of its sub-blocks a
// small whole number as its scale:
//
//     weight = factor * scale * code - min_factor * min
//
// Each row is quantised to 8 bits with one step for the whole superblock. So the sums stay exact whole numbers in the
// registers for 256 inputs, and no tile shape can change them.
//
// A superblock of a panel holds its eight groups of codes (see bit_planes.h), the scales as bytes
// [sub-blocks / 4][column][4], the factors as fp16 [column], and then any mins and their factors in the same way.
//
// Besides what codes.h lists, the traits provide:
//   kFileBytes, kSubBlock       the size of a superblock in a file, and the inputs of a sub-block
//   kFactorAt, scale(block, i)  where a file has the factor, and the scale of each sub-block
//   min(block, i)               if the format has mins, whose factor follows the other
#pragma once

#include "codes.h"
#include "prefetch.h"
#include "tiles.h"

namespace foredraft {
namespace {

constexpr int kSuperblock = 256, kGroups = kSuperblock / kGroup;

template <class Traits> struct SuperblockPanels {
    using Planes = BitPlanes<Traits::kBits>;
    static constexpr bool kHasMins = requires { Traits::min(nullptr, 0); };
    static constexpr int kSubBlock = Traits::kSubBlock, kSubBlocks = kSuperblock / kSubBlock;
    static constexpr int kScalesAt = kGroups * Planes::kBytes, kMinsAt = kScalesAt + (kSubBlocks + 2) * kPanel;
    static constexpr int kBytes = kMinsAt + kHasMins * (kMinsAt - kScalesAt);
    // A run is the quads that are added up before their scale is applied.
    static constexpr int kRun = lesser(kQuadsInSum<Traits>, kSubBlock / 4);
    static_assert(kQuads % kRun == 0);

    struct Input {
        int8_t steps[kSuperblock];
        int32_t starts[kSuperblock / 4 / kRun];
        float sums[kHasMins ? kSubBlocks : 1];  // of each sub-block's inputs
        float step;
    };

    static constexpr Layout kLayout{Traits::kName, kSuperblock, Traits::kFileBytes, 0, kBytes / (kSuperblock / kBlock),
                                    kSuperblock, sizeof(Input)};
    static constexpr auto widen_row = nullptr, quantize_row = nullptr;

    static void pack_row(const char* source, int inputs, char* panel, int column) {
        for (int done = 0; done < inputs; done += kSuperblock, source += Traits::kFileBytes, panel += kBytes) {
            UNROLLED for (int group = 0; group < kGroups; ++group)
                Planes::pack(panel + group * Planes::kBytes, column,
                             [&](int quad) { return Traits::file_quad(source, group * kGroup + 4 * quad); });
            pack_scales(panel + kScalesAt, column, source + Traits::kFactorAt, [&](int sub) { return Traits::scale(source, sub); });
            if constexpr (kHasMins)
                pack_scales(panel + kMinsAt, column, source + Traits::kFactorAt + 2, [&](int sub) { return Traits::min(source, sub); });
        }
    }

    static void read_row(const char* panel, int column, int inputs, float* out) {
        for (float* end = out + inputs; out < end; out += kSuperblock, panel += kBytes) {
            for (int group = 0; group < kGroups; ++group)
                read_weights<Traits>(panel + group * Planes::kBytes, column, out + group * kGroup);
            for (int sub = 0; sub < kSubBlocks; ++sub) {
                float scale = read_scale(panel + kScalesAt, column, sub), min = kHasMins ? read_scale(panel + kMinsAt, column, sub) : 0;
                for (float* weight = out + sub * kSubBlock; weight < out + (sub + 1) * kSubBlock; ++weight)
                    *weight = scale * (*weight + kHasMins * Traits::kOffset) - min;
            }
        }
    }

    static INLINE void stage_block(const LinearJob& job, int row, int block, const Floats* values) {
        Input& input = static_cast<Input*>(job.staged)[size_t(block) * job.rows + row];
        input.step = round_inputs<Traits>(values, kSuperblock, input.steps);
        for (int run = 0; run < kSuperblock / 4 / kRun; ++run) input.starts[run] = start_of<Traits>(input.steps + 4 * kRun * run, kRun);
        for (int sub = 0; kHasMins && sub < kSubBlocks; ++sub)
            input.sums[sub] = input.step * float(sum_of(input.steps + sub * kSubBlock, kSubBlock));
    }

    // A few rows unpack the codes as they go. More rows share one unpacked copy.
    static void add_products(const LinearJob& job, const char* panel, float* sums) {
        auto* input = static_cast<const Input*>(job.staged);
        Tiles<kTileRows> tiles(job.rows);
        for (int done = 0; done < job.inputs; done += kSuperblock, panel += kBytes, input += job.rows) {
            Scales scales(panel);
            if (tiles.count == 1) add_tiles<kTicks>(tiles, Packed{panel}, scales, input, sums, panel);
            else add_tiles<(kTicks + 1) / 2>(tiles, Unpacked(panel), scales, input, sums, panel);
        }
    }

    static INLINE Floats finish(Floats sums, const char*, int) { return sums; }

private:
    static constexpr int kTileVectors = 2, kTileRows = kAccumulators > 12 ? 6 : 4, kTileColumns = kTileVectors * kLanes;
    static constexpr int kLoops = kGroups * kPanel / kTileColumns;  // of one tile of rows
    static constexpr int kTicks = (kBytes / 64 + kLoops - 1) / kLoops;  // so that no line is skipped

    static int scale_offset(int column, int sub) { return 4 * (sub / 4 * kPanel + column) + sub % 4; }
    static int factor_offset(int column) { return kSubBlocks * kPanel + 2 * column; }

    template <class Scale> static INLINE void pack_scales(char* to, int column, const char* factor, Scale scale_of) {
        UNROLLED for (int sub = 0; sub < kSubBlocks; ++sub) to[scale_offset(column, sub)] = char(scale_of(sub));
        store(to + factor_offset(column), load<uint16_t>(factor));
    }

    static float read_scale(const char* from, int column, int sub) {
        return widen(Halves{load<uint16_t>(from + factor_offset(column))})[0] * int8_t(from[scale_offset(column, sub)]);
    }

    struct Packed {
        const char* superblock;
        INLINE Ints quad(int group, int index, int column) const {
            return Traits::bytes(Planes::quad(superblock + group * Planes::kBytes, column, index));
        }
    };

    struct Unpacked {
        Ints quads[kGroups][kQuads][kPanel / kLanes];
        INLINE Ints quad(int group, int index, int column) const { return quads[group][index][unsigned(column) / kLanes]; }

        INLINE explicit Unpacked(const char* superblock) {
            ROLLED for (int group = 0; group < kGroups; ++group)
                ROLLED for (int column = 0; column < kPanel; column += kLanes)
                    UNROLLED for (int index = 0; index < kQuads; ++index)
                        quads[group][index][column / kLanes] = Packed{superblock}.quad(group, index, column);
        }
    };

    struct Scales {
        Floats factors[kPanel / kLanes];
        Ints multipliers[kSubBlocks][kPanel / kLanes];
        Floats shifts[kHasMins ? kSubBlocks : 1][kPanel / kLanes];  // what the products leave out of each weight

        INLINE explicit Scales(const char* superblock) {
            ROLLED for (int v = 0; v < kPanel / kLanes; ++v) {
                auto factor = [&](int at) { return widen(load<Halves>(superblock + at + factor_offset(v * kLanes))); };
                auto whole = [&](int at, int sub) {
                    return Ints(load<Words>(superblock + at + scale_offset(v * kLanes, sub / 4 * 4)) << (24 - sub % 4 * 8)) >> 24;
                };
                Floats own = factors[v] = factor(kScalesAt), of_mins = kHasMins ? -factor(kMinsAt) : Floats{};
                UNROLLED for (int sub = 0; sub < kSubBlocks; ++sub) {
                    multipliers[sub][v] = multiplier(whole(kScalesAt, sub));
                    if constexpr (kHasMins) shifts[sub][v] = of_mins * to_floats(whole(kMinsAt, sub));
                    if constexpr (kHasMins && Traits::kOffset != 0)
                        shifts[sub][v] += own * to_floats(whole(kScalesAt, sub) * Traits::kOffset);
                }
            }
        }
    };

    template <int Ticks, class Codes> static INLINE void
    add_tiles(const Tiles<kTileRows>& tiles, const Codes& codes, const Scales& scales, const Input* input, float* sums, const char* weights) {
        int ticks = tiles.count * kLoops * Ticks;
        Prefetcher ahead{weights + kPrefetchDistance, size_t(kBytes + ticks - 1) / ticks};
        tiles.each([&]<int Rows>(int row) { ahead = add_tile<Rows, Ticks>(codes, scales, input + row, sums + row * kPanel, ahead); });
    }

    template <int Rows, int Ticks, class Codes> __attribute__((noinline)) static Prefetcher
    add_tile(const Codes& codes, const Scales& scales, const Input* input, float* sums, Prefetcher ahead) {
        ROLLED for (int first = 0; first < kPanel / kLanes; first += kTileVectors) {
            Ints whole[Rows][kTileVectors] = {};
            ROLLED for (int group = 0; group < kGroups; ++group)
                UNROLLED for (int run = 0; run < kQuads / kRun; ++run) {
                    Ints total[Rows][kTileVectors];
                    UNROLLED for (int r = 0; r < Rows; ++r)
                        UNROLLED for (int v = 0; v < kTileVectors; ++v)
                            total[r][v] = Traits::kOffset ? splat(input[r].starts[group * (kQuads / kRun) + run]) : Ints{};
                    UNROLLED for (int quad = run * kRun; quad < (run + 1) * kRun; ++quad) {
                        ahead.tick((quad + 1) * Ticks / kQuads - quad * Ticks / kQuads);
                        Ints weights[kTileVectors];
                        UNROLLED for (int v = 0; v < kTileVectors; ++v) weights[v] = codes.quad(group, quad, (first + v) * kLanes);
                        UNROLLED for (int r = 0; r < Rows; ++r) {
                            Ints x = splat(load<int32_t>(input[r].steps + group * kGroup + 4 * quad));
                            UNROLLED for (int v = 0; v < kTileVectors; ++v) total[r][v] = dot2(total[r][v], weights[v], x);
                        }
                    }
                    const Ints* multipliers = scales.multipliers[group * (kGroup / kSubBlock) + 4 * kRun * run / kSubBlock] + first;
                    UNROLLED for (int r = 0; r < Rows; ++r)
                        UNROLLED for (int v = 0; v < kTileVectors; ++v) whole[r][v] += multiplied(total[r][v], multipliers[v]);
                }
            UNROLLED for (int r = 0; r < Rows; ++r)
                UNROLLED for (int v = 0; v < kTileVectors; ++v) {
                    Floats part = to_floats(whole[r][v]) * (scales.factors[first + v] * input[r].step);
                    UNROLLED for (int sub = 0; sub < kHasMins * kSubBlocks; ++sub)
                        part = fma(scales.shifts[sub][first + v], splat(input[r].sums[sub]), part);
                    float* sum = sums + r * kPanel + (first + v) * kLanes;
                    store(sum, load(sum) + part);
                }
        }
        return ahead;
    }
};

}  // namespace
}  // namespace foredraft
