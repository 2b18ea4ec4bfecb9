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

  int64_t count() const { return (size + tile - 1) / tile; }
  bool is_ragged() const { return !is_padded && size % tile != 0; }
};

/// The part of a buffer that a tile takes, but for its first row.
struct Place {
  int buffer = kMainMemory;
  int64_t offset = 0;
  Runs runs;
  int64_t rows = 0;

  bool operator==(const Place&) const = default;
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
  /// A tile that is too large for one call is cut along its outermost digit.
  int64_t pieces = 1;
  /// For each port, from one piece to the next: in bytes of main memory, or in rows.
  std::vector<int64_t> advances;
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
  /// By port.
  std::vector<std::optional<Access>> accesses;
  /// An accumulation's own, from the outermost on.
  std::vector<int> loops;
  /// The loop over its chunks, even if that has one trip, and which operand is the sum.
  int chunk_loop = -1;
  int sum_position = -1;
  int accumulator = -1;
  /// The enclosing loops that its value changes with, and those together with all that are inside.
  std::set<int> depends;
  std::set<int> reach;
  /// The longest chain of instructions that compute, down to main memory.
  int depth = 0;
};

}  // namespace sessile::isa
