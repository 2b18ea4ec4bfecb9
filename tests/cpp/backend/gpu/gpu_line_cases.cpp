#include "backend/gpu/gpu_line_cases.h"

#include <fmt/format.h>

namespace sessile::testing {
namespace {

using enum ElementType;

/// Whole numbers from `least` on, of which there are `count`. Their sums are exact.
Tensor whole_numbers(ElementType type, std::vector<int64_t> shape, int64_t least, int64_t count) {
  Tensor tensor = Tensor::zeros(type, std::move(shape));
  for (int64_t position = 0; position < tensor.size(); ++position) {
    const int64_t number = least + (position * position * 31 + position / 3) % count;
    tensor.set(position, Literal::from_double(type, static_cast<double>(number)));
  }
  return tensor;
}

Case scan_case(Operation operation, ElementType type, int64_t lines, int64_t length,
               bool is_transposed) {
  Case result{{}, fmt::format("scan of {} by {}", lines, length)};
  graph::Graph& graph = result.graph;
  std::vector<int64_t> stored{lines, length};
  Coordinates at = axis_variables({lines, length});
  if (is_transposed) {
    std::swap(stored[0], stored[1]);
    std::swap(at[0], at[1]);
  }
  result.runs = {{whole_numbers(type, stored, -400, 997)}};
  const graph::NodeId x = graph.parameter("x", {type, {stored[0], stored[1]}});
  graph.output("y", graph.scan(operation, graph.view({lines, length}, {{{}, 0, at}}, {x})));
  return result;
}

/// Many updates meet at each place. Each row has one index, or one for each element.
Case scatter_case(std::optional<Operation> combiner, int64_t width, bool indexes_elements) {
  constexpr int64_t kUpdates = 700;
  constexpr int64_t kRows = 53;
  Case result{{}, fmt::format("scatter of width {}", width)};
  graph::Graph& graph = result.graph;
  const int64_t indices = indexes_elements ? kUpdates * width : kUpdates;
  result.runs = {{random_tensor(float32, {kRows, width}, 1),
                  random_tensor(float32, {kUpdates, width}, 1),
                  whole_numbers(int64, {indices}, -kRows, 2 * kRows)}};
  const graph::NodeId base = graph.parameter("base", {float32, {kRows, width}});
  const graph::NodeId updates = graph.parameter("updates", {float32, {kUpdates, width}});
  const graph::NodeId given = graph.parameter("at", {int64, {indices}});
  const graph::NodeId table =
      graph.map(Operation::checked_index, {given, graph.index({indices}, kRows)});
  const Coordinates at = axis_variables({kUpdates, width});
  const Expr row = Expr::lookup(2, indexes_elements ? at[0] * width + at[1] : at[0], kRows);
  graph.output("y", graph.scatter({{row, at[1]}, combiner}, {base, updates, table}));
  return result;
}

/// A copy, and reductions whose blocks differ in size. One of them has an open extent.
Case independent_case() {
  Case result{{}, "independent kernels"};
  graph::Graph& graph = result.graph;
  const Expr rows = Expr::symbol(0, "rows");
  const graph::NodeId row = graph.parameter("row", {float32, {3000}});
  const graph::NodeId table = graph.parameter("table", {float32, {rows, 40}});
  const graph::NodeId most =
      graph.view({3000}, {{{}, 0, {}}}, {graph.reduce(Operation::maximum, row, 1)});
  graph.output("below", graph.map(Operation::subtract, {row, most}));
  const Coordinates at = axis_variables({40, rows});
  const graph::NodeId turned = graph.view({40, rows}, {{{}, 0, {at[1], at[0]}}}, {table});
  graph.output("sums", graph.reduce(Operation::add, turned, 1));
  graph.output("turned", turned);
  for (const int64_t count : {0, 1, 77})
    result.runs.push_back(
        {random_tensor(float32, {3000}, 1), whole_numbers(float32, {count, 40}, -9, 19)});
  return result;
}

/// The weights are stored with their columns contiguous, as exporters write them.
Case one_row_case() {
  Case result{{}, "one row by weights"};
  graph::Graph& graph = result.graph;
  const Shape shape{24, 8192};
  const Coordinates at = axis_variables(shape);
  const auto wide = [&](graph::NodeId node, const Coordinates& place) {
    return graph.view(shape, {{{}, 0, place}}, {graph.convert(Operation::cast, node, float32)});
  };
  const graph::NodeId x = wide(graph.parameter("x", {bfloat16, {8192}}), {at[1]});
  const graph::NodeId weights =
      wide(graph.constant(whole_numbers(bfloat16, {8192, 24}, -9, 19)), {at[1], at[0]});
  graph.output("y", graph.reduce(Operation::add, graph.map(Operation::multiply, {x, weights}), 1));
  result.runs = {{whole_numbers(bfloat16, {8192}, -5, 11)}};
  return result;
}

}  // namespace

std::vector<Case> one_launch_cases() { return {independent_case(), one_row_case()}; }

std::vector<Case> long_line_cases() {
  return {scan_case(Operation::add, float32, 1, 16'513, false),
          scan_case(Operation::add, int64, 3, 1024, false),
          scan_case(Operation::maximum, int32, 8, 777, true),
          scatter_case(std::nullopt, 1, false),
          scatter_case(std::nullopt, 6, true),
          scatter_case(Operation::add, 8, false)};
}

}  // namespace sessile::testing
