#pragma once

// Kernels in index notation: Tile, or Tensor Comprehensions.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace sessile::tile {

struct Input {
  std::string name;
  /// If the text declares it.
  std::optional<ElementType> type;
  /// Whether it is used where a size is, so that a graph is for one value of it.
  bool is_size = false;
};

struct Argument {
  graph::TensorType type;
  /// The value of an integer scalar that is used as a size.
  std::optional<int64_t> size;
};

struct Lowered {
  graph::Graph graph;
  /// Whether the graph skips tuples by padding with zeros. A run then fails if that would multiply
  /// an infinity or a NaN by zero, and the caller should lower again without padding.
  bool assumes_finite = false;
};

class Program {
 public:
  /// Raises the errors that depend on no shape.
  explicit Program(std::string text);

  const std::vector<Input>& inputs() const { return inputs_; }
  const std::vector<std::string>& outputs() const { return outputs_; }

  /// The graph for arguments of fixed shapes. It has a parameter for each.
  Lowered lower(const std::vector<Argument>& arguments, bool may_pad) const;

 private:
  struct Syntax;
  std::shared_ptr<const Syntax> syntax_;
  std::vector<Input> inputs_;
  std::vector<std::string> outputs_;
};

}  // namespace sessile::tile
