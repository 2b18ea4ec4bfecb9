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
  /// Earlier nodes pass through main memory.
  NodeId first = 0;
  int64_t largest_chunk = INT64_MAX;
  /// Whether an operand may be a part of a larger tile.
  bool may_widen = true;
  /// Values of registers. Of equal instructions, one that leaves these alone is preferred.
  std::map<int, int64_t> claims;

  auto operator<=>(const Restraint&) const = default;
};

/// The ragged loops that are at their last, short tile.
using Corner = std::set<int>;

struct OutOfBudget {};

inline constexpr int kMostMoves = 3;

/// What one kernel is to store.
struct Job {
  NodeId root = 0;
  /// The nodes that it may compute, beside constants.
  Needs window;
  /// The root itself, or one of the tensors that it joins, which then starts at `origin` in it.
  NodeId source = 0;
  Coordinates origin;
  /// Whether work is worth moving to an idle engine, though the engines then wait more.
  bool balances = true;
};

class Selector {
 public:
  /// Raises `OutOfBudget` after so many goals.
  Selector(const Market& market, Guesser& guesser, Job job, int64_t budget)
      : market_(market),
        terms_(market.terms),
        guesser_(guesser),
        job_(std::move(job)),
        budget_(budget) {}

  /// The loops over the root's tiles.
  std::vector<int> loops_of(const Tiling& tiling);
  /// The step that writes a tile of the root to main memory, or null. With a guide, which is an
  /// earlier answer, it is the same steps for the sizes at the corner.
  const Step* store(const Tiling& tiling, const Restraint& restraint, const Step* guide = nullptr,
                    const Corner& corner = {});
  /// If each tile is computed once. `needs` gets what must be stored first.
  Price price_of(const Step& step, Needs* needs = nullptr) const;

  const Terms& terms() const { return terms_; }
  bool may_compute(NodeId node, const Restraint& restraint) const;
  const TileLoop& loop(int number) const { return loops_[number]; }
  void pad(int loop, bool is_padded);
  /// Whether it has passed over a call whose tiles could not be in their buffer together.
  bool lacked_room() const { return lacked_room_; }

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
    /// The instructions that would only move the tile.
    std::vector<const Usage*> movers;
  };
  /// How far an instruction got with a goal, in order of promise.
  enum class Outcome : uint8_t { wrong_size, no_match, needs_copy, settled };

  const Step* select(Goal goal);
  Best solve(Goal goal, Goal key);
  void offer(Step step, Best& best);
  void offer(const Step* step, Best& best) const;
  void try_instruction(const Goal& goal, const Element& resolved, const Usage& usage, Best& best);
  Outcome try_sizes(const Goal& goal, const Usage& usage, const Tile& tile, Variant variant,
                    const std::vector<Values>& guesses, Best& best);
  Outcome try_operands(const Goal& goal, const Usage& usage, const Tile& tile,
                       const std::vector<Tile>& operands, Variant variant, Best& best);
  Outcome try_cut(const Goal& goal, const Usage& usage, bool is_across,
                  const std::vector<Values>& guesses, Best& best);
  Outcome reach_memory(const Goal& goal, const Tile& tile, const std::vector<Tile>& operands,
                       Variant& variant, Step& step) const;
  /// The tile and the place of an operand on chip, for all the pieces of a call.
  bool lay_out(const Usage& usage, size_t port, const Tile& operand, Variant& variant,
               Goal& inner) const;
  /// As `select`, but the answer may be a larger tile, of which `shift` then finds the part.
  const Step* select_part(const Goal& goal, const Usage& usage, size_t port, const Variant& variant,
                          const Shift* guide, Shift& shift);
  std::optional<Place> place_of(const Usage& usage, size_t port, const Variant& variant) const;
  const Buffer& buffer_of(const Place& place) const {
    return market_.repertoire.description().buffers[place.buffer];
  }
  const std::vector<std::vector<Tile>>& ways_of(const hlo::Semantics& semantics, const Tile& tile);

  void try_accumulating(const Goal& goal, Best& best);
  bool try_chunks(const Goal& goal, const Element& sum, const Element* initial, int position,
                  int chunk_loop, bool keeps_window, Best& best);
  int chunk_loop_for(NodeId node, int axis, int64_t size, int64_t tile);
  int loop_for(NodeId node, int axis, int64_t size, int64_t tile);
  int64_t extent_of(int loop, const Corner& corner) const;

  const Market& market_;
  const Terms& terms_;
  Guesser& guesser_;
  Job job_;
  int64_t budget_;
  bool lacked_room_ = false;
  std::vector<TileLoop> loops_;
  /// The node, axis and tile of each.
  std::vector<std::tuple<NodeId, int, int64_t>> loop_keys_;
  std::vector<Goal> accumulators_;
  std::unordered_map<Goal, Best, GoalHash> solved_;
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
