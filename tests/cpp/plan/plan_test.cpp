#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <iostream>
#include <numeric>

#include "base/error.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "plan/analysis/dependences.h"
#include "plan/cost/work.h"
#include "plan/passes.h"
#include "plan/views/opportunities.h"
#include "support/allocation_count.h"
#include "support/random_movement.h"

namespace sessile::plan {
namespace {

using ops::Value;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Network {
 public:
  Value input(const Shape& shape, ElementType type = ElementType::float32) {
    return {builder_, graph().parameter(fmt::format("x{}", graph().size()), {type, shape})};
  }
  Value weights(std::vector<int64_t> shape) {
    return {builder_, Tensor::zeros(ElementType::float32, std::move(shape))};
  }
  /// A product with new weights over the last axis.
  Value layer(const Value& value, int64_t width) {
    return ops::matrix_product(value, weights({*value.size(-1).constant(), width}));
  }
  /// Replaces a row that only a run knows.
  Value with_row(const Value& base, const Value& row) {
    return ops::scatter_points(base, input({1, 1}, ElementType::int64), row, std::nullopt);
  }
  void output(const Value& value) {
    graph().output(fmt::format("y{}", graph().outputs().size()), value.node());
  }
  /// Adds a part to an output that concatenates them all.
  void gather(const Value& value) { parts_.push_back(value); }
  graph::Graph& graph() { return builder_.graph(); }

  Plan plan(const Options& options = {}) {
    if (!parts_.empty()) output(ops::concatenate(std::exchange(parts_, {}), 0));
    Plan result = make_plan(graph(), options);
    verify(result);
    return result;
  }

 private:
  ops::Builder builder_;
  std::vector<Value> parts_;
};

std::vector<std::string> copy_reasons(const Plan& plan) {
  std::vector<std::string> reasons;
  for (const Step& step : plan.steps) {
    for (const Copy& copy : work_of(std::get<Kernel>(step), plan).copies) {
      reasons.push_back(copy.reason);
    }
  }
  return reasons;
}

/// The largest saving of any sequence of edges, losing ones included. Nothing if there are too
/// many.
std::optional<double> best_saving(const Opportunities& state, int& budget) {
  double best = 0;
  for (const Opportunities::Edge& edge : state.edges()) {
    const auto saving = state.saving(edge);
    if (!saving) continue;
    if (--budget < 0) return std::nullopt;
    Opportunities next = state;
    next.take(edge);
    const auto rest = best_saving(next, budget);
    if (!rest) return std::nullopt;
    best = std::max(best, *saving + *rest);
  }
  return best;
}

TEST(OpportunitiesTest, TheGreedyChoiceIsNearTheBest) {
  int graphs = 0;
  int misses = 0;
  double total_excess = 0;
  double worst_excess = 0;
  for (const uint64_t seed : testing::test_seeds(300)) {
    const Plan plan = inline_graph(testing::random_movement(seed).graph, {}).plan;
    const Traffic traffic(plan, {});
    Opportunities opportunities(plan, traffic);
    int budget = 400;
    const auto best = best_saving(opportunities, budget);
    if (!best || *best == 0) continue;
    double cost = 0;
    for (const Stage* stage : stages_of(plan)) cost += traffic.cost_of(*stage);
    const double excess = (cost - opportunities.take_greedily()) / (cost - *best) - 1;
    EXPECT_GE(excess, -1e-9) << "seed " << seed;
    ++graphs;
    misses += excess > 1e-9 ? 1 : 0;
    total_excess += excess;
    worst_excess = std::max(worst_excess, excess);
  }
  std::cout << fmt::format(
      "greedy misses the best in {} of {} graphs; it costs {:.2f}% more on average, {:.1f}% at "
      "worst\n",
      misses, graphs, 100 * total_excess / graphs, 100 * worst_excess);
  EXPECT_GE(graphs, 100);
  EXPECT_LE(misses, graphs / 5);
  EXPECT_LE(total_excess / graphs, 0.01);
}

TEST(OpportunitiesTest, AnElementHasOnePlace) {
  Network network;
  const Value x = network.input({64, 64});
  const Value shared = network.layer(x, 64);
  network.output(ops::concatenate({shared, network.layer(x, 32)}, 1));
  network.output(ops::concatenate({network.layer(x, 16), shared}, 1));
  const auto [plan, stored] = inline_graph(network.graph(), {});
  const Traffic traffic(plan, {});
  Opportunities opportunities(plan, traffic);
  std::vector<Opportunities::Edge> rivals = opportunities.edges();
  std::erase_if(rivals, [&](const auto& edge) { return edge.source != stored[shared.node()]; });
  ASSERT_EQ(rivals.size(), 2);
  EXPECT_GT(opportunities.saving(rivals[0]), 0);
  EXPECT_GT(opportunities.saving(rivals[1]), 0);
  opportunities.take(rivals[0]);
  EXPECT_FALSE(opportunities.saving(rivals[1]));
}

TEST(OpportunitiesTest, ACopyStaysWhereItIsCheaper) {
  // A wide product would look up each element of its left operand again for every register tile.
  const auto reasons = [](int axis) {
    Network network;
    const Value indices = network.input({256}, ElementType::int64);
    network.output(network.layer(ops::gather(network.input({256, 256}), indices, axis), 1024));
    return copy_reasons(network.plan());
  };
  EXPECT_THAT(reasons(1), ::testing::ElementsAre(HasSubstr("would cost more than the copy")));
  EXPECT_THAT(reasons(0), ::testing::IsEmpty());
}

/// A donated cache with one reader of its old elements and one of its new ones.
class AliasingTest : public ::testing::Test {
 protected:
  AliasingTest() {
    Network network;
    const Value cache = network.input({64, 32});
    network.output(ops::sum(cache, {0}, false));
    const Value updated = network.with_row(cache, network.input({1, 32}));
    network.output(updated);
    network.output(ops::sum(updated, {1}, false));
    plan = network.plan({.donated = {0}});
  }

  std::vector<Step>::iterator writer_of(int output) {
    return std::ranges::find_if(plan.steps, [&](const Step& step) {
      return std::get<Kernel>(step).stages[0].stores[0].buffer == plan.outputs[output];
    });
  }

  void expect_refusal(const std::string& words) {
    EXPECT_THAT([&] { verify(plan); }, ThrowsMessage<InternalError>(HasSubstr(words)));
  }

  Plan plan;
};

TEST_F(AliasingTest, TheUpdateLiesBetweenItsReaders) {
  EXPECT_EQ(plan.donations.size(), 1);
  EXPECT_LT(writer_of(0), writer_of(1));
  EXPECT_LT(writer_of(1), writer_of(2));
}

TEST_F(AliasingTest, ALateReadOfOldElementsIsCaught) {
  std::rotate(writer_of(0), writer_of(0) + 1, plan.steps.end());
  expect_refusal("after an update has overwritten it");
}

TEST_F(AliasingTest, AnEarlyReadOfNewElementsIsCaught) {
  std::rotate(plan.steps.begin(), writer_of(2), writer_of(2) + 1);
  expect_refusal("before its last store");
}

TEST_F(AliasingTest, AReadInTheKernelOfTheUpdateIsCaught) {
  std::vector<Stage>& stages = std::get<Kernel>(*writer_of(1)).stages;
  stages.insert(stages.begin(), std::get<Kernel>(*writer_of(0)).stages[0]);
  expect_refusal("after an update has overwritten it");
}

TEST(ScatterTest, UpdatesInTheWrongOrderAreCaught) {
  Network network;
  const Value first = network.with_row(network.input({64, 32}), network.input({1, 32}));
  network.output(network.with_row(first, network.input({1, 32})));
  Plan plan = network.plan({.donated = {0}});
  const auto is_update = [](const Step& step) {
    return !updates_of(std::get<Kernel>(step)).empty();
  };
  const auto earlier = std::ranges::find_if(plan.steps, is_update);
  std::rotate(earlier, earlier + 1, plan.steps.end());
  EXPECT_THAT([&] { verify(plan); },
              ThrowsMessage<InternalError>(HasSubstr("updated before it is filled")));
}

TEST(ScatterTest, AnInputThatIsReadAfterTheUpdateIsNotDonated) {
  Network network;
  const Value cache = network.input({64, 32});
  const Value updated = network.with_row(cache, network.input({1, 32}));
  network.output(updated);
  network.output(updated - cache);
  const Plan plan = network.plan({.donated = {0}});
  EXPECT_TRUE(plan.donations.empty());
  EXPECT_THAT(copy_reasons(plan), ::testing::Contains(HasSubstr("still read after the update")));
}

TEST(ScatterTest, AnInputIsDonatedThroughAReshape) {
  Network network;
  const Value rows = ops::reshape(network.input({4, 16, 32}), {64, 32});
  network.output(ops::reshape(network.with_row(rows, network.input({1, 32})), {4, 16, 32}));
  EXPECT_EQ(network.plan({.donated = {0}}).donations.size(), 1);
}

/// The most workspace buffers that are alive at once.
int most_alive(const Plan& plan) {
  std::map<BufferId, std::pair<int, int>> lives;
  for (int time = 0; time < std::ssize(plan.steps); ++time) {
    for (const Stage& stage : std::get<Kernel>(plan.steps[time]).stages) {
      for (const Store& store : stage.stores) lives.try_emplace(store.buffer, time, time);
      for (const BufferId buffer : reads_of(stage)) lives[buffer].second = time;
    }
  }
  int most = 0;
  for (int time = 0; time < std::ssize(plan.steps); ++time) {
    const auto alive = std::ranges::count_if(lives, [&](const auto& entry) {
      const auto [first, last] = entry.second;
      return plan.buffers[entry.first].storage == Storage::workspace && first <= time &&
             time <= last;
    });
    most = std::max(most, static_cast<int>(alive));
  }
  return most;
}

TEST(OrderingTest, BranchesThatAreListedTogetherRunOneAtATime) {
  constexpr int kBranches = 8;
  Network network;
  std::vector<Value> wide;
  for (int branch = 0; branch < kBranches; ++branch) {
    wide.push_back(ops::scan(Operation::add, network.input({256, 256}), 1));
  }
  for (const Value& value : wide) network.output(ops::sum(value, {0}, false));
  Plan plan = inline_graph(network.graph(), {}).plan;
  EXPECT_EQ(most_alive(plan), kBranches);
  order_for_memory(plan);
  EXPECT_EQ(most_alive(plan), 1);
  EXPECT_EQ(most_alive(network.plan()), 1);
}

/// Adds one layer to a value of shape [64, 64].
using Layer = Value (*)(Network&, const Value&);

/// The depth must be past the bounds on the size of a stage, below which stages grow with it.
void expect_linear_work(int depth, Layer layer) {
  const auto work = [&](int layers) {
    Network network;
    Value value = network.input({64, 64});
    for (int count = 0; count < layers; ++count) {
      value.builder().set_origin(fmt::format("a node with a long name, number {}", count));
      value = layer(network, value);
    }
    network.output(value);
    Options options;
    options.donated.resize(network.graph().parameters().size());
    std::iota(options.donated.begin(), options.donated.end(), 0);
    const int64_t before = testing::allocation_count();
    network.plan(options);
    return static_cast<double>(testing::allocation_count() - before);
  };
  const double shallow = work(depth);
  ASSERT_GT(shallow, 0);
  EXPECT_LT(work(4 * depth) / shallow, 5) << "from " << shallow;
}

TEST(GrowthTest, ResidualBlocks) {
  expect_linear_work(30, [](Network& network, const Value& value) {
    return value + network.layer(ops::softmax(network.layer(value, 128), {1}), 64);
  });
}

TEST(GrowthTest, ElementwiseChains) {
  expect_linear_work(400, [](Network&, const Value& value) { return value * ops::sigmoid(value); });
}

TEST(GrowthTest, ChainsOfViews) {
  expect_linear_work(30, [](Network&, const Value& value) {
    const Value shifted = ops::pad(ops::slice(value, 1, 0, 63), {0, 1}, {0, 0});
    return ops::reshape(ops::transpose(ops::reshape(shifted, {128, 32}), {1, 0}), {64, 64});
  });
}

// A reader gains a piece with each unit, and reaches the bound on pieces only after dozens of them.
TEST(GrowthTest, ShuffleUnits) {
  expect_linear_work(120, [](Network& network, const Value& value) {
    const Value changed = network.layer(ops::slice(value, 1, 32, 32), 32);
    const Value joined = ops::concatenate({ops::slice(value, 1, 0, 32), changed}, 1);
    return ops::reshape(ops::transpose(ops::reshape(joined, {64, 2, 32}), {0, 2, 1}), {64, 64});
  });
}

TEST(GrowthTest, ScatterChains) {
  expect_linear_work(300, [](Network& network, const Value& value) {
    return network.with_row(value, network.input({1, 64}));
  });
}

TEST(GrowthTest, ScatterChainsThatReadThemselves) {
  expect_linear_work(200, [](Network& network, const Value& value) {
    const Value row = network.layer(ops::slice(value, 0, 3, 1), 64);
    return ops::transpose(network.with_row(ops::transpose(value, {1, 0}), row), {1, 0});
  });
}

TEST(GrowthTest, ACacheInEachLayer) {
  expect_linear_work(100, [](Network& network, const Value& value) {
    const Value cache = network.with_row(network.input({64, 64}), ops::sum(value, {0}, true));
    network.output(cache);
    return ops::matrix_product(value, cache);
  });
}

TEST(GrowthTest, AGrowingConcatenation) {
  expect_linear_work(100, [](Network& network, const Value& value) {
    const Value row = network.layer(ops::slice(value, 0, value.size(0) - 1, 1), 64);
    return ops::concatenate({value, row}, 0);
  });
}

TEST(GrowthTest, AnUnrolledRecurrence) {
  expect_linear_work(100, [](Network& network, const Value& value) {
    const Value next = ops::hyperbolic_tangent(network.layer(value, 64));
    network.gather(next);
    return next;
  });
}

}  // namespace
}  // namespace sessile::plan
