#include "graph/verify.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "index/messages.h"

namespace sessile::graph {
namespace {

void check_limits(const Shape& shape, int64_t limit) {
  if (shape.size() > kLargestRank) {
    fail("a tensor has {} axes, more than the limit of {}", shape.size(), kLargestRank);
  }
  int64_t count = 1;
  for (const Expr& extent : shape) {
    if (extent.interval().upper < 0) fail("the shape {} has a negative size", to_string(shape));
    const int64_t least = std::max<int64_t>(extent.interval().lower, 1);
    if (least > limit / count) {
      fail("the shape {} has more than the limit of {} elements", to_string(shape), limit);
    }
    count *= least;
    ensure(!extent.has_variables(), "a shape depends on a variable");
  }
}

bool accepts(Operation operation, ElementType type) {
  if (is_transcendental(operation) ||
      (operation >= Operation::floor && operation <= Operation::square_root)) {
    return is_float(type);
  }
  if (operation >= Operation::bitwise_and && operation <= Operation::bitwise_not) {
    return !is_float(type);
  }
  switch (operation) {
    case Operation::shift_left:
    case Operation::shift_right:
      return is_integer(type);
    case Operation::checked_index:
      return type == ElementType::int64;
    case Operation::minimum:
    case Operation::maximum:
    case Operation::select:
    case Operation::cast:
    case Operation::bit_cast:
      return true;
    default:
      return is_comparison(operation) || type != ElementType::boolean;
  }
}

class NodeVerifier {
 public:
  NodeVerifier(const Graph& graph, const Node& node) : graph_(graph), node_(node) {}

  void operator()(const Parameter& /*parameter*/) const { expect_inputs(0); }

  void operator()(const Constant& constant) const {
    expect_inputs(0);
    const Tensor& value = constant.value;
    ensure(node_.type == TensorType{value.type, Shape(value.shape.begin(), value.shape.end())},
           "a constant's type is not that of its value");
    ensure(value.data || value.size() == 0, "a constant has no elements");
  }

  void operator()(const Index& index) const {
    expect_inputs(0);
    ensure(node_.type.element == ElementType::int64, "an index is not int64");
    check_expressions({index.value}, node_.type.shape);
  }

  void operator()(const View& view) const {
    ensure(!view.map.empty() && view.map.back().guard.empty(), "a view's last piece has a guard");
    for (const Piece& piece : view.map) {
      const TensorType& source = input(piece.source);
      ensure(source.element == node_.type.element, "a view's sources differ in type");
      ensure(piece.coordinates.size() == source.shape.size(),
             "a view's coordinates do not match the rank of their source");
      check_expressions(piece.guard, node_.type.shape);
      check_expressions(piece.coordinates, node_.type.shape);
    }
  }

  void operator()(const Map& map) const {
    const Operation operation = map.operation;
    const int count = arity(operation);
    expect_inputs(count);
    const ElementType type = input(count - 1).element;
    for (int position = 0; position < count; ++position) {
      const bool is_condition = operation == Operation::select && position == 0;
      const TensorType expected{is_condition ? ElementType::boolean : type, node_.type.shape};
      if (input(position) == expected) continue;
      throw InternalError(fmt::format("operand {} of {} is {}{}, not {}{}", position,
                                      name_of(operation), name_of(input(position).element),
                                      to_string(input(position).shape), name_of(expected.element),
                                      to_string(expected.shape)));
    }
    check_operation(operation, type);
    if (operation == Operation::bit_cast) {
      ensure(size_of(type) == size_of(node_.type.element), "a bit cast changes the width");
    } else if (operation != Operation::cast) {
      ensure(node_.type.element == (is_comparison(operation) ? ElementType::boolean : type),
             "a map has the wrong result type");
    }
  }

  void operator()(const Reduce& reduce) const {
    check_reduction(reduce.operation);
    const Shape& shape = input(0).shape;
    ensure(reduce.count >= 0 && reduce.count <= std::ssize(shape) &&
               node_.type.shape == Shape(shape.begin(), shape.end() - reduce.count),
           "a reduce has the wrong shape");
  }

  void operator()(const Scan& scan) const {
    check_reduction(scan.operation);
    ensure(node_.type == input(0) && !node_.type.shape.empty(), "a scan has the wrong shape");
  }

  void operator()(const Scatter& scatter) const {
    ensure(node_.type == input(0) && input(1).element == node_.type.element,
           "a scatter's types differ");
    ensure(scatter.coordinates.size() == node_.type.shape.size(),
           "a scatter's coordinates do not match the rank of its base");
    check_expressions(scatter.coordinates, input(1).shape);
    ensure(!scatter.is_masked ||
               (!scatter.combiner && input(2) == TensorType{ElementType::boolean, input(1).shape}),
           "a scatter's mask does not fit its updates");
    if (!scatter.combiner) return;
    ensure(arity(*scatter.combiner) == 2 && !is_comparison(*scatter.combiner),
           "a scatter's combiner is not a binary operation");
    check_operation(*scatter.combiner, node_.type.element);
  }

  void operator()(const Extent& extent) const {
    expect_inputs(1);
    ensure(is_message(extent.symbol) || input(0) == TensorType{ElementType::int64, {}},
           "an extent is not an int64 scalar");
    const AtomNode* atom = extent.symbol.atom();
    ensure(atom != nullptr && atom->kind == AtomKind::symbol, "an extent defines no symbol");
  }

  void operator()(const If& branch) const {
    ensure(input(0) == TensorType{ElementType::boolean, {}}, "a condition is not a boolean scalar");
    for (const auto& side : {branch.then_graph, branch.else_graph}) {
      ensure(side && side->parameters().size() + 1 == node_.inputs.size() &&
                 side->outputs().size() == branch.results.size(),
             "a branch has the wrong count of parameters or outputs");
      for (int position = 0; position < std::ssize(side->parameters()); ++position) {
        check_alike((*side)[side->parameters()[position]].type, input(position + 1));
      }
      for (size_t position = 0; position < branch.results.size(); ++position) {
        check_alike((*side)[side->outputs()[position].node].type, branch.results[position]);
      }
    }
  }

  void operator()(const While& loop) const {
    const TensorType count{ElementType::int64, {}};
    const TensorType flag{ElementType::boolean, {}};
    ensure(input(0) == count && input(1) == flag, "a loop's count or condition has the wrong type");
    ensure(loop.body != nullptr, "a loop has no body");
    const Graph& body = *loop.body;
    ensure(body.parameters().size() + 1 == node_.inputs.size() &&
               body.outputs().size() == loop.results.size() + 1 && loop.carried >= 0 &&
               loop.carried <= std::ssize(loop.results),
           "a loop's body has the wrong count of parameters or outputs");
    check_alike(body[body.parameters()[0]].type, count);
    check_alike(body[body.outputs()[0].node].type, flag);
    for (int position = 1; position < std::ssize(body.parameters()); ++position) {
      check_alike(body[body.parameters()[position]].type, input(position + 1));
    }
    for (int position = 0; position < std::ssize(loop.results); ++position) {
      TensorType given = body[body.outputs()[position + 1].node].type;
      if (position < loop.carried) {
        check_alike(given, input(position + 2));
      } else {
        given.shape.emplace_back(1);
      }
      check_alike(given, loop.results[position]);
    }
  }

  void operator()(const Result& result) const {
    expect_inputs(1);
    const Node& source = graph_[node_.inputs[0]];
    ensure(source.as<If>() != nullptr || source.as<While>() != nullptr,
           "a result is not of a branch or a loop");
    const auto& results =
        source.as<If>() != nullptr ? source.as<If>()->results : source.as<While>()->results;
    ensure(result.position >= 0 && result.position < std::ssize(results) &&
               results[result.position] == node_.type,
           "a result has the wrong position or type");
  }

 private:
  const TensorType& input(int position) const {
    ensure(position >= 0 && position < std::ssize(node_.inputs), "a node lacks an input");
    const Node& source = graph_[node_.inputs[position]];
    ensure(source.as<If>() == nullptr && source.as<While>() == nullptr,
           "a branch or a loop is read other than through a result");
    return source.type;
  }

  void expect_inputs(int count) const {
    ensure(std::ssize(node_.inputs) == count, "a node has the wrong count of inputs");
  }

  static void check_operation(Operation operation, ElementType type) {
    if (accepts(operation, type)) return;
    throw InternalError(fmt::format("{} does not take {}", name_of(operation), name_of(type)));
  }

  /// Sizes across a graph's boundary are checked when it runs.
  static void check_alike(const TensorType& left, const TensorType& right) {
    ensure(left.element == right.element && left.shape.size() == right.shape.size(),
           "a value changes its type or rank across a nested graph's boundary");
  }

  void check_reduction(Operation operation) const {
    expect_inputs(1);
    const ElementType type = node_.type.element;
    ensure(input(0).element == type && !is_narrow_float(type), "a reduction has the wrong type");
    identity_of(operation, type);
    check_operation(operation, type);
  }

  void check_expressions(const std::vector<Expr>& expressions, const Shape& domain) const {
    for (const Expr& expression : expressions) {
      visit_atoms(expression, [&](const Atom& atom) {
        if (atom->kind == AtomKind::variable) {
          ensure(atom->number >= 0 && atom->number < std::ssize(domain) &&
                     atom->right == domain[atom->number],
                 "an expression uses a variable that is not one of its node's axes");
        } else if (atom->kind == AtomKind::lookup) {
          ensure(input(atom->number).element == ElementType::int64, "a table is not int64");
        }
      });
    }
  }

  const Graph& graph_;
  const Node& node_;
};

void define_symbols(const Shape& shape, std::set<int>& known) {
  for (const Expr& extent : shape) {
    const AtomNode* atom = extent.atom();
    if (atom != nullptr && atom->kind == AtomKind::symbol) known.insert(atom->number);
  }
}

void verify_nested(const Graph& graph, std::set<int> known) {
  const auto check_defined = [&](const std::vector<Expr>& expressions) {
    for (const Expr& expression : expressions) {
      visit_atoms(expression, [&](const Atom& atom) {
        ensure(atom->kind != AtomKind::symbol || known.contains(atom->number),
               "a symbol is used before it is defined");
      });
    }
  };
  for (const NodeId parameter : graph.parameters())
    define_symbols(graph[parameter].type.shape, known);
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    ensure(std::ranges::all_of(node.inputs, [id](NodeId input) { return input < id; }),
           "a node comes before its input");
    verify(graph, node);
    if (const auto* branch = node.as<If>()) {
      verify_nested(*branch->then_graph, known);
      verify_nested(*branch->else_graph, known);
      for (const TensorType& result : branch->results) define_symbols(result.shape, known);
    } else if (const auto* loop = node.as<While>()) {
      verify_nested(*loop->body, known);
      for (const TensorType& result : loop->results) define_symbols(result.shape, known);
    } else if (const auto* extent = node.as<Extent>()) {
      define_symbols({extent->symbol}, known);
    } else if (const auto* index = node.as<Index>()) {
      check_defined({index->value});
    } else if (const auto* scatter = node.as<Scatter>()) {
      check_defined(scatter->coordinates);
    } else if (const auto* view = node.as<View>()) {
      for (const Piece& piece : view->map) {
        check_defined(piece.guard);
        check_defined(piece.coordinates);
      }
    }
    check_defined(node.type.shape);
  }
  for (const Requirement& requirement : graph.requirements())
    check_defined({requirement.condition});
}

}  // namespace

void verify(const Graph& graph, const Node& node) {
  for (const NodeId input : node.inputs) {
    ensure(input >= 0 && input < graph.size(), "a node's input is not in the graph");
  }
  const bool may_be_virtual =
      node.as<View>() != nullptr || node.as<Map>() != nullptr || node.as<Index>() != nullptr;
  check_limits(node.type.shape, may_be_virtual ? kLargestVirtualElements : kLargestTensorElements);
  std::visit(NodeVerifier(graph, node), node.primitive);
}

void verify_storable(const Shape& shape) { check_limits(shape, kLargestTensorElements); }

void verify(const Graph& graph) { verify_nested(graph, {}); }

}  // namespace sessile::graph
