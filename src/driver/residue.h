#pragma once

namespace sessile::driver {

/// Gives back to the system what compiling has left resident: freed heap, and the pages of
/// Sessile's and LLVM's code, which return from the file cache when they are next needed.
void release_compiler_memory();

}  // namespace sessile::driver
