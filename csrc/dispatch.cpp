#include "dispatch.h"

#include <stdexcept>

namespace foredraft {

namespace isa {
extern const Kernels avx512vnni, avx512, avx2, neon, portable;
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
    if (avx2) found.push_back(&isa::avx2);
#elif defined(__aarch64__)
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

}  // namespace foredraft
