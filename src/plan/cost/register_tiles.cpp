#include "plan/cost/register_tiles.h"

#include <algorithm>

namespace sessile::plan {
namespace {

/// Each row needs a general register for its pointer.
constexpr int kMostRows = 12;
constexpr int kMostVectors = 6;
/// To start a tile and to leave its loop.
constexpr double kTileCycles = 12;

/// For an open size, what is left over is half a tile on average.
double count_tiles(const Expr& extent, int64_t tile) {
  if (const auto size = ceiling_divide(extent, tile).constant()) return static_cast<double>(*size);
  return (static_cast<double>(2 * estimate(extent)) / static_cast<double>(tile)) + 0.5;
}

}  // namespace

double step_cycles(const RegisterTile& tile) {
  constexpr double kLatency = 4;
  // A core starts two loads in a cycle, but does not keep that up.
  constexpr double kLoadCycles = 0.6;
  const double cycles_per_vector = tile.is_panel_near ? 1.5 : 2.5;
  const double loads = tile.rows + tile.vectors;
  return std::max({tile.rows * tile.vectors / 2.0, loads * kLoadCycles, kLatency,
                   tile.vectors * cycles_per_vector}) +
         (0.06 * loads) + 0.2;
}

RegisterTile with_rows(RegisterTile tile, const Expr& rows, const Schedule& schedule,
                       const Hardware& hardware) {
  const auto fitting = [&](int spare) {
    return std::clamp((hardware.registers - tile.vectors - 1 - spare) / tile.vectors, 1, kMostRows);
  };
  const auto cycles = [&](const RegisterTile& of) {
    return count_tiles(rows, of.rows) * step_cycles(of);
  };
  // With 16 registers, a shallow tile is faster if it has just enough sums to hide their latency.
  constexpr int kSumsInFlight = 8;
  const int most = tile.is_shallow && hardware.registers <= 16
                       ? std::min(fitting(1), (kSumsInFlight + tile.vectors - 1) / tile.vectors)
                       : fitting(1);
  tile.rows = 1;
  // Without a spare register, an early load makes the allocator spill a sum.
  for (RegisterTile other = tile; other.rows <= std::min<int64_t>(most, rows.interval().upper);
       ++other.rows) {
    if (cycles(other) < cycles(tile)) tile = other;
  }
  tile.rows = static_cast<int>(schedule.choose(
      "tile_rows", tile.rows, 1, std::min<int64_t>(fitting(0), rows.interval().upper)));
  return tile;
}

RegisterTile best_tile(const Expr& rows, const Expr& columns, const Expr& depth, int lanes,
                       const Schedule& schedule, const Hardware& hardware) {
  // Products of open sizes are costly to divide, and only their typical size counts.
  const auto plain = [](const Expr& size) {
    return size.constant() ? size : Expr::symbol(0, "", {0, size.interval().upper}, estimate(size));
  };
  const Expr height = plain(rows);
  const Expr width = plain(columns);
  const auto tile_of = [&](int64_t vectors, const Schedule& choices) {
    const int64_t most_depth = hardware.nearest_bytes / 2 / (vectors * lanes * 4);
    return with_rows({1, static_cast<int>(vectors), lanes, depth.interval().upper <= most_depth},
                     height, choices, hardware);
  };
  const auto cycles = [&](const RegisterTile& tile) {
    return count_tiles(height, tile.rows) * count_tiles(width, tile.columns()) *
           (step_cycles(tile) +
            (kTileCycles / static_cast<double>(std::max<int64_t>(estimate(depth), 1))));
  };
  RegisterTile best = tile_of(1, {});
  for (int vectors = 2; vectors <= kMostVectors; ++vectors) {
    if (const RegisterTile tile = tile_of(vectors, {}); cycles(tile) < cycles(best)) best = tile;
  }
  const int64_t most =
      std::min<int64_t>(kMostVectors, ceiling_divide(width, lanes).interval().upper);
  return tile_of(schedule.choose("tile_vectors", best.vectors, 1, most), schedule);
}

}  // namespace sessile::plan
