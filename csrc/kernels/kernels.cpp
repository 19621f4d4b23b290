// Compiled once for each instruction set, with FOREDRAFT_ISA as its name.
#include "attention.h"
#include "linear.h"
#include "quantize.h"
#include "rank.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace foredraft::isa {

extern const Kernels FOREDRAFT_ISA{NAME_OF(FOREDRAFT_ISA), quantize_group, stage, multiply, store_rows, attend, rank};

}  // namespace foredraft::isa
