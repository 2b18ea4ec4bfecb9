#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <variant>
#include <vector>

#include "base/operation.h"
#include "base/tensor.h"
#include "index/index_map.h"

namespace sessile::graph {

class Graph;

/// A node's position in its graph. Inputs come before their users.
using NodeId = int;

struct TensorType {
  ElementType element = ElementType::float32;
  Shape shape;

  bool operator==(const TensorType&) const = default;
};

// A dimension of a parameter or of a control-flow result that is a bare symbol, not yet known at
// that point, defines the symbol. Any other dimension is checked. Symbols are numbered across a
// whole model, and a nested graph sees those of the graphs around it.

struct Parameter {
  std::string name;
};

struct Constant {
  Tensor value;
};

/// An int64 tensor whose elements are an expression of their coordinates and of symbols.
struct Index {
  Expr value;
};

/// Sources and lookup tables are positions among the node's inputs.
struct View {
  IndexMap map;
};

/// One operation on each element. All inputs have the node's shape: broadcasting is a view.
struct Map {
  Operation operation;
};

/// Which of the elements that equal a minimum or a maximum get its cotangent. Saved models hold
/// these numbers.
enum class Ties : uint8_t {
  shared = 0,  ///< All, in equal parts.
  first = 2,
  none = 3,  ///< For a shift that cancels, as in a softmax.
};

/// Combines the last `count` axes, in any order, in the input's type, which is not a narrow float.
struct Reduce {
  Operation operation;
  int count = 0;
  Ties ties = Ties::shared;
  /// Of a product with quantised weights: whether the other operand may be rounded to 8 bits, block
  /// by block.
  bool may_round = false;
};

/// The inclusive running reduction along the last axis. Types are as for `Reduce`.
struct Scan {
  Operation operation;
};

/// Inputs: base, updates, lookup tables. The base, with each update written at `coordinates`, which
/// are in terms of the updates' axis variables. Updates apply in row-major order, so that the last
/// of duplicates wins, or are combined with what is there if there is a `combiner`.
struct Scatter {
  Coordinates coordinates;
  std::optional<Operation> combiner;
  /// Whether input 2 has a boolean for each update, which is dropped where that is false. There is
  /// then no combiner, and the coordinates of a dropped update are in range all the same.
  bool is_masked = false;
};

/// Defines `symbol` as the value of an int64 scalar. A value outside its range fails the run.
/// It is evaluated even though nothing names it as an input. See also `index/messages.h`.
struct Extent {
  Expr symbol;
};

/// Inputs: a boolean scalar, then the arguments of both graphs. Read through `Result`.
struct If {
  std::shared_ptr<const Graph> then_graph;
  std::shared_ptr<const Graph> else_graph;
  std::vector<TensorType> results;
};

/// Inputs: the largest trip count (int64 scalar), whether to start (boolean scalar), the `carried`
/// initial values, then invariants. The body takes the trip number, the carried values and the
/// invariants. It gives whether to go on, the next carried values, then values to stack. Results,
/// read through `Result`: the last carried values, then the stacks, with trips as the first axis.
struct While {
  std::shared_ptr<const Graph> body;
  int carried = 0;
  std::vector<TensorType> results;
};

struct Result {
  int position = 0;
};

using Primitive = std::variant<Parameter, Constant, Index, View, Map, Reduce, Scan, Scatter, Extent,
                               If, While, Result>;

struct Node {
  Primitive primitive;
  std::vector<NodeId> inputs;
  TensorType type;
  /// The operator of the source model that it came from, for messages and reports.
  std::string origin;

  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&primitive);
  }
};

struct Output {
  std::string name;
  NodeId node = 0;
};

/// A pure function of tensors. Nodes are only ever appended. Each method verifies its node, and may
/// return an existing node with the same value.
class Graph {
 public:
  NodeId parameter(std::string name, TensorType type);
  NodeId constant(Tensor value);
  NodeId index(Shape shape, Expr value);
  NodeId view(Shape shape, IndexMap map, std::vector<NodeId> inputs);
  NodeId map(Operation operation, std::vector<NodeId> inputs);
  /// `Operation::cast` or `Operation::bit_cast`.
  NodeId convert(Operation operation, NodeId input, ElementType type);
  NodeId reduce(Operation operation, NodeId input, int count, Ties ties = Ties::shared);
  NodeId scan(Operation operation, NodeId input);
  NodeId scatter(Scatter scatter, std::vector<NodeId> inputs);
  void extent(Expr symbol, NodeId input);
  /// These two return the `Result` nodes.
  std::vector<NodeId> branch(If branch, std::vector<NodeId> inputs);
  std::vector<NodeId> repeat(While loop, std::vector<NodeId> inputs);
  /// Any node but a parameter, with its own origin.
  NodeId add(Node node);

  void output(std::string name, NodeId node);
  /// Raises `Error` at once if the condition can never hold.
  void require(Expr nonnegative, std::string message);
  /// Notes that a data-movement operator of the source model gives this node.
  /// One that computes, such as a linear Resize, is ignored.
  void mark_moved(NodeId node) {
    if (nodes_[node].as<View>() != nullptr || nodes_[node].as<Scatter>() != nullptr)
      moved_.insert(node);
  }
  bool is_moved(NodeId node) const { return moved_.contains(node); }
  /// Sets the origin of the nodes that are added from now on.
  void set_origin(std::string origin);

  const Node& operator[](NodeId node) const { return nodes_[node]; }
  int size() const { return static_cast<int>(nodes_.size()); }
  const std::vector<NodeId>& parameters() const { return parameters_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  const std::vector<Requirement>& requirements() const { return requirements_; }

 private:
  NodeId add(Primitive primitive, std::vector<NodeId> inputs, TensorType type);
  std::vector<NodeId> add_results(NodeId source, const std::vector<TensorType>& types);

  std::vector<Node> nodes_;
  std::vector<NodeId> parameters_;
  std::vector<Output> outputs_;
  std::vector<Requirement> requirements_;
  std::unordered_multimap<uint64_t, NodeId> by_hash_;
  std::unordered_set<NodeId> moved_;
  std::string origin_;
};

/// Whether it must run even if nothing reads it: an extent, or control flow around a message.
bool has_effect(const Node& node);

}  // namespace sessile::graph
