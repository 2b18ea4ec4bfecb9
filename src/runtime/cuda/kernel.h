#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/tile_map.h"

namespace sessile::runtime::cuda {

/// Its parameters are the buffers and the scalars; if it may fault, where to report that and the
/// launch's number; if it may overlap, whether it waits; and then the tile maps. All but those have
/// eight bytes.
struct Kernel {
  std::string name;
  /// CUDA C++ until it is compiled, then a cubin.
  std::string code;
  int threads = 1;
  int64_t shared_bytes = 0;
  bool may_fault = false;
  /// Whether it waits for the previous kernel by itself, and so may start before that one ends.
  bool may_overlap = false;
  std::vector<TileMap> tile_maps;
};

}  // namespace sessile::runtime::cuda
