// Choosing at run time what suits this CPU: an instruction set, and a way to read memory.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace foredraft {

// The kernels that this CPU can run, fastest first.
const std::vector<const Kernels*>& supported_kernels();

const Kernels& kernels_named(const std::string& name);

// How many distant places a thread should read in turns, to get the most from this CPU's memory.
int preferred_streams();

}  // namespace foredraft
