#pragma once

// A graph as terms: each element of a node is an operation on elements of others. All the rules by
// which the compiler takes two computations to be equal are here, and none names an instruction.

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace sessile::isa {

using graph::NodeId;

// The numbers of index variables. Those of a tile's digits start at zero.
inline constexpr int kFirstReducedVariable = 32;
inline constexpr int kChunkVariable = 62;
inline constexpr int kPieceVariable = 63;
inline constexpr int kFirstLoopVariable = 64;

struct Element {
  enum class Role : uint8_t {
    whole,
    constant,
    /// Of a `Reduce`: the terms that `at`, which indexes its input, covers as the chunk's variable
    /// runs.
    chunk,
    /// What the chunks before this one came to.
    carry,
    /// The carry combined with the chunk.
    step,
  };

  static Element of(Literal value) { return {.role = Role::constant, .literal = value}; }
  Element with(const Substitution& values) const;
  /// Whether its value may change with the variable.
  bool depends_on(const Expr& variable) const;
  uint64_t hash() const;
  bool operator==(const Element&) const = default;

  NodeId node = -1;
  Coordinates at;
  /// It is zero wherever this does not hold.
  Guard real;
  /// Its value does not matter wherever this does not hold, and `at` may be out of range there.
  Guard wanted;
  Role role = Role::whole;
  Literal literal;
  int64_t chunk_size = 0;
  /// Tells the accumulators of carries and steps apart.
  int accumulator = -1;
};

struct Form {
  enum class Kind : uint8_t {
    map,
    /// Over the variable that `Terms::open` was given.
    reduce,
    /// The operand, held between two bounds and then cast.
    clamp,
    /// The first operand where the guard holds, and elsewhere the second, which is a constant.
    padding,
  };

  Kind kind = Kind::map;
  Operation operation = Operation::cast;
  std::vector<Element> operands;
  int64_t extent = 0;
  double lowest = 0;
  double highest = 0;
  Guard guard;
};

class Terms {
 public:
  explicit Terms(const graph::Graph& graph);

  const graph::Graph& graph() const { return graph_; }
  ElementType type_of(const Element& element) const;
  /// Whether it depends on no input.
  bool is_constant(NodeId node) const { return facts_[node].is_constant; }
  const std::optional<Literal>& uniform(NodeId node) const { return facts_[node].uniform; }

  /// With zero for the coordinates that do not matter.
  Element tidy(Element element) const;
  /// An equal element further down, past a view or an operation that changes nothing.
  std::optional<Element> skip(const Element& element) const;
  /// Skips for as long as it can.
  Element resolve(Element element) const;
  /// The ways to compute a resolved element. A reduction takes the variable of this number.
  std::vector<Form> open(const Element& element, int variable) const;

 private:
  struct Facts {
    bool is_constant = false;
    std::optional<Literal> uniform;
    std::vector<bool> varying;
    /// False once it is known to be an operation that changes something.
    bool may_be_skipped = true;
  };
  struct Clamped;

  Facts facts_of(const graph::Node& node) const;
  std::optional<Form> padding(const Element& element) const;
  std::optional<Form> plain_map(const Element& element) const;
  std::optional<Element> unchanged_operand(const Element& element, const Form& form) const;
  std::optional<Form> narrowed(const Form& cast, ElementType type) const;
  std::vector<Clamped> clamps(const Element& element, int depth) const;

  const graph::Graph& graph_;
  std::vector<Facts> facts_;
};

/// For each variable of the list, the expression at its position.
Substitution substitution_of(const Coordinates& values);
/// Whether it depends on no table and no symbol.
bool is_closed(const Piece& piece);
/// Whether the node multiplies the factors of a contraction, and so is never worth storing.
bool is_product(const graph::Graph& graph, const graph::Node& reduce);

}  // namespace sessile::isa
