#pragma once

// Selected instructions, before they have an order or addresses.

#include <optional>
#include <set>
#include <vector>

#include "backend/isa/compiler/market.h"

namespace sessile::isa {

/// Counts tiles along one axis.
struct TileLoop {
  Expr variable;
  int64_t size = 1;
  int64_t tile = 1;
  /// Whether the last tile is whole and reaches past the end, rather than cut short.
  bool is_padded = false;
  /// Whether it counts the chunks of a reduction.
  bool is_chunk = false;

  int64_t count() const { return (size + tile - 1) / tile; }
  bool is_ragged() const { return !is_padded && size % tile != 0; }
};

/// The part of a buffer that a tile takes, but for its first row.
struct Place {
  int buffer = kMainMemory;
  int64_t offset = 0;
  Runs runs;
  int64_t rows = 0;

  /// How many bytes of each row it takes, if it takes the same ones of each and not all.
  std::optional<int64_t> width(const Buffer& memory) const;
  /// For a tile that takes so many bytes of each of the same rows.
  std::optional<Place> widened(int64_t bytes, const Buffer& memory) const;
  /// For so many such tiles, side by side or one below the other.
  std::optional<Place> repeated(int64_t count, bool is_across, const Buffer& memory) const;
  bool operator==(const Place&) const = default;
};

/// An operand may be one part of a larger tile, and then moves on within it on each trip of a loop:
/// by so many lanes, or else by `Variant::descents`.
struct Shift {
  int loop = -1;
  int64_t lanes = 0;

  bool operator==(const Shift&) const = default;
};

/// A port in main memory.
struct Access {
  Stored stored;
  /// In bytes, and in terms of loops.
  Expr offset;
  /// How much the host must rearrange for it: nothing, a copy, or a copy that repeats elements.
  int copies = 0;

  bool operator==(const Access&) const = default;
};

/// How an instruction is called for one size of tile.
struct Variant {
  /// All but the addresses.
  Values values;
  /// A tile that is too large for one call is cut along its outermost digit, or else across.
  int64_t pieces = 1;
  /// For each port, from one piece to the next: in bytes of main memory, or in rows.
  std::vector<int64_t> advances;
  /// The same along a row, in units.
  std::vector<int64_t> sideways;
  /// The rows from one part of a larger tile to the next.
  std::vector<int64_t> descents;
  bool is_across = false;
  double cost = 0;

  bool operator==(const Variant&) const = default;
};

/// Puts a tile in a place.
struct Step {
  enum class Kind : uint8_t {
    call,
    /// Runs `operands[kNext]` in its loops. It starts from `operands[kInitial]`, or else runs
    /// `operands[kFirst]` on the first trip.
    accumulate,
    /// The value of the accumulator so far.
    carry,
    /// Room for an operand whose values do not matter.
    scratch,
  };
  static constexpr size_t kInitial = 0;
  static constexpr size_t kFirst = 1;
  static constexpr size_t kNext = 2;

  bool is_tied(size_t operand) const { return kind != Kind::call || usage->is_tied[operand]; }
  bool operator==(const Step&) const = default;

  Kind kind = Kind::call;
  Place place;
  const Usage* usage = nullptr;
  Variant variant;
  /// Null for an input in main memory.
  std::vector<const Step*> operands;
  std::vector<Shift> shifts;
  /// By port.
  std::vector<std::optional<Access>> accesses;
  /// An accumulation's own, from the outermost on.
  std::vector<int> loops;
  /// The loop over its chunks, even if that has one trip, and which operand is the sum.
  int chunk_loop = -1;
  int sum_position = -1;
  bool keeps_window = false;
  /// Also tells the scratches of one call apart.
  int accumulator = -1;
  /// The enclosing loops that its value changes with, and those together with all that are inside.
  std::set<int> depends;
  std::set<int> reach;
  /// The longest chain of instructions that compute, down to main memory.
  int depth = 0;
  /// The node that it computes, if it does more than move one.
  NodeId computes = -1;
};

}  // namespace sessile::isa
