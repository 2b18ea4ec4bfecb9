#include "graph/graph.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "graph/verify.h"
#include "index/messages.h"

namespace sessile::graph {
namespace {

/// Larger constants are told apart by address, so that building a graph never reads weights.
constexpr int64_t kLargestComparedBytes = 256;

std::string_view bytes_of(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data.get()), static_cast<size_t>(tensor.bytes())};
}

/// Equal nodes have equal hashes. Nothing means that the node is never shared.
std::optional<uint64_t> hash_of(const Node& node) {
  uint64_t hash = node.primitive.index();
  const auto mix = [&hash](uint64_t value) {
    hash = (hash ^ (hash >> 29) ^ value) * 0x9e3779b97f4a7c15;
  };
  const auto mix_all = [&mix](const std::vector<Expr>& expressions) {
    for (const Expr& expression : expressions) mix(expression.hash());
  };
  mix(static_cast<uint64_t>(node.type.element));
  mix_all(node.type.shape);
  for (const NodeId input : node.inputs) mix(input);
  if (const auto* constant = node.as<Constant>()) {
    const Tensor& value = constant->value;
    mix(value.bytes() <= kLargestComparedBytes ? std::hash<std::string_view>()(bytes_of(value))
                                               : std::hash<const void*>()(value.data.get()));
  } else if (const auto* index = node.as<Index>()) {
    mix(index->value.hash());
  } else if (const auto* view = node.as<View>()) {
    for (const Piece& piece : view->map) {
      mix_all(piece.guard);
      mix_all(piece.coordinates);
    }
  } else if (const auto* scatter = node.as<Scatter>()) {
    mix_all(scatter->coordinates);
  } else if (node.as<Map>() == nullptr && node.as<Reduce>() == nullptr &&
             node.as<Scan>() == nullptr) {
    return std::nullopt;
  }
  return hash;
}

bool same(const Constant& left, const Constant& right) {
  return left.value.data == right.value.data || (left.value.bytes() <= kLargestComparedBytes &&
                                                 bytes_of(left.value) == bytes_of(right.value));
}
bool same(const Index& left, const Index& right) { return left.value == right.value; }
bool same(const View& left, const View& right) { return left.map == right.map; }
bool same(const Map& left, const Map& right) { return left.operation == right.operation; }
bool same(const Reduce& left, const Reduce& right) {
  return left.operation == right.operation && left.ties == right.ties &&
         left.may_round == right.may_round;
}
bool same(const Scan& left, const Scan& right) { return left.operation == right.operation; }
bool same(const Scatter& left, const Scatter& right) {
  return left.coordinates == right.coordinates && left.combiner == right.combiner &&
         left.is_masked == right.is_masked;
}

bool same_value(const Node& left, const Node& right) {
  if (left.inputs != right.inputs || left.type != right.type) return false;
  return std::visit(
      [&right]<typename Kind>(const Kind& primitive) {
        if constexpr (requires { same(primitive, primitive); }) {
          return right.as<Kind>() != nullptr && same(primitive, *right.as<Kind>());
        } else {
          return false;
        }
      },
      left.primitive);
}

/// The value of a map of scalar constants. A checked index is left for the run to report.
std::optional<Literal> folded(const Graph& graph, const Node& node) {
  const auto* map = node.as<Map>();
  if (map == nullptr || !node.type.shape.empty() || map->operation == Operation::checked_index) {
    return std::nullopt;
  }
  std::vector<Literal> operands;
  for (const NodeId input : node.inputs) {
    const auto* constant = graph[input].as<Constant>();
    if (constant == nullptr) return std::nullopt;
    operands.push_back(constant->value.get(0));
  }
  return apply(map->operation, node.type.element, std::span<const Literal>(operands));
}

/// The input that the node merely repeats.
std::optional<NodeId> repeated_input(const Graph& graph, const Node& node) {
  if (const auto* view = node.as<View>()) {
    const Piece& piece = view->map.front();
    const NodeId source = node.inputs[piece.source];
    if (piece.guard.empty() && graph[source].type == node.type &&
        piece.coordinates == axis_variables(node.type.shape)) {
      return source;
    }
    return std::nullopt;
  }
  const auto* map = node.as<Map>();
  const bool converts = map != nullptr && (map->operation == Operation::cast ||
                                           map->operation == Operation::bit_cast);
  if ((converts || node.as<Reduce>() != nullptr) && graph[node.inputs[0]].type == node.type) {
    return node.inputs[0];
  }
  return std::nullopt;
}

const TensorType& type_of(const Graph& graph, const std::vector<NodeId>& inputs, int position) {
  ensure(position >= 0 && position < std::ssize(inputs) && inputs[position] >= 0 &&
             inputs[position] < graph.size(),
         "a node lacks an input");
  return graph[inputs[position]].type;
}

}  // namespace

NodeId Graph::add(Primitive primitive, std::vector<NodeId> inputs, TensorType type) {
  return add({std::move(primitive), std::move(inputs), std::move(type), origin_});
}

NodeId Graph::add(Node node) {
  verify(*this, node);
  if (const auto input = repeated_input(*this, node)) return *input;
  if (const auto value = folded(*this, node)) return constant(Tensor::scalar(*value));
  if (const auto hash = hash_of(node)) {
    for (auto [entry, end] = by_hash_.equal_range(*hash); entry != end; ++entry) {
      if (same_value(nodes_[entry->second], node)) return entry->second;
    }
    by_hash_.emplace(*hash, size());
  }
  nodes_.push_back(std::move(node));
  return size() - 1;
}

NodeId Graph::parameter(std::string name, TensorType type) {
  parameters_.push_back(add(Parameter{std::move(name)}, {}, std::move(type)));
  return parameters_.back();
}

NodeId Graph::constant(Tensor value) {
  TensorType type{value.type, Shape(value.shape.begin(), value.shape.end())};
  return add(Constant{std::move(value)}, {}, std::move(type));
}

NodeId Graph::index(Shape shape, Expr value) {
  if (const auto number = value.constant(); number && shape.empty()) {
    return constant(Tensor::scalar(Literal::from_integer(ElementType::int64, *number)));
  }
  return add(Index{std::move(value)}, {}, {ElementType::int64, std::move(shape)});
}

NodeId Graph::view(Shape shape, IndexMap map, std::vector<NodeId> inputs) {
  ensure(!map.empty(), "a view has no pieces");
  const ElementType element = type_of(*this, inputs, map.front().source).element;
  return add(View{std::move(map)}, std::move(inputs), {element, std::move(shape)});
}

NodeId Graph::map(Operation operation, std::vector<NodeId> inputs) {
  TensorType type = type_of(*this, inputs, arity(operation) - 1);
  if (is_comparison(operation)) type.element = ElementType::boolean;
  return add(Map{operation}, std::move(inputs), std::move(type));
}

NodeId Graph::convert(Operation operation, NodeId input, ElementType type) {
  return add(Map{operation}, {input}, {type, type_of(*this, {input}, 0).shape});
}

NodeId Graph::reduce(Operation operation, NodeId input, int count, Ties ties) {
  TensorType type = type_of(*this, {input}, 0);
  ensure(count >= 0 && count <= std::ssize(type.shape), "a reduce has more axes than its input");
  type.shape.resize(type.shape.size() - count);
  return add(Reduce{operation, count, ties}, {input}, std::move(type));
}

NodeId Graph::scan(Operation operation, NodeId input) {
  return add(Scan{operation}, {input}, type_of(*this, {input}, 0));
}

NodeId Graph::scatter(Scatter scatter, std::vector<NodeId> inputs) {
  TensorType type = type_of(*this, inputs, 0);
  return add(std::move(scatter), std::move(inputs), std::move(type));
}

bool has_effect(const Node& node) {
  const auto sends = [](const Graph& graph) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      const auto* extent = graph[id].as<Extent>();
      if (extent != nullptr ? is_message(extent->symbol) : has_effect(graph[id])) return true;
    }
    return false;
  };
  if (const auto* loop = node.as<While>()) return sends(*loop->body);
  if (const auto* branch = node.as<If>())
    return sends(*branch->then_graph) || sends(*branch->else_graph);
  return node.as<Extent>() != nullptr;
}

void Graph::extent(Expr symbol, NodeId input) {
  add(Extent{std::move(symbol)}, {input}, {ElementType::int64, {}});
}

std::vector<NodeId> Graph::branch(If branch, std::vector<NodeId> inputs) {
  const std::vector<TensorType> types = branch.results;
  return add_results(add(std::move(branch), std::move(inputs), {}), types);
}

std::vector<NodeId> Graph::repeat(While loop, std::vector<NodeId> inputs) {
  const std::vector<TensorType> types = loop.results;
  return add_results(add(std::move(loop), std::move(inputs), {}), types);
}

std::vector<NodeId> Graph::add_results(NodeId source, const std::vector<TensorType>& types) {
  std::vector<NodeId> results(types.size());
  for (int position = 0; position < std::ssize(types); ++position) {
    results[position] = add(Result{position}, {source}, types[position]);
  }
  return results;
}

void Graph::output(std::string name, NodeId node) {
  verify_storable(type_of(*this, {node}, 0).shape);
  outputs_.push_back({std::move(name), node});
}

void Graph::require(Expr nonnegative, std::string message) {
  if (is_nonnegative(nonnegative)) return;
  if (is_nonnegative(-nonnegative - 1)) throw Error(message);
  const auto is_same = [&](const Requirement& other) { return other.condition == nonnegative; };
  if (std::ranges::any_of(requirements_, is_same)) return;
  requirements_.push_back({std::move(nonnegative), std::move(message)});
}

void Graph::set_origin(std::string origin) { origin_ = std::move(origin); }

}  // namespace sessile::graph
