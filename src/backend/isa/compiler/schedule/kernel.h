#pragma once

// The selected steps for one stored node, as a list that can be ordered and given addresses.

#include <optional>
#include <vector>

#include "backend/isa/compiler/select/selection.h"

namespace sessile::isa {

/// Bit k stands for `Selected::loops[k]`.
using LoopSet = uint32_t;

struct Task {
  /// It runs only on the first trip of these loops, or only on the others.
  struct Condition {
    LoopSet loops = 0;
    bool is_first = false;

    bool operator==(const Condition&) const = default;
  };

  Step::Kind kind = Step::Kind::call;
  const Usage* usage = nullptr;
  Place place;
  std::vector<std::optional<Access>> accesses;
  /// Bit k of the position says whether `Selected::ragged[k]` is at its last tile.
  std::vector<Variant> variants;
  /// -1 where there is none.
  std::vector<int> operands;
  std::vector<Shift> shifts;
  std::vector<int> consumers;
  /// The task whose storage it writes, which is itself unless it is tied to its consumer.
  int home = 0;
  std::vector<int> loops;
  LoopSet depends = 0;
  std::vector<Condition> conditions;
  /// Whether it runs in the innermost loop of its consumer: it is a trip of an accumulation, or
  /// reads an accumulator.
  bool is_pinned = false;
  /// Of computing each of its tiles once.
  double cost = 0;

  int engine() const { return usage != nullptr ? usage->instruction->engine : 0; }
};

struct Selected {
  /// Operands come before their consumers, and the last one writes main memory.
  std::vector<Task> tasks;
  /// Each has more than one trip.
  std::vector<TileLoop> loops;
  std::vector<int> ragged;
  /// Its own, if each tile is computed once.
  Price price;
  Needs needs;
  /// What it used of the freedom that it had.
  Restraint extent;
  /// In order. Constants are left out.
  std::vector<NodeId> computed;

  /// If each tile is computed once.
  Load load() const;
  /// Kernels with the same one have the same schedules.
  std::vector<int64_t> fingerprint() const;
};

/// Selects for whole tiles, and then for the short ones at each edge. A loop is padded where
/// instructions cannot be cut short. If the result is too large to schedule, it has no tasks.
std::optional<Selected> select_kernel(Selector& selector, const Tiling& tiling,
                                      const Restraint& restraint);

}  // namespace sessile::isa
