// A panel of superblocks, such as K-quants, times some rows. A superblock of 256 weights has one float factor, and each
// of its sub-blocks, if it has several, a small whole number as its scale:
//
//     weight = factor * scale * code - min_factor * min
//
// Each row is quantised to 8 bits with one step for the whole superblock. So the sums stay exact whole numbers
// for 256 inputs, and no tile shape can change them.
//
// A superblock of a panel is in the order in which it is read: the scales as bytes [sub-blocks / 4][column][4], the
// factors [column], eight groups of codes (see bit_planes.h), and any mins with their factors, like the scales.
//
// Besides what codes.h lists, the traits provide:
//   kFileBytes, kSubBlock       the size of a superblock in a file, and the inputs of a sub-block
//   kFactorAt, scale(block, i)  where a file has the factor, and the scale of each sub-block
//   min(block, i)               if the format has mins, whose factor follows the other
//   kFloatFactor                if the factors are fp32, and not fp16
//   kFitsBytes                  if each weight times its scale fits a signed byte
//   kRun                        if dot2 can add up more quads than the size of the codes promises
#pragma once

#include "products.h"
#include "tiles.h"

namespace foredraft {
namespace {

constexpr int kSuperblock = 256, kGroups = kSuperblock / kGroup;

template <class Traits> struct SuperblockPanels {
    using Planes = BitPlanes<Traits::kBits>;
    static constexpr bool kHasMins = requires { Traits::min(nullptr, 0); };
    static constexpr int kSubBlock = Traits::kSubBlock, kSubBlocks = kSubBlock < kSuperblock ? kSuperblock / kSubBlock : 0;
    static constexpr int kFactorBytes = requires { Traits::kFloatFactor; } ? 4 : 2;
    static constexpr int kCodesAt = (kSubBlocks + kFactorBytes) * kPanel, kMinsAt = kCodesAt + kGroups * Planes::kBytes;
    static constexpr int kBytes = kMinsAt + kHasMins * kCodesAt;
    // A run is the quads that are added up before their scale is applied, or their sums widened.
    static constexpr int kRun = [] {
        if constexpr (requires { Traits::kRun; }) return Traits::kRun;
        else return lesser(kQuadsInSum<Traits>, kSubBlock / 4);
    }();
    static_assert(kQuads % kRun == 0);
    // Products that are added in 32 bits need no runs if there are no scales, or if those are folded into the unpacked codes.
    static constexpr bool kHasRuns = kShortProducts || kSubBlocks > 0;
    static constexpr bool kFolds = !kShortProducts && requires { Traits::kFitsBytes; };

    struct Input {
        int8_t steps[kSuperblock];
        int32_t starts[kHasRuns ? kSuperblock / 4 / kRun : 1], start;  // cancel the offset in each run, or without runs
        float sums[kHasMins ? kSubBlocks : 1];  // of each sub-block's inputs
        float step;
    };

    static constexpr Layout kLayout{Traits::kName, kSuperblock, Traits::kFileBytes, 0, kBytes / (kSuperblock / kBlock),
                                    kSuperblock, sizeof(Input), kStreamedRows<Traits>};
    static constexpr auto widen_row = nullptr, quantize_row = nullptr;

    static void pack_row(const char* source, int inputs, char* panel, int column) {
        for (int done = 0; done < inputs; done += kSuperblock, source += Traits::kFileBytes, panel += kBytes) {
            pack_codes(panel, column, [&](int input) { return Traits::file_quad(source, input); });
            pack_scales(panel, column, source + Traits::kFactorAt, [&](int sub) { return Traits::scale(source, sub); });
            if constexpr (kHasMins)
                pack_scales(panel + kMinsAt, column, source + Traits::kFactorAt + 2, [&](int sub) { return Traits::min(source, sub); });
        }
    }

    static void read_row(const char* panel, int column, int inputs, float* out) {
        for (float* end = out + inputs; out < end; out += kSuperblock, panel += kBytes) {
            for (int group = 0; group < kGroups; ++group)
                read_weights<Traits>(panel + kCodesAt + group * Planes::kBytes, column, out + group * kGroup);
            for (int sub = 0; sub < kSuperblock / kSubBlock; ++sub) {
                float scale = read_scale(panel, column, sub), min = kHasMins ? read_scale(panel + kMinsAt, column, sub) : 0;
                for (float* weight = out + sub * kSubBlock; weight < out + (sub + 1) * kSubBlock; ++weight)
                    *weight = scale * (*weight + kHasMins * Traits::kOffset) - min;
            }
        }
    }

    static INLINE void stage_block(const LinearJob& job, int row, int block, const float* values, float least_step = 0) {
        Input& input = static_cast<Input*>(job.staged)[size_t(block) * job.rows + row];
        input.step = round_inputs<Traits>(values, kSuperblock, input.steps, least_step);
        if constexpr (kFolds || !kHasRuns) input.start = -kByteOffset * sum_of(input.steps, kSuperblock);
        for (int run = 0; kHasRuns && Traits::kOffset && run < kSuperblock / 4 / kRun; ++run)
            input.starts[run] = start_of<Traits>(input.steps + 4 * kRun * run, kRun);
        for (int sub = 0; kHasMins && sub < kSubBlocks; ++sub)
            input.sums[sub] = input.step * float(sum_of(input.steps + sub * kSubBlock, kSubBlock));
    }

    // Many rows share one unpacked copy of each superblock.
    static void add_products(const LinearJob& job, const char* panel, float* sums) {
        auto* input = static_cast<const Input*>(job.staged);
        LargeTiles<kTileRows, kLayout.streamed_rows> tiles(job.rows);
        int ticks = tiles.count * kGroups * kPasses<kTileRows> * kSharedTicks;
        for (int done = 0; done < job.inputs; done += kSuperblock, panel += kBytes, input += job.rows) {
            Unpacked codes(panel);
            Factors factors(panel);
            Prefetcher ahead{panel + kPrefetchDistance, size_t(kBytes + ticks - 1) / ticks};
            tiles.each([&]<int Rows>(int row) { ahead = add_tile<Rows>(codes, factors, input + row, sums + row * kPanel, ahead); });
        }
    }

    // One tile of rows unpacks the codes as it goes, from several panels in turn.
    template <int Rows> __attribute__((noinline)) static void add_streams(const LinearJob& job, Streams streams, float* sums) {
        constexpr int loops = kGroups * kPasses<Rows>, ticks = ticks_for(kBytes, loops);
        auto* input = static_cast<const Input*>(job.staged);
        for (int done = 0; done < job.inputs; done += kSuperblock, streams.first += kBytes, input += Rows) {
            ProductTile<Rows> whole[kStreams][kPasses<Rows>];
            ROLLED for (int stream = 0; stream < streams.count; ++stream)
                UNROLLED for (auto& pass : whole[stream]) pass = first_sums<Rows, Packed>(input);
            ROLLED for (int group = 0; group < kGroups; ++group)
                ROLLED for (int stream = 0; stream < streams.count; ++stream) {
                    Prefetcher ahead{streams.ahead(stream) + group * (kBytes / kGroups), (kBytes + loops * ticks - 1) / (loops * ticks)};
                    ROLLED for (int pass = 0; pass < kPasses<Rows>; ++pass)
                        add_group<Rows, ticks>(Packed{streams[stream]}, group, pass * kWidth<Rows>, input, whole[stream][pass], ahead);
                }
            ROLLED for (int stream = 0; stream < streams.count; ++stream) {
                Factors factors(streams[stream]);
                ROLLED for (int pass = 0; pass < kPasses<Rows>; ++pass)
                    add_whole<Rows>(whole[stream][pass], factors, pass * kWidth<Rows>, input, sums + stream * Rows * kPanel);
            }
        }
    }

    static INLINE Floats finish(Floats sums, const char*, int) { return sums; }

protected:
    template <class Quads> static INLINE void pack_codes(char* superblock, int column, Quads quad_at) {
        UNROLLED for (int group = 0; group < kGroups; ++group)
            Planes::pack(superblock + kCodesAt + group * Planes::kBytes, column, [&](int quad) { return quad_at(group * kGroup + 4 * quad); });
    }

    template <class Scale> static INLINE void pack_scales(char* to, int column, const void* factor, Scale scale_of) {
        UNROLLED for (int sub = 0; sub < kSubBlocks; ++sub) to[scale_offset(column, sub)] = char(scale_of(sub));
        __builtin_memcpy(to + factor_offset(column), factor, kFactorBytes);
    }

private:
    static constexpr int kTileRows = lesser(kSharingRows, kStreamedRows<Traits>);
    static constexpr int kSharedTicks = ticks_for(kBytes, 2 * kGroups * kPasses<kTileRows>);

    static int scale_offset(int column, unsigned sub) { return 4 * (sub / 4 * kPanel + column) + sub % 4; }
    static int factor_offset(int column) { return kSubBlocks * kPanel + kFactorBytes * column; }

    static INLINE Floats factors_at(const char* from, int column) {
        return kFactorBytes == 4 ? load(from + factor_offset(column)) : widen(load<Halves>(from + factor_offset(column)));
    }

    static float read_scale(const char* from, int column, int sub) {
        float factor = factors_at(from, column / kLanes * kLanes)[column % kLanes];
        return kSubBlocks ? factor * int8_t(from[scale_offset(column, sub)]) : factor;
    }

    // One scale or min of each of a vector of columns.
    static INLINE Ints whole_at(const char* from, int column, int sub) {
        return Ints(load<Words>(from + scale_offset(column, sub / 4 * 4)) << (24 - sub % 4 * 8)) >> 24;
    }

    struct Packed {
        static constexpr bool kInRuns = kHasRuns;
        const char* superblock;
        INLINE PackedGroup<Traits> group(int index) const { return {superblock + kCodesAt + index * Planes::kBytes}; }
        INLINE Ints scale(int sub, int vector) const { return multiplier(load<Words>(superblock + scale_offset(vector * kLanes, sub))); }
    };

    struct Unpacked {
        static constexpr bool kInRuns = kHasRuns && !kFolds;
        UnpackedGroup groups[kGroups];
        Ints scales[greater(kSubBlocks, 1)][kVectors];
        INLINE const UnpackedGroup& group(int index) const { return groups[index]; }
        INLINE Ints scale(int sub, int vector) const { return scales[sub][vector]; }

        INLINE explicit Unpacked(const char* superblock) {
            ROLLED for (int v = 0; v < kVectors; ++v)
                UNROLLED for (int sub = 0; sub < kSubBlocks; ++sub) scales[sub][v] = Packed{superblock}.scale(sub, v);
            ROLLED for (int index = 0; index < kGroups; ++index) {
                groups[index].unpack(Packed{superblock}.group(index));
                if constexpr (kFolds) groups[index].fold(scales[index], Traits::kOffset);
            }
        }
    };

    struct Factors {
        Floats own[kVectors];
        Floats shifts[kHasMins ? kSubBlocks : 1][kVectors];  // what the products leave out of each weight

        INLINE explicit Factors(const char* superblock) {
            ROLLED for (int v = 0; v < kVectors; ++v) {
                own[v] = factors_at(superblock, v * kLanes);
                Floats of_mins = kHasMins ? -factors_at(superblock + kMinsAt, v * kLanes) : Floats{};
                UNROLLED for (int sub = 0; sub < kHasMins * kSubBlocks; ++sub) {
                    shifts[sub][v] = of_mins * to_floats(whole_at(superblock + kMinsAt, v * kLanes, sub));
                    if constexpr (Traits::kOffset != 0)
                        shifts[sub][v] += own[v] * to_floats(whole_at(superblock, v * kLanes, sub) * Traits::kOffset);
                }
            }
        }
    };

    // From these, a tile adds up its whole numbers over a superblock.
    template <int Rows, class Codes> static INLINE ProductTile<Rows> first_sums(const Input* input) {
        return ProductTile<Rows>([&](int r) { return Codes::kInRuns ? 0 : input[r].start; });
    }

    template <int Rows> __attribute__((noinline)) static Prefetcher
    add_tile(const Unpacked& codes, const Factors& factors, const Input* input, float* sums, Prefetcher ahead) {
        ROLLED for (int first = 0; first < kVectors; first += kWidth<Rows>) {
            auto whole = first_sums<Rows, Unpacked>(input);
            ROLLED for (int group = 0; group < kGroups; ++group) add_group<Rows, kSharedTicks>(codes, group, first, input, whole, ahead);
            add_whole<Rows>(whole, factors, first, input, sums);
        }
        return ahead;
    }

    // Adds one group's products, times their scales, for the vectors from `first` on. It ticks at least so many times.
    template <int Rows, int Ticks, class Codes>
    static INLINE void add_group(const Codes& codes, int group, int first, const Input* input, ProductTile<Rows>& whole, Prefetcher& ahead) {
        constexpr int runs = Codes::kInRuns ? kQuads / kRun : 1, quads = kQuads / runs;
        UNROLLED for (int run = 0; run < runs; ++run) {
            auto weights = [&](int quad, int v) { return codes.group(group).quad(run * quads + quad, first + v); };
            int at = group * kGroup + 4 * quads * run;
            constexpr int ticks = (Ticks + runs - 1) / runs;
            const int8_t* steps = opaque(input->steps + at);
            auto start = [&](int r) { return Traits::kOffset ? input[r].starts[group * runs + run] : 0; };
            auto scale = [&](int v) { return kSubBlocks ? codes.scale(unsigned(at) / kSubBlock, first + v) : unscaled(v); };
            if constexpr (Codes::kInRuns) whole.template add_scaled<quads, ticks, dot2>(weights, steps, sizeof *input, start, scale, ahead);
            else whole.template add<quads, ticks, dot4>(weights, steps, sizeof *input, ahead);
        }
    }

    // Turns a tile's whole numbers into floats, and adds them to sums[Rows][kPanel].
    template <int Rows>
    static INLINE void add_whole(const ProductTile<Rows>& whole, const Factors& factors, int first, const Input* input, float* sums) {
        auto each = [](auto body) {
            UNROLLED for (int r = 0; r < Rows; ++r)
                UNROLLED for (int v = 0; v < kWidth<Rows>; ++v) body(r, v);
        };
        Floats parts[Rows][kWidth<Rows>];
        input = opaque(input), sums += first * kLanes;
        each([&](int r, int v) {
            parts[r][v] = fma(to_floats(whole.totals[r][v]), factors.own[first + v] * input[r].step, load(sums + r * kPanel + v * kLanes));
        });
        ROLLED for (int sub = 0; sub < kHasMins * kSubBlocks; ++sub)
            each([&](int r, int v) { parts[r][v] = fma(factors.shifts[sub][first + v], splat(input[r].sums[sub]), parts[r][v]); });
        each([&](int r, int v) { store(sums + r * kPanel + v * kLanes, parts[r][v]); });
    }
};

}  // namespace
}  // namespace foredraft
