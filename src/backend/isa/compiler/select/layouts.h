#pragma once

// How a tensor lies in main memory, and which layouts would suit an access.

#include <optional>
#include <vector>

#include "backend/isa/compiler/select/tiles.h"
#include "backend/isa/footprint.h"
#include "ops/builder.h"

namespace sessile::isa {

/// Of the address of every tensor.
inline constexpr int64_t kTensorAlignment = 4096;

/// One axis of the stored tensor: a digit of one of the node's coordinates.
struct Split {
  /// Every element is repeated along such a split.
  static constexpr int kRepeats = -1;

  int axis = 0;
  int64_t divisor = 1;
  int64_t extent = 1;

  auto operator<=>(const Split&) const = default;
};

/// From the outermost on. What lies beyond the node's shape is zero, or unspecified if an
/// accelerator wrote it.
using Layout = std::vector<Split>;

struct Stored {
  /// Without a node, every element is the literal.
  NodeId node = -1;
  Layout layout;
  Literal literal;
  /// Whether its reader relies on the zeros beyond the node's shape.
  bool needs_zeros = false;
  /// Whether each byte holds the low halves of two elements, the first in its own low half.
  bool is_packed = false;

  std::vector<int64_t> shape() const;
  bool operator==(const Stored&) const = default;
};

Layout natural_layout(const graph::Node& node);
/// The node's axes in the order of the tile's digits, and then with each tile in one block. Both
/// are padded as far as the element reaches.
std::vector<Layout> layouts_for(const graph::Node& node, const Element& element,
                                const Coordinates& variables);

/// Where a tile lies in a stored tensor, in bytes.
struct Whereabouts {
  Expr offset;
  Runs runs;
  /// From one piece to the next.
  int64_t advance = 0;
};

/// Nothing if the layout does not hold all the elements, zeros included, or not at even strides.
/// `piece` is a variable, or zero.
std::optional<Whereabouts> find_in(const Layout& layout, const graph::Node& node,
                                   const Element& element, const Expr& piece,
                                   const Coordinates& variables);

/// Nodes that put a node of a graph into the layout, and take it out again.
NodeId pack(ops::Builder& builder, NodeId node, const Stored& stored);
NodeId unpack(ops::Builder& builder, NodeId packed, const Stored& stored, const Shape& shape);

}  // namespace sessile::isa
