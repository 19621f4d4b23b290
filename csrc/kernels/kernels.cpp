// Compiled once for each instruction set, with FOREDRAFT_ISA as its name.
#include "attention.h"
#include "formats.h"
#include "rank.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace foredraft::isa {

extern const Kernels FOREDRAFT_ISA{NAME_OF(FOREDRAFT_ISA), kFormats, sizeof kFormats / sizeof(Format),
                                   store_rows, attend, rank};

}  // namespace foredraft::isa
