#pragma once

// What it takes to have each node of a graph in main memory.

#include <algorithm>
#include <array>
#include <bitset>
#include <numeric>
#include <optional>
#include <vector>

#include "backend/isa/compiler/select/layouts.h"
#include "backend/isa/compiler/select/repertoire.h"

namespace sessile::isa {

/// Compared in this order: no saving on the accelerator is worth work on the host.
struct Price {
  double host = 0;
  double copies = 0;
  /// As `Load::price` gives it. Fewer instructions and bytes break ties.
  double cost = 0;

  Price& operator+=(const Price& other) {
    return *this = {host + other.host, copies + other.copies, cost + other.cost};
  }
  auto operator<=>(const Price&) const = default;
};

/// The description's costs, by engine.
struct Load {
  double busiest() const { return std::ranges::max(engines); }
  double total() const { return std::accumulate(engines.begin(), engines.end(), 0.0); }
  /// The busiest engine sets the pace, but the work of the others never hides wholly behind it.
  double price() const { return busiest() + (total() - busiest()) / 4; }

  std::array<double, kMostEngines> engines{};
};

/// A kernel reaches this many nodes back from its result.
inline constexpr int kHorizon = 512;

/// Bit k stands for the node k places before some root. As a set, it counts a node once however
/// many paths lead to it.
using Needs = std::bitset<kHorizon>;

struct Supply {
  Price own;
  /// The node and all that must be stored for it.
  Needs needs;
  /// Set if the accelerator writes it.
  std::optional<Layout> layout;
  bool is_output = false;
  bool can_be_stored = true;
  /// Whether instructions have its operation, so that a kernel that reads it might compute it.
  bool might_be_fused = false;
};

struct Market {
  const Terms& terms;
  const Repertoire& repertoire;
  std::vector<Supply> supplies;

  Needs needs_of(NodeId node, NodeId root) const { return supplies[node].needs << (root - node); }

  Price price_of(const Needs& needs, NodeId root) const {
    Price total;
    for (size_t bit = needs._Find_first(); bit < needs.size(); bit = needs._Find_next(bit))
      total += supplies[root - bit].own;
    return total;
  }
};

}  // namespace sessile::isa
