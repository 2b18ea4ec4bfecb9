#include "graph/interpreter.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/error.h"
#include "base/faults.h"
#include "index/messages.h"

namespace sessile::graph {
namespace {

using Sizes = std::vector<int64_t>;
using Point = std::array<int64_t, kLargestRank>;

/// The most nodes that reading one element of an unstored value may visit. It bounds recursion.
constexpr int kLargestReadCost = 32;

/// Calls `body` with each value of the coordinates from axis `first` on, in row-major order.
template <typename Body>
void for_each_point(const Sizes& shape, size_t first, Point& point, const Body& body) {
  for (size_t axis = first; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return;
    point[axis] = 0;
  }
  while (true) {
    body();
    size_t axis = shape.size();
    while (axis > first && ++point[axis - 1] == shape[axis - 1]) point[--axis] = 0;
    if (axis == first) return;
  }
}

int64_t position_of(const Point& point, const Sizes& shape) {
  int64_t position = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    position = position * shape[axis] + point[axis];
  return position;
}

/// A running reduction.
class Accumulator {
 public:
  Accumulator(Operation operation, ElementType type)
      : operation_(operation),
        type_(type),
        total_(identity_of(operation, is_float(type) ? ElementType::float64 : type)) {}

  void add(const Literal& term) {
    total_ = apply(operation_, total_.type, std::array{total_, converted(term, total_.type)});
  }
  Literal result() const { return converted(total_, type_); }

 private:
  static Literal converted(const Literal& value, ElementType type) {
    return value.type == type ? value : Literal::from_double(type, value.as_double());
  }

  Operation operation_;
  ElementType type_;
  Literal total_;
};

class Symbols {
 public:
  std::span<const int64_t> values() const { return values_; }

  bool knows(const Expr& expression) const {
    bool known = true;
    visit_atoms(expression, [&](const Atom& atom) {
      if (atom->kind == AtomKind::symbol && !known_.contains(atom->number)) known = false;
    });
    return known;
  }

  int64_t value_of(const Expr& expression) const {
    ensure(knows(expression), "a symbol is used before it is defined");
    return evaluate(expression, values_);
  }

  void define(const AtomNode& symbol, int64_t value) {
    if (value < symbol.interval.lower || value > symbol.interval.upper) {
      fail("the size {} is {}, outside [{}, {}]", symbol.name, value, symbol.interval.lower,
           symbol.interval.upper);
    }
    values_.resize(std::max<size_t>(values_.size(), symbol.number + 1));
    values_[symbol.number] = value;
    known_.insert(symbol.number);
  }

  /// Defines the symbols that the types leave open, and checks the tensors against the types.
  void match(const std::vector<TensorType>& types, const std::vector<Tensor>& tensors) {
    if (types.size() != tensors.size()) {
      fail("expected {} tensors, but found {}", types.size(), tensors.size());
    }
    const auto expect = [&](bool holds, size_t position) {
      if (holds) return;
      const Tensor& found = tensors[position];
      fail("expected {}{}, but found {}{}", name_of(types[position].element),
           to_string(types[position].shape), name_of(found.type),
           to_string(Shape(found.shape.begin(), found.shape.end())));
    };
    for (size_t position = 0; position < types.size(); ++position) {
      const Shape& shape = types[position].shape;
      const Tensor& tensor = tensors[position];
      expect(tensor.type == types[position].element && tensor.shape.size() == shape.size(),
             position);
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        const AtomNode* atom = shape[axis].atom();
        if (atom != nullptr && atom->kind == AtomKind::symbol && !known_.contains(atom->number)) {
          define(*atom, tensor.shape[axis]);
        }
      }
    }
    for (size_t position = 0; position < types.size(); ++position) {
      expect(sizes_of(types[position].shape) == tensors[position].shape, position);
    }
  }

  Sizes sizes_of(const Shape& shape) const {
    Sizes sizes;
    for (const Expr& extent : shape) sizes.push_back(value_of(extent));
    return sizes;
  }

 private:
  std::vector<int64_t> values_;
  std::set<int> known_;
};

class Interpreter {
 public:
  Interpreter(const Graph& graph, Symbols symbols) : graph_(graph), symbols_(std::move(symbols)) {}

  std::vector<Tensor> run(const std::vector<Tensor>& inputs) {
    std::vector<TensorType> types;
    for (const NodeId parameter : graph_.parameters()) types.push_back(graph_[parameter].type);
    symbols_.match(types, inputs);
    check_requirements();
    for (size_t position = 0; position < inputs.size(); ++position) {
      values_[graph_.parameters()[position]].tensor = inputs[position];
    }
    std::vector<NodeId> roots;
    for (const Output& output : graph_.outputs()) roots.push_back(output.node);
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (defines_symbols(graph_[id])) roots.push_back(id);
    }
    compute_all(roots);
    std::vector<Tensor> outputs;
    for (const Output& output : graph_.outputs()) outputs.push_back(stored(output.node));
    return outputs;
  }

  Tensor constant(NodeId node) {
    compute_all({node});
    return stored(node);
  }

 private:
  /// A node's elements are either in `tensor`, or computed whenever they are read.
  struct Value {
    Tensor tensor;
    bool is_stored = true;
    int read_cost = 1;
    int64_t largest_source = 0;
    std::vector<const Value*> inputs;
    const Node* node = nullptr;
    std::vector<Tensor> results;
  };

  static bool defines_symbols(const Node& node) {
    return node.as<Extent>() != nullptr || node.as<If>() != nullptr || node.as<While>() != nullptr;
  }

  void check_requirements() const {
    for (const auto& [condition, message] : graph_.requirements()) {
      if (symbols_.knows(condition) && symbols_.value_of(condition) < 0) throw Error(message);
    }
  }

  void compute_all(std::vector<NodeId> pending) {
    std::set<NodeId> needed;
    while (!pending.empty()) {
      const NodeId id = pending.back();
      pending.pop_back();
      if (!needed.insert(id).second) continue;
      pending.insert(pending.end(), graph_[id].inputs.begin(), graph_[id].inputs.end());
    }
    for (const NodeId id : needed) {
      const Node& node = graph_[id];
      Value& value = values_[id];
      value.node = &node;
      for (const NodeId input : node.inputs) value.inputs.push_back(&values_.at(input));
      std::visit([&](const auto& primitive) { compute(primitive, value); }, node.primitive);
      if (defines_symbols(node)) check_requirements();
    }
  }

  static void compute(const Parameter& /*parameter*/, Value& value) {
    ensure(value.tensor.type == value.node->type.element &&
               value.tensor.shape.size() == value.node->type.shape.size() &&
               (value.tensor.data || value.tensor.size() == 0),
           "a constant depends on a parameter");
  }
  static void compute(const Constant& constant, Value& value) { value.tensor = constant.value; }
  static void compute(const Result& result, Value& value) {
    value.tensor = value.inputs[0]->results[result.position];
  }
  void compute(const Index& /*index*/, Value& value) { defer_or_store(value); }
  void compute(const View& /*view*/, Value& value) { defer_or_store(value); }
  void compute(const Map& map, Value& value) {
    defer_or_store(value);
    // Every index is checked, whether or not it is read.
    if (map.operation == Operation::checked_index) store(value);
  }

  void compute(const Reduce& reduce, Value& value) {
    const Value& input = *value.inputs[0];
    value.tensor = zeros(value.node->type);
    Point point{};
    int64_t position = 0;
    for_each_point(value.tensor.shape, 0, point, [&] {
      Accumulator total(reduce.operation, value.tensor.type);
      for_each_point(input.tensor.shape, value.tensor.shape.size(), point,
                     [&] { total.add(read(input, point)); });
      value.tensor.set(position++, total.result());
    });
  }

  void compute(const Scan& scan, Value& value) {
    value.tensor = zeros(value.node->type);
    const Sizes& shape = value.tensor.shape;
    const Sizes rows(shape.begin(), shape.end() - 1);
    Point point{};
    int64_t position = 0;
    for_each_point(rows, 0, point, [&] {
      Accumulator total(scan.operation, value.tensor.type);
      for_each_point(shape, rows.size(), point, [&] {
        total.add(read(*value.inputs[0], point));
        value.tensor.set(position++, total.result());
      });
    });
  }

  void compute(const Scatter& scatter, Value& value) {
    Tensor& tensor = value.tensor;
    tensor = copy_of(*value.inputs[0]);
    const Value& updates = *value.inputs[1];
    Point point{};
    for_each_point(updates.tensor.shape, 0, point, [&] {
      const int64_t position =
          position_of(locate(scatter.coordinates, value, point, tensor.shape), tensor.shape);
      if (scatter.is_masked && read(*value.inputs[2], point).as_integer() == 0) return;
      Literal update = read(updates, point);
      if (scatter.combiner) {
        update = apply(*scatter.combiner, tensor.type, std::array{tensor.get(position), update});
      }
      tensor.set(position, update);
    });
  }

  void compute(const Extent& extent, Value& value) {
    symbols_.define(*extent.symbol.atom(),
                    is_message(extent.symbol) ? 0 : read(*value.inputs[0], {}).as_integer());
  }

  void compute(const If& branch, Value& value) {
    const bool condition = read(*value.inputs[0], {}).bits != 0;
    const Graph& side = condition ? *branch.then_graph : *branch.else_graph;
    value.results = Interpreter(side, symbols_).run(arguments(*value.node));
    symbols_.match(branch.results, value.results);
  }

  void compute(const While& loop, Value& value) {
    const int64_t limit = read(*value.inputs[0], {}).as_integer();
    std::vector<Tensor> state = arguments(*value.node);
    bool goes_on = state[0].get(0).bits != 0;
    std::vector<std::vector<Tensor>> stacks(loop.results.size());
    for (int64_t trip = 0; goes_on && trip < limit; ++trip) {
      state[0] = Tensor::scalar(Literal::from_integer(ElementType::int64, trip));
      const std::vector<Tensor> given = Interpreter(*loop.body, symbols_).run(state);
      goes_on = given[0].get(0).bits != 0;
      std::copy_n(given.begin() + 1, loop.carried, state.begin() + 1);
      for (size_t position = loop.carried; position < stacks.size(); ++position) {
        stacks[position].push_back(given[position + 1]);
      }
    }
    value.results.assign(state.begin() + 1, state.begin() + 1 + loop.carried);
    for (size_t position = loop.carried; position < stacks.size(); ++position) {
      value.results.push_back(stack(stacks[position], loop.results[position]));
    }
    symbols_.match(loop.results, value.results);
  }

  Tensor stack(const std::vector<Tensor>& slices, const TensorType& type) const {
    Sizes shape{std::ssize(slices)};
    for (size_t axis = 1; axis < type.shape.size(); ++axis) {
      if (!slices.empty()) {
        shape.push_back(slices[0].shape[axis - 1]);
      } else {
        shape.push_back(symbols_.knows(type.shape[axis]) ? symbols_.value_of(type.shape[axis]) : 0);
      }
    }
    Tensor result = Tensor::zeros(type.element, shape);
    int64_t position = 0;
    for (const Tensor& slice : slices) {
      if (slice.shape != slices[0].shape) fail("a loop stacks values of different shapes");
      for (int64_t element = 0; element < slice.size(); ++element) {
        result.set(position++, slice.get(element));
      }
    }
    return result;
  }

  /// All the inputs but the first.
  std::vector<Tensor> arguments(const Node& node) {
    std::vector<Tensor> tensors;
    for (size_t position = 1; position < node.inputs.size(); ++position) {
      tensors.push_back(stored(node.inputs[position]));
    }
    return tensors;
  }

  /// Stores a value unless it is larger than all that it reads, as the terms of a product are.
  void defer_or_store(Value& value) const {
    value.tensor = {value.node->type.element, symbols_.sizes_of(value.node->type.shape), nullptr};
    value.is_stored = false;
    for (const Value* input : value.inputs) {
      value.read_cost += input->is_stored ? 1 : input->read_cost;
      value.largest_source = std::max(
          value.largest_source, input->is_stored ? input->tensor.size() : input->largest_source);
    }
    double size = 1;
    for (const int64_t extent : value.tensor.shape) {
      if (extent < 0) fail("a tensor has the negative dimension {}", extent);
      size *= static_cast<double>(extent);
    }
    if (size <= static_cast<double>(value.largest_source) || value.read_cost > kLargestReadCost) {
      store(value);
    }
  }

  void store(Value& value) const {
    if (value.is_stored) return;
    value.tensor = copy_of(value);
    value.is_stored = true;
  }

  const Tensor& stored(NodeId node) {
    Value& value = values_.at(node);
    store(value);
    return value.tensor;
  }

  Tensor zeros(const TensorType& type) const {
    return Tensor::zeros(type.element, symbols_.sizes_of(type.shape));
  }

  Tensor copy_of(const Value& value) const {
    Tensor tensor = Tensor::zeros(value.tensor.type, value.tensor.shape);
    Point point{};
    int64_t position = 0;
    for_each_point(tensor.shape, 0, point, [&] { tensor.set(position++, read(value, point)); });
    return tensor;
  }

  Literal read(const Value& value, const Point& point) const {
    if (value.is_stored) return value.tensor.get(position_of(point, value.tensor.shape));
    if (const auto* view = value.node->as<View>()) {
      const Piece& piece = *std::ranges::find_if(view->map, [&](const Piece& candidate) {
        return std::ranges::all_of(candidate.guard, [&](const Expr& condition) {
          return index_at(condition, value, point) >= 0;
        });
      });
      const Value& source = *value.inputs[piece.source];
      return read(source, locate(piece.coordinates, value, point, source.tensor.shape));
    }
    if (const auto* index = value.node->as<Index>()) {
      return Literal::from_integer(ElementType::int64, index_at(index->value, value, point));
    }
    const Operation operation = value.node->as<Map>()->operation;
    std::array<Literal, 3> operands;
    for (size_t position = 0; position < value.inputs.size(); ++position) {
      operands[position] = read(*value.inputs[position], point);
    }
    if (operation == Operation::checked_index) {
      const int64_t index = operands[0].as_integer();
      const int64_t extent = operands[1].as_integer();
      if (index >= extent || index < -extent) throw Error(describe_fault(index, extent));
    }
    return apply(operation, value.tensor.type, std::span(operands).first(value.inputs.size()));
  }

  int64_t index_at(const Expr& expression, const Value& value, const Point& point) const {
    return evaluate(
        expression, symbols_.values(), point, [this, &value](int table, int64_t position) {
          const Value& source = *value.inputs[table];
          ensure(position >= 0 && position < source.tensor.size(), "a lookup is outside its table");
          Point entry{};
          for (size_t axis = source.tensor.shape.size(); axis-- > 0;) {
            entry[axis] = position % source.tensor.shape[axis];
            position /= source.tensor.shape[axis];
          }
          return read(source, entry).as_integer();
        });
  }

  Point locate(const Coordinates& coordinates, const Value& value, const Point& point,
               const Sizes& bounds) const {
    Point located{};
    for (size_t axis = 0; axis < bounds.size(); ++axis) {
      located[axis] = index_at(coordinates[axis], value, point);
      if (located[axis] >= 0 && located[axis] < bounds[axis]) continue;
      throw InternalError(fmt::format("coordinate {} of {} is {}, outside [0, {}), in {}", axis,
                                      to_string(coordinates), located[axis], bounds[axis],
                                      value.node->origin));
    }
    return located;
  }

  const Graph& graph_;
  Symbols symbols_;
  std::map<NodeId, Value> values_;
};

}  // namespace

std::vector<Tensor> interpret(const Graph& graph, const std::vector<Tensor>& inputs) {
  return Interpreter(graph, {}).run(inputs);
}

Tensor interpret_constant(const Graph& graph, NodeId node) {
  return Interpreter(graph, {}).constant(node);
}

}  // namespace sessile::graph
