// Choosing an instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace foredraft {

// The kernels that this CPU can run, fastest first.
const std::vector<const Kernels*>& supported_kernels();

const Kernels& kernels_named(const std::string& name);

}  // namespace foredraft
