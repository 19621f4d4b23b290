#include "dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
constexpr unsigned long kHasI8mm = 1 << 13;  // HWCAP2_I8MM, which older C libraries do not name
#endif

namespace foredraft {

namespace isa {
extern const Kernels avx512vnni, avx512, avxvnni, avx2, neoni8mm, neondot, neon, portable;
}

static std::vector<const Kernels*> detect() {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    // Every CPU with AVX2 and FMA also has F16C.
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&isa::avx512vnni);
    if (avx512) found.push_back(&isa::avx512);
    unsigned eax = 0, unused;
    __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
    if (avx2 && (eax & bit_AVXVNNI)) found.push_back(&isa::avxvnni);
    if (avx2) found.push_back(&isa::avx2);
#elif defined(__aarch64__)
#if defined(__linux__)
    bool dot_products = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    if (dot_products && (getauxval(AT_HWCAP2) & kHasI8mm)) found.push_back(&isa::neoni8mm);
    if (dot_products) found.push_back(&isa::neondot);
#elif defined(__APPLE__)
    found.push_back(&isa::neondot);
#endif
    found.push_back(&isa::neon);
#endif
    found.push_back(&isa::portable);
    return found;
}

const std::vector<const Kernels*>& supported_kernels() {
    static const std::vector<const Kernels*> found = detect();
    return found;
}

const Kernels& kernels_named(const std::string& name) {
    for (const Kernels* kernels : supported_kernels())
        if (name == kernels->name) return *kernels;
    throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

// An Ice Lake or a Zen 3 gets up to half as much again from four streams as from one. A Zen 5 fills its bandwidth with
// one, and loses up to half of it with more.
int preferred_streams() {
#if defined(__x86_64__)
    constexpr unsigned kZen5 = 0x1a;
    unsigned signature = 0, unused;
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    if (__builtin_cpu_is("amd") && family >= kZen5) return 1;
#endif
    return kStreams;
}

}  // namespace foredraft
