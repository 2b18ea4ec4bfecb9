#include "plan/memory/placement.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace sessile::plan {
namespace {

using runtime::Program;
using runtime::SlotId;

struct Life {
  int first = 0;
  int last = 0;
  Expr bytes;
};

Program program_of(const std::vector<Life>& lives) {
  Program program;
  for (const Life& life : lives) {
    program.steps.resize(std::max<size_t>(program.steps.size(), life.last + 1));
    for (int step : {life.first, life.last}) {
      std::get<runtime::Launch>(program.steps[step]).slots.push_back(std::ssize(program.slots));
    }
    program.slots.push_back({ElementType::uint8, {life.bytes}, runtime::Storage::workspace});
  }
  return program;
}

runtime::ArenaLayout layout_of(const Program& program, const std::vector<int64_t>& symbols) {
  return lay_out(program.arenas.at(0),
                 [&](SlotId slot) { return bytes_of(program.slots[slot], symbols); });
}

TEST(Placement, AChainTakesTwoBuffers) {
  std::vector<Life> lives;
  for (int step = 0; step < 50; ++step)
    lives.push_back({step, step + 1, 1024 * Expr::symbol(0, "n")});
  Program program = program_of(lives);
  place(program);
  for (int64_t size : {0, 1, 1000}) EXPECT_EQ(layout_of(program, {size}).bytes, 2048 * size);
}

TEST(Placement, BuffersThatLiveTogetherNeverOverlapAtAnySize) {
  const Expr rows = Expr::symbol(0, "rows");
  const Expr columns = Expr::symbol(1, "columns");
  const std::vector<Expr> sizes = {1, 5000, rows, rows * columns, columns * columns, 0};
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 100; ++round) {
    std::vector<Life> lives;
    for (int count = 0; count < 60; ++count) {
      const int first = below(40);
      lives.push_back({first, first + below(1 + below(20)), sizes[below(6)] * (1 + below(9))});
    }
    Program program = program_of(lives);
    place(program);
    const std::vector<runtime::Placement>& placements = program.arenas.at(0).placements;
    ASSERT_EQ(placements.size(), lives.size());
    for (int trial = 0; trial < 5; ++trial) {
      const std::vector<int64_t> symbols = {below(3000), below(300)};
      const runtime::ArenaLayout layout = layout_of(program, symbols);
      for (size_t upper = 0; upper < placements.size(); ++upper) {
        const Life& life = lives[placements[upper].slot];
        ASSERT_LE(layout.offsets[upper] + evaluate(life.bytes, symbols), layout.bytes);
        for (size_t lower = 0; lower < upper; ++lower) {
          const Life& other = lives[placements[lower].slot];
          if (life.last < other.first || other.last < life.first) continue;
          ASSERT_LE(layout.offsets[lower] + evaluate(other.bytes, symbols), layout.offsets[upper]);
        }
      }
    }
  }
}

TEST(Placement, ABigGraphPacksTightlyWithFewEdges) {
  constexpr int kSteps = 10'000;
  std::mt19937 random(2);
  // With thousands of buffers alive, the search for gaps is cut short and packs more loosely.
  for (const auto& [longest, slack] : {std::pair(8, 1.25), {500, 1.25}, {kSteps, 1.5}}) {
    std::vector<Life> lives;
    std::vector<int64_t> changes(2 * kSteps + 1);
    for (int step = 0; step < kSteps; ++step) {
      const int last = step + 1 + static_cast<int>(random() % longest);
      const int64_t bytes = int64_t{256} << (random() % 4);
      lives.push_back({step, last, bytes});
      changes[step] += bytes;
      changes[last + 1] -= bytes;
    }
    int64_t alive = 0;
    int64_t peak = 0;
    for (int64_t change : changes) peak = std::max(peak, alive += change);
    Program program = program_of(lives);
    place(program);
    EXPECT_LE(layout_of(program, {}).bytes, peak * slack);
    size_t edges = 0;
    for (const runtime::Placement& placement : program.arenas[0].placements) {
      edges += placement.below.size();
    }
    EXPECT_LE(edges, 3 * lives.size());
  }
}

TEST(Placement, SizesFoundDuringARunGetALaterArena) {
  const Expr found = Expr::symbol(0, "found");
  Program program = program_of({{0, 5, 8}, {2, 3, found}, {3, 4, 64}, {4, 5, found}});
  program.steps[1] = runtime::ReadExtent{found, 0};
  place(program);
  ASSERT_EQ(program.arenas.size(), 2);
  EXPECT_EQ(program.arenas[0].step, 0);
  EXPECT_EQ(program.arenas[1].step, 2);
  EXPECT_EQ(lay_out(program.arenas[1], [](SlotId) { return 1024; }).bytes, 1024);
}

}  // namespace
}  // namespace sessile::plan
