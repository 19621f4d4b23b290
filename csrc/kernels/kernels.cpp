// Compiled once for each instruction set, with FOREDRAFT_ISA as its name.
#include "attention.h"
#include "formats.h"
#include "pointwise.h"
#include "rank.h"
#include "recurrent.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace foredraft::isa {

extern const Kernels FOREDRAFT_ISA{NAME_OF(FOREDRAFT_ISA), kFormats, sizeof kFormats / sizeof(Format),
                                   pointwise, prepare_rows, attend_chunk, attend, short_conv, scan, rank};

}  // namespace foredraft::isa
