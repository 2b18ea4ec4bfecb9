#include "backend/gpu/gpu_cases.h"

#include <fmt/format.h>

#include <cmath>
#include <random>

#include "backend/gpu/gpu_line_cases.h"
#include "support/random_movement.h"

namespace sessile::testing {

using enum ElementType;

/// With few processors, small graphs get the schedules of large ones.
std::vector<Case> random_cases(uint64_t count, int64_t budget) {
  std::vector<Case> cases;
  for (const uint64_t seed : test_seeds(count)) {
    gpu::Target target = gpu::typical_target(seed % 2 == 0 ? 90 : 86);
    if (seed % 3 != 0) target.processors = 1;
    cases.push_back({random_graph(seed, budget), fmt::format("seed {}", seed), target});
  }
  return cases;
}

std::vector<Case> movement_cases(uint64_t count) {
  std::vector<Case> cases;
  for (const uint64_t seed : test_seeds(count)) {
    cases.push_back({random_movement(seed), fmt::format("seed {}", seed), {86, 1, 99 << 10}});
  }
  return cases;
}

Tensor random_tensor(ElementType type, std::vector<int64_t> shape, double scale) {
  static std::mt19937 random;
  Tensor tensor = Tensor::zeros(type, std::move(shape));
  for (int64_t position = 0; position < tensor.size(); ++position) {
    tensor.set(position, Literal::from_double(
                             type, scale * (static_cast<double>(random() % 2001) / 1000 - 1)));
  }
  return tensor;
}

Case product_case(ElementType type, std::array<int64_t, 3> sizes, int transposes,
                  const gpu::Target& target) {
  Case result{{},
              fmt::format("{} {}x{}x{} transposes {} on sm_{}", name_of(type), sizes[0], sizes[1],
                          sizes[2], transposes, target.architecture),
              target};
  graph::Graph& graph = result.graph;
  const Shape shape(sizes.begin(), sizes.end());
  const Coordinates axes = axis_variables(shape);
  std::vector<Tensor>& inputs = result.runs.emplace_back();
  const auto operand = [&](int first, int second, bool is_transposed) {
    if (is_transposed) std::swap(first, second);
    Tensor& input = inputs.emplace_back(random_tensor(type, {sizes[first], sizes[second]}, 1));
    // TF32 holds every float16 exactly.
    for (int64_t position = 0; target.allows_tf32 && position < input.size(); ++position) {
      const Literal narrow = Literal::from_double(float16, input.get(position).as_double());
      input.set(position, Literal::from_double(type, narrow.as_double()));
    }
    const graph::NodeId stored =
        graph.parameter(fmt::format("x{}", inputs.size()), {type, {sizes[first], sizes[second]}});
    const graph::NodeId wide =
        graph.convert(Operation::cast, stored, is_narrow_float(type) ? float32 : type);
    return graph.view(shape, {{{}, 0, {axes[first], axes[second]}}}, {wide});
  };
  const graph::NodeId terms = graph.map(Operation::multiply, {operand(0, 2, transposes % 2 != 0),
                                                              operand(2, 1, transposes / 2 != 0)});
  graph.output("y", graph.reduce(Operation::add, terms, 1));
  return result;
}

/// Every unit and layout, with rings that wrap, tails on all sides, and split reductions.
std::vector<Case> product_cases() {
  const gpu::Target hopper{90, 1};
  const gpu::Target ampere{86, 1, 99 << 10};
  gpu::Target tf32 = ampere;
  tf32.allows_tf32 = true;
  std::vector<Case> cases;
  for (int transposes = 0; transposes < 4; ++transposes) {
    const ElementType narrow = transposes % 3 == 0 ? bfloat16 : float16;
    cases.push_back(product_case(narrow, {64, 72, 392}, transposes, hopper));
    cases.push_back(product_case(narrow, {40, 24, 456}, transposes, ampere));
    cases.push_back(product_case(float32, {72, 60, 84}, transposes, hopper));
    cases.push_back(product_case(float32, {44, 52, 172}, transposes, tf32));
  }
  cases.push_back(product_case(bfloat16, {128, 256, 72}, 0, hopper));
  cases.push_back(product_case(bfloat16, {128, 128, 72}, 3, ampere));
  cases.push_back(product_case(float16, {67, 69, 75}, 2, hopper));
  cases.push_back(product_case(bfloat16, {5, 64, 1024}, 2, {}));
  cases.push_back(product_case(float32, {3, 20, 1536}, 0, {}));
  cases.push_back(product_case(float32, {4, 32, 2051}, 0, {}));
  cases.push_back(product_case(float16, {4, 16, 4100}, 2, {}));
  cases.push_back(product_case(float32, {1, 3, 50021}, 2, {}));
  cases.push_back(product_case(bfloat16, {1, 64, 8192}, 0, {}));
  cases.push_back(product_case(float64, {33, 35, 150}, 1, ampere));
  return cases;
}

Case chain_case(ElementType type, const Expr& rows, const std::vector<int64_t>& widths) {
  Case result{{}, fmt::format("{} chain from {}", name_of(type), widths[0]), {86, 1, 99 << 10}};
  graph::Graph& graph = result.graph;
  // Small whole numbers and halves, so that no rounding depends on the order of a sum.
  const auto exact = [&](std::vector<int64_t> shape) {
    Tensor tensor = random_tensor(type, std::move(shape), 1.9);
    for (int64_t position = 0; position < tensor.size(); ++position) {
      tensor.set(position,
                 Literal::from_double(type, std::trunc(tensor.get(position).as_double()) / 2));
    }
    return tensor;
  };
  const auto wide_view = [&](graph::NodeId node, const Shape& shape, const Coordinates& at) {
    return graph.view(shape, {{{}, 0, at}}, {graph.convert(Operation::cast, node, float32)});
  };
  result.runs = {{exact({rows.constant().value_or(150), widths[0]})}};
  graph::NodeId value = graph.parameter("x", {type, {rows, widths[0]}});
  for (size_t link = 1; link < widths.size(); ++link) {
    const Shape shape{rows, widths[link], widths[link - 1]};
    const Coordinates axes = axis_variables(shape);
    const graph::NodeId weights = graph.constant(exact({widths[link], widths[link - 1]}));
    value = graph.map(Operation::multiply, {wide_view(value, shape, {axes[0], axes[2]}),
                                            wide_view(weights, shape, {axes[1], axes[2]})});
    const graph::NodeId bias =
        wide_view(graph.constant(exact({widths[link]})), {rows, widths[link]}, {axes[1]});
    value = graph.map(Operation::add, {graph.reduce(Operation::add, value, 1), bias});
    value = graph.convert(Operation::cast, graph.map(Operation::absolute, {value}), type);
  }
  graph.output("y", value);
  return result;
}

std::vector<Case> chain_cases() {
  Case tf32 = chain_case(float32, 200, {20, 24, 40});
  tf32.target.allows_tf32 = true;
  return {tf32,
          chain_case(float16, 140, {40, 48, 18, 64}),
          chain_case(bfloat16, 300, {16, 16, 16}),
          chain_case(float16, 130, {200, 24, 96, 10}),
          chain_case(bfloat16, 128, {32, 64, 128}),
          chain_case(float32, 140, {70, 40, 24, 64}),
          chain_case(float32, Expr::symbol(0, "rows"), {16, 32, 16})};
}

const std::vector<CaseGroup>& hardware_groups() {
  static const std::vector<CaseGroup> kGroups{
      {"products", product_cases},
      {"attention", attention_cases},
      {"fusion", chain_cases},
      {"lines", long_line_cases},
      {"launches", one_launch_cases},
      {"groups", group_product_cases},
      {"group_attention", group_attention_cases},
      {"skipping", skipping_cases},
      {"gradients", gradient_cases},
      {"pairs", [] { return random_pair_cases(24); }},
      {"encoded", encoded_cases},
      {"bytes", byte_cases},
      {"alternatives", alternative_cases},
      {"views", [] { return movement_cases(40); }},
      {"random", [] { return random_cases(100, 1'000'000); }}};
  return kGroups;
}

}  // namespace sessile::testing
