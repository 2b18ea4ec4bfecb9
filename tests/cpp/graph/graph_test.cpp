#include "graph/graph.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "graph/interpreter.h"
#include "graph/printer.h"
#include "graph/verify.h"

namespace sessile::graph {
namespace {

using enum ElementType;
using Numbers = std::vector<double>;

Tensor tensor(ElementType type, std::vector<int64_t> shape, const Numbers& numbers) {
  Tensor result = Tensor::zeros(type, std::move(shape));
  for (int64_t position = 0; position < result.size(); ++position) {
    result.set(position, Literal::from_double(type, numbers[position]));
  }
  return result;
}

Numbers numbers_of(const Tensor& tensor) {
  Numbers numbers(tensor.size());
  for (int64_t position = 0; position < tensor.size(); ++position) {
    numbers[position] = tensor.get(position).as_double();
  }
  return numbers;
}

double binary(Operation operation, ElementType type, double left, double right) {
  const std::array operands{Literal::from_double(type, left), Literal::from_double(type, right)};
  return apply(operation, type, operands).as_double();
}

TEST(Literal, NarrowFloatsRoundTripAndRoundToEven) {
  for (const ElementType type : {float16, bfloat16}) {
    for (uint64_t bits = 0; bits < 0x10000; ++bits) {
      const double value = Literal{type, bits}.as_double();
      if (std::isnan(value)) continue;
      ASSERT_EQ(Literal::from_double(type, value).bits, bits);
      const double next = Literal{type, bits + 1}.as_double();
      if (!std::isfinite(next)) continue;
      ASSERT_EQ(Literal::from_double(type, (value + next) / 2).bits, bits + bits % 2);
    }
  }
  EXPECT_EQ(Literal::from_double(float16, 1).bits, 0x3c00);
  EXPECT_EQ(Literal::from_double(float16, 65520).bits, 0x7c00);
}

TEST(Operation, EdgeCasesAreDefined) {
  const double nan = std::numeric_limits<double>::quiet_NaN();
  EXPECT_EQ(Literal::from_double(int8, 300).as_integer(), 127);
  EXPECT_EQ(Literal::from_double(uint8, -3).as_integer(), 0);
  EXPECT_EQ(Literal::from_double(int32, nan).as_integer(), 0);
  EXPECT_EQ(Literal::from_integer(int8, 300).as_integer(), 44);
  EXPECT_EQ(binary(Operation::divide, int32, -7, 2), -3);
  EXPECT_EQ(binary(Operation::divide, int32, 7, 0), 0);
  EXPECT_EQ(binary(Operation::divide, int64, -0x1p63, -1), -0x1p63);
  EXPECT_EQ(binary(Operation::remainder, int32, -7, 2), -1);
  EXPECT_EQ(binary(Operation::shift_left, int8, 1, 8), 0);
  EXPECT_EQ(binary(Operation::shift_right, int8, -5, -1), -1);
  EXPECT_TRUE(std::isnan(binary(Operation::maximum, float32, nan, 1)));
  EXPECT_TRUE(std::isnan(binary(Operation::minimum, float32, 1, nan)));
}

TEST(Graph, SharesEqualNodesAndDropsIdentities) {
  Graph graph;
  const Shape shape{2, 3};
  const NodeId x = graph.parameter("x", {float32, shape});
  EXPECT_NE(graph.parameter("x", {float32, shape}), x);
  const NodeId negated = graph.map(Operation::negate, {x});
  EXPECT_EQ(graph.map(Operation::negate, {x}), negated);
  EXPECT_NE(graph.map(Operation::absolute, {x}), negated);
  EXPECT_EQ(graph.view(shape, {{{}, 0, axis_variables(shape)}}, {x}), x);
  EXPECT_EQ(graph.convert(Operation::cast, x, float32), x);
  const NodeId two = graph.constant(tensor(float32, {}, {2}));
  const NodeId four = graph.constant(tensor(float32, {}, {4}));
  EXPECT_EQ(graph.map(Operation::add, {two, two}), four);
  EXPECT_NE(to_string(graph).find("%2: float32[2, 3] = negate(%0)"), std::string::npos);
}

TEST(Graph, RefusesWhatIsMalformedOrPastTheLimits) {
  Graph graph;
  const NodeId x = graph.parameter("x", {float32, {2}});
  const NodeId y = graph.parameter("y", {float32, {3}});
  EXPECT_THROW(graph.map(Operation::add, {x, y}), InternalError);
  EXPECT_THROW(graph.map(Operation::bitwise_not, {x}), InternalError);
  EXPECT_THROW(graph.parameter("deep", {float32, Shape(kLargestRank + 1, 1)}), Error);
  EXPECT_THROW(graph.parameter("huge", {float32, Shape(3, int64_t{1} << 30)}), Error);
  EXPECT_THROW(graph.require(-1, "never"), Error);
  graph.index({Expr::symbol(0, "undefined")}, 0);
  EXPECT_THROW(verify(graph), InternalError);
}

TEST(Interpreter, MultipliesMatricesOfOpenSize) {
  Graph graph;
  const Expr rows = Expr::symbol(0, "rows");
  const Shape shape{rows, 2, 2};
  const Coordinates axes = axis_variables(shape);
  const NodeId left = graph.view(shape, {{{}, 0, {axes[0], axes[2]}}},
                                 {graph.parameter("x", {float32, {rows, 2}})});
  const NodeId right = graph.view(shape, {{{}, 0, {axes[2], axes[1]}}},
                                  {graph.constant(tensor(float32, {2, 2}, {1, 2, 3, 4}))});
  graph.output("y", graph.reduce(Operation::add, graph.map(Operation::multiply, {left, right}), 1));
  EXPECT_EQ(numbers_of(interpret(graph, {tensor(float32, {2, 2}, {1, 0, 5, 6})})[0]),
            (Numbers{1, 2, 23, 34}));
  EXPECT_THROW(interpret(graph, {tensor(float32, {1, 3}, {1, 2, 3})}), Error);
}

TEST(Interpreter, ScattersInOrderAndChecksIndices) {
  Graph graph;
  const NodeId table = graph.map(Operation::checked_index,
                                 {graph.parameter("at", {int64, {3}}), graph.index({3}, 4)});
  const Coordinates at{Expr::lookup(2, Expr::variable(0, 3), 4)};
  const std::vector inputs{graph.constant(tensor(int32, {4}, {1, 1, 1, 1})),
                           graph.constant(tensor(int32, {3}, {5, 6, 7})), table};
  graph.output("last", graph.scatter({at, std::nullopt}, inputs));
  graph.output("sums", graph.scan(Operation::add, graph.scatter({at, Operation::add}, inputs)));
  const auto outputs = interpret(graph, {tensor(int64, {3}, {3, 0, -1})});
  EXPECT_EQ(numbers_of(outputs[0]), (Numbers{6, 1, 1, 7}));
  EXPECT_EQ(numbers_of(outputs[1]), (Numbers{7, 8, 9, 22}));
  EXPECT_THROW(interpret(graph, {tensor(int64, {3}, {0, 4, 0})}), Error);
}

TEST(Interpreter, LoopsCarryAndStack) {
  const TensorType number{int64, {}};
  auto body = std::make_shared<Graph>();
  const NodeId trip = body->parameter("trip", number);
  const NodeId sum = body->map(Operation::add, {trip, body->parameter("sum", number)});
  body->output("goes on", body->map(Operation::less, {sum, body->index({}, 5)}));
  body->output("sum", sum);
  body->output("stacked", sum);
  Graph graph;
  const auto results = graph.repeat({body, 1, {number, {int64, {Expr::symbol(0, "trips")}}}},
                                    {graph.parameter("limit", number),
                                     graph.constant(tensor(boolean, {}, {1})), graph.index({}, 0)});
  graph.output("stack", results[1]);
  verify(graph);
  EXPECT_EQ(numbers_of(interpret(graph, {tensor(int64, {}, {100})})[0]), (Numbers{0, 1, 3, 6}));
  EXPECT_EQ(interpret(graph, {tensor(int64, {}, {0})})[0].size(), 0);
}

TEST(Interpreter, LongChainsDoNotRecurse) {
  Graph graph;
  NodeId node = graph.index({3}, Expr::variable(0, 3));
  for (int step = 0; step < 50'001; ++step) node = graph.map(Operation::negate, {node});
  EXPECT_EQ(numbers_of(interpret_constant(graph, node)), (Numbers{0, -1, -2}));
}

}  // namespace
}  // namespace sessile::graph
