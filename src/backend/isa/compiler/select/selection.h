#pragma once

// Chooses instructions for one node of a graph. A goal is a tile in a place. Each instruction whose
// semantics match it leaves goals for its operands, down to reads of main memory. Every goal is
// solved once, and keeps its cheapest solution.

#include <deque>
#include <map>
#include <unordered_map>

#include "backend/isa/compiler/select/guesses.h"
#include "backend/isa/compiler/select/step.h"

namespace sessile::isa {

/// For each digit of the result's tiles, the axis that it runs along, or -1, and its extent.
using Tiling = std::vector<std::pair<int, int64_t>>;

/// Narrows the search, where its best answer does not fit in the buffers.
struct Restraint {
  static constexpr int kAnyDepth = 1 << 20;

  /// See `Step::depth`. What lies deeper passes through main memory.
  int depth = kAnyDepth;
  int64_t largest_chunk = INT64_MAX;
  /// Values of registers. Of equal instructions, one that leaves these alone is preferred.
  std::map<int, int64_t> claims;

  auto operator<=>(const Restraint&) const = default;
};

/// The ragged loops that are at their last, short tile.
using Corner = std::set<int>;

struct OutOfBudget {};

class Selector {
 public:
  /// Raises `OutOfBudget` after so many goals.
  Selector(const Market& market, Guesser& guesser, NodeId root, int64_t budget)
      : market_(market), terms_(market.terms), guesser_(guesser), root_(root), budget_(budget) {}

  /// The loops over the root's tiles.
  std::vector<int> loops_of(const Tiling& tiling);
  /// The step that writes a tile of the root to main memory, or null. With a guide, which is an
  /// earlier answer, it is the same steps for the sizes at the corner.
  const Step* store(const Tiling& tiling, const Restraint& restraint, const Step* guide = nullptr,
                    const Corner& corner = {});
  /// If each tile is computed once. `needs` gets what must be stored first.
  Price price_of(const Step& step, Needs* needs = nullptr) const;

  const TileLoop& loop(int number) const { return loops_[number]; }
  void pad(int loop, bool is_padded);

 private:
  struct Goal {
    Place place;
    Tile tile;
    Restraint restraint;
    /// How many more instructions may move the tile without computing any of it.
    int moves = 0;
    const Step* guide = nullptr;
    Corner corner;
    /// Whether it is written over the accumulator whose next value it is.
    bool replaces_carry = false;

    bool operator==(const Goal&) const = default;
  };
  struct GoalHash {
    size_t operator()(const Goal& goal) const;
  };
  struct Best {
    const Step* step = nullptr;
    Price price;
  };
  /// How far an instruction got with a goal, in order of promise.
  enum class Outcome : uint8_t { wrong_size, needs_copy, settled };

  const Step* select(Goal goal);
  void offer(Step step, Best& best);
  void offer(const Step* step, Best& best) const;
  void try_instruction(const Goal& goal, const Usage& usage, Best& best);
  Outcome try_sizes(const Goal& goal, const Usage& usage, const Tile& tile, Variant variant,
                    const std::vector<Values>& guesses, Best& best);
  Outcome try_operands(const Goal& goal, const Usage& usage, const Tile& tile,
                       const std::vector<Tile>& operands, Variant variant, Best& best);
  std::optional<Place> place_of(const Usage& usage, size_t port, const Variant& variant,
                                bool is_cut) const;
  const std::vector<std::vector<Tile>>& ways_of(const hlo::Semantics& semantics, const Tile& tile);

  void try_accumulating(const Goal& goal, Best& best);
  bool try_chunks(const Goal& goal, const Element& sum, const Element* initial, int position,
                  int chunk_loop, Best& best);
  int loop_for(NodeId node, int axis, int64_t size, int64_t tile);
  int64_t extent_of(int loop, const Corner& corner) const;

  const Market& market_;
  const Terms& terms_;
  Guesser& guesser_;
  NodeId root_;
  int64_t budget_;
  std::vector<TileLoop> loops_;
  /// The node, axis and tile of each.
  std::vector<std::tuple<NodeId, int, int64_t>> loop_keys_;
  std::vector<Goal> accumulators_;
  std::unordered_map<Goal, const Step*, GoalHash> solved_;
  std::deque<Step> steps_;
  std::unordered_multimap<uint64_t, const Step*> interned_;
  struct Matched {
    const hlo::Semantics* semantics = nullptr;
    Tile tile;
    std::vector<std::vector<Tile>> ways;
  };
  std::unordered_multimap<uint64_t, Matched> matched_;
};

}  // namespace sessile::isa
