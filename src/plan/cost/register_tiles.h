#pragma once

// The sums of a product that a worker holds in registers: the left operand is broadcast element by
// element, and the right one is read in panels, a few vectors wide.

#include "index/expr.h"
#include "plan/cost/hardware.h"
#include "plan/ir/schedule.h"

namespace sessile::plan {

struct RegisterTile {
  int rows = 1;
  int vectors = 1;
  int lanes = 1;
  /// Whether a whole panel stays in the first cache.
  bool is_panel_near = false;
  /// Whether its sums have so few terms that starting and storing them shows.
  bool is_shallow = false;

  int64_t columns() const { return int64_t{vectors} * lanes; }
};

/// For one term of all the tile's sums.
double step_cycles(const RegisterTile& tile);

RegisterTile best_tile(const Expr& rows, const Expr& columns, const Expr& depth, int lanes,
                       const Schedule& schedule, const Hardware& hardware);
/// The best tile of a given width for so many rows.
RegisterTile with_rows(RegisterTile tile, const Expr& rows, const Schedule& schedule,
                       const Hardware& hardware);

}  // namespace sessile::plan
