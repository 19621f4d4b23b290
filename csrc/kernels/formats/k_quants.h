// GGUF's K-quants. These traits say where a file keeps each code and scale; superblock_panels.h says what they mean.
#pragma once

#include "../superblock_panels.h"

namespace foredraft {
namespace {

// A file's codes come in stretches of `width` bytes. Each stretch holds `width` inputs in the lowest bits of its bytes,
// as many in the next bits, and so on.
INLINE uint32_t stretch_quad(const char* bytes, int input, int bits, int width) {
    int inputs = width * 8 / bits;
    return bit_fields(bytes + input / inputs * width + input % width, input % inputs / width * bits, bits);
}

INLINE int bits_at(const char* byte, int first, int bits) { return uint8_t(*byte) >> first & ((1 << bits) - 1); }

// 16 bytes of scales and mins, 64 of codes, and the two factors.
struct Q2_K : PlainCodes<2, 0> {
    static constexpr char kName[] = "Q2_K";
    static constexpr int kFileBytes = 84, kSubBlock = 16, kFactorAt = 80;
    static INLINE uint32_t file_quad(const char* block, int input) { return stretch_quad(block + 16, input, 2, 32); }
    static INLINE int scale(const char* block, int sub) { return bits_at(block + sub, 0, 4); }
    static INLINE int min(const char* block, int sub) { return bits_at(block + sub, 4, 4); }
};

// 32 bytes of high bits, 64 of low bits, the low 4 and high 2 bits of the scales, and the factor.
struct Q3_K : PlainCodes<3, 4> {
    static constexpr char kName[] = "Q3_K";
    static constexpr int kFileBytes = 110, kSubBlock = 16, kFactorAt = 108;
    static INLINE uint32_t file_quad(const char* block, int input) {
        return stretch_quad(block + 32, input, 2, 32) | stretch_quad(block, input, 1, 32) << 2;
    }
    static INLINE int scale(const char* block, int sub) {
        return (bits_at(block + 96 + sub % 8, sub / 8 * 4, 4) | bits_at(block + 104 + sub % 4, sub / 4 * 2, 2) << 4) - 32;
    }
};

// The two factors, and 12 bytes for 8 scales and 8 mins of 6 bits. The last four of each are split in two parts.
struct SixBitScales {
    static constexpr int kSubBlock = 32, kFactorAt = 0;
    static INLINE int scale(const char* block, int sub) { return read(block, sub, 0); }
    static INLINE int min(const char* block, int sub) { return read(block, sub, 4); }

private:
    static INLINE int read(const char* block, int sub, int shift) {
        const char* first = block + 4 + shift + sub % 4;
        return sub < 4 ? bits_at(first, 0, 6) : bits_at(block + 8 + sub, shift, 4) | bits_at(first, 6, 2) << 4;
    }
};

// After the scales, 128 bytes of codes.
struct Q4_K : PlainCodes<4, 0>, SixBitScales {
    static constexpr char kName[] = "Q4_K";
    static constexpr int kFileBytes = 144;
    static INLINE uint32_t file_quad(const char* block, int input) { return stretch_quad(block + 16, input, 4, 32); }
};

// After the scales, 32 bytes of high bits and 128 of low bits. The offset only keeps the sums of products small.
struct Q5_K : PlainCodes<5, 16>, SixBitScales {
    static constexpr char kName[] = "Q5_K";
    static constexpr int kFileBytes = 176;
    static INLINE uint32_t file_quad(const char* block, int input) {
        return stretch_quad(block + 48, input, 4, 32) | stretch_quad(block + 16, input, 1, 32) << 4;
    }
};

// 128 bytes of low bits, 64 of high bits, 16 signed scales, and the factor.
struct Q6_K : PlainCodes<6, 32> {
    static constexpr char kName[] = "Q6_K";
    static constexpr int kFileBytes = 210, kSubBlock = 16, kFactorAt = 208;
    static INLINE uint32_t file_quad(const char* block, int input) {
        return stretch_quad(block, input, 4, 64) | stretch_quad(block + 128, input, 2, 32) << 4;
    }
    static INLINE int scale(const char* block, int sub) { return block[192 + sub]; }
};

}  // namespace
}  // namespace foredraft
