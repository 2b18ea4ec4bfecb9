#pragma once

#include "runtime/program.h"

namespace sessile::plan {

/// Fills in the arenas of the program and of those nested in it, so that workspace slots that never
/// live together share memory. The packing is tight for typical sizes, and right for all.
void place(runtime::Program& program);

}  // namespace sessile::plan
