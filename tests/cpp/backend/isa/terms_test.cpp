// Every rule by which the accelerators' compiler rewrites an element, against the interpreter.

#include "backend/isa/compiler/select/terms.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>

#include "graph/interpreter.h"
#include "graph/printer.h"

namespace sessile::isa {
namespace {

using enum ElementType;
using enum Operation;

constexpr int64_t kSize = 6;
constexpr int kVariable = kFirstReducedVariable;
constexpr double kNumbers[] = {0,    1,    -1,  2,     0.5,   -0.0,     0.25,      3,   127,
                               -128, 255,  256, 257,   0.1,   127.5,    -128.5,    1e4, 65504,
                               3e9,  -3e9, -7,  32767, 1e-40, INFINITY, -INFINITY, NAN};

class RandomTerms {
 public:
  explicit RandomTerms(int seed) : random_(seed) {
    for (int count = 0; count < 2; ++count) {
      Tensor& input = inputs.emplace_back(Tensor::zeros(type(), {kSize, kSize}));
      for (int64_t position = 0; position < input.size(); ++position)
        input.set(position, Literal::from_double(input.type, pick(kNumbers)));
      nodes.push_back(graph.parameter(std::to_string(count), {input.type, shape_}));
    }
    for (int count = 0; count < 12; ++count) nodes.push_back(next(nodes.back()));
    for (NodeId id = 0; id < graph.size(); ++id) graph.output(std::to_string(id), id);
  }

  graph::Graph graph;
  std::vector<Tensor> inputs;
  std::vector<NodeId> nodes;

 private:
  template <typename Item, size_t kCount>
  Item pick(const Item (&items)[kCount]) {
    return items[random_() % kCount];
  }

  ElementType type() {
    return pick(
        {int8, int8, uint8, int16, int32, int32, int64, float16, bfloat16, float32, float32});
  }

  NodeId filled(ElementType element, double value) {
    const NodeId scalar = graph.constant(Tensor::scalar(Literal::from_double(element, value)));
    return graph.view(shape_, {{{}, 0, {}}}, {scalar});
  }

  NodeId next(NodeId last) {
    const ElementType element = graph[last].type.element;
    const Coordinates at = axis_variables(shape_);
    const NodeId other =
        random_() % 3 == 0
            ? graph.convert(cast, nodes[random_() % nodes.size()], element)
            : filled(element, random_() % 3 == 0 ? pick({0.0, 1.0}) : pick(kNumbers));
    const std::vector operands =
        random_() % 4 == 0 ? std::vector{other, last} : std::vector{last, other};
    switch (random_() % 10) {
      case 0:
        return graph.view(
            shape_, {{{}, 0, pick({Coordinates{at[1], at[0]}, Coordinates{at[0], 2}})}}, {last});
      case 1:
        return graph.map(pick({add, subtract, multiply, multiply, divide}), operands);
      case 2:
        if (is_float(element))
          return graph.map(pick({Operation::round, Operation::floor, ceiling, exponential}),
                           {last});
        return graph.map(pick({shift_left, shift_right, bitwise_or, bitwise_xor}), operands);
      case 3:
        if (is_narrow_float(element) || random_() % 2 == 0)
          return graph.map(Operation::select, {filled(boolean, pick({0.0, 1.0})), last, other});
        return graph.view(
            shape_, {{{}, 0, {at[0]}}},
            {graph.reduce(is_float(element) ? Operation::maximum : pick({add, Operation::minimum}),
                          last, 1)});
      case 4:
      case 5:
        return graph.map(pick({Operation::minimum, Operation::maximum}), operands);
      default:
        return graph.convert(cast, last, type());
    }
  }

  std::mt19937 random_;
  Shape shape_ = {kSize, kSize};
};

class Evaluator {
 public:
  Evaluator(const Terms& terms, std::vector<Tensor> values)
      : terms_(terms), values_(std::move(values)) {}

  Literal of(const Element& element) const {
    if (element.role == Element::Role::constant) return element.literal;
    for (const Expr& condition : element.real) {
      if (evaluate(condition, {}, point) < 0) return {terms_.type_of(element), 0};
    }
    const Expr position = flatten(element.at, terms_.graph()[element.node].type.shape);
    return values_[element.node].get(evaluate(position, {}, point));
  }

  Literal of(const Form& form, ElementType type) {
    const auto call = [](Operation operation, ElementType result, std::vector<Literal> operands) {
      return apply(operation, result, std::span<const Literal>(operands));
    };
    if (form.kind == Form::Kind::reduce) {
      Literal total = identity_of(form.operation, type);
      for (point[kVariable] = 0; point[kVariable] < form.extent; ++point[kVariable])
        total = call(form.operation, type, {total, of(form.operands[0])});
      return total;
    }
    std::vector<Literal> operands;
    for (const Element& operand : form.operands) operands.push_back(of(operand));
    if (form.kind == Form::Kind::map) return call(form.operation, type, operands);
    return Literal::from_double(type,
                                std::clamp(operands[0].as_double(), form.lowest, form.highest));
  }

  std::vector<int64_t> point = std::vector<int64_t>(kVariable + 1);

 private:
  const Terms& terms_;
  std::vector<Tensor> values_;
};

/// The signs of zeros and NaNs are unspecified.
bool is_same(const Literal& left, const Literal& right) {
  const double number = left.as_double();
  return left == right ||
         (left.type == right.type && is_float(left.type) &&
          (std::isnan(number) ? std::isnan(right.as_double()) : number == right.as_double()));
}

TEST(Terms, EveryRewriteKeepsTheValue) {
  std::map<std::string, int> fired;
  for (int seed = 0; seed < 4000; ++seed) {
    const RandomTerms program(seed);
    const Terms terms(program.graph);
    Evaluator evaluator(terms, graph::interpret(program.graph, program.inputs));
    const Coordinates at = axis_variables({kSize, kSize});
    for (const NodeId node : program.nodes) {
      const Element element{node, at, seed % 3 == 0 ? Guard{3 - at[seed % 2]} : Guard{}};
      const Element resolved = terms.resolve(element);
      const std::vector<Form> forms = terms.open(resolved, kVariable);
      const auto* map = program.graph[node].as<graph::Map>();
      if (map != nullptr && terms.skip(element)) ++fired[std::string(name_of(map->operation))];
      for (size_t position = 0; position < forms.size(); ++position) {
        const Form& form = forms[position];
        if (form.kind == Form::Kind::map && position > 0)
          ++fired["another " + std::string(name_of(forms[0].operation))];
        if (form.kind != Form::Kind::map)
          ++fired[form.kind == Form::Kind::clamp ? "clamp" : "reduce"];
      }
      for (int64_t position = 0; position < kSize * kSize; ++position) {
        evaluator.point[0] = position / kSize;
        evaluator.point[1] = position % kSize;
        const Literal expected = evaluator.of(element);
        bool agrees = is_same(evaluator.of(resolved), expected);
        for (const Form& form : forms)
          agrees = agrees && is_same(evaluator.of(form, expected.type), expected);
        ASSERT_TRUE(agrees) << "seed " << seed << ", node " << node << ", element " << position
                            << " is " << to_string(expected) << "\n"
                            << to_string(program.graph);
      }
    }
  }
  for (const char* rule :
       {"add", "subtract", "multiply", "divide", "shift_left", "shift_right", "bitwise_or",
        "bitwise_xor", "select", "round", "floor", "ceiling", "cast", "minimum", "maximum", "clamp",
        "reduce", "another cast", "another divide"})
    EXPECT_GT(fired[rule], 0) << rule;
}

}  // namespace
}  // namespace sessile::isa
