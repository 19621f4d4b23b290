#pragma once

#include <stdexcept>

namespace foredraft {

// Guards the way in. Python sees a failure as a ValueError.
inline void check(bool condition, const char* requirement) {
    if (!condition) throw std::invalid_argument(requirement);
}

}  // namespace foredraft
