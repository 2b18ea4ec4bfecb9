#pragma once

// The cheapest kernel for one node, over tilings, depths of fusion and schedules.

#include <optional>

#include "backend/isa/compiler/schedule/schedule.h"

namespace sessile::isa {

struct Scheduled {
  Selected kernel;
  Schedule schedule;

  const Stored& result() const { return kernel.tasks.back().accesses.back()->stored; }
  std::vector<Stored> reads() const;
  /// Those that it computes.
  std::set<NodeId> nodes(const graph::Graph& graph) const;
};

struct Found {
  enum class Obstacle : uint8_t { no_instructions, no_gain, no_room, out_of_budget };

  std::optional<Scheduled> best;
  /// Why there is none.
  Obstacle obstacle = Obstacle::no_instructions;
};

/// A kernel counts only if it is cheaper than `on_host`, with all that both need. `budget` is in
/// goals of selection.
Found search(const Market& market, Guesser& guesser, NodeId root, const Price& on_host,
             int64_t budget);

}  // namespace sessile::isa
