// The tuner's search, on made-up costs.

#include "tune/search.h"

#include <gtest/gtest.h>

#include <cmath>

namespace sessile::tune {
namespace {

const Knobs kKnobs = {{"a", {{"rows", {4, 1, 12}}, {"size", {64, 1, 4096}}}},
                      {"b", {{"rows", {4, 1, 12}}}},
                      {"idle", {{"rows", {4, 1, 12}}}}};

double value_of(const Schedules& schedules, const std::string& key, const std::string& knob) {
  const bool is_set = schedules.contains(key) && schedules.at(key).contains(knob);
  return static_cast<double>(is_set ? schedules.at(key).at(knob) : kKnobs.at(key).at(knob).usual);
}

/// The default is best at "b" alone.
std::vector<Launch> launches_of(const Schedules& schedules) {
  return {{{"a"},
           10 + std::abs(value_of(schedules, "a", "rows") - 9) +
               std::abs(std::log2(value_of(schedules, "a", "size") / 512))},
          {{"b"}, 10 + std::abs(value_of(schedules, "b", "rows") - 4)},
          {{"idle"}, 1e-6}};
}

TEST(Search, FindsTheBestOfEachSiteDespiteNoiseAndFailures) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    Search search(kKnobs, launches_of({}), seed);
    std::mt19937 random(seed);
    int trials = 0;
    for (; trials < 5000 && !search.is_settled(); ++trials) {
      const Schedules schedules = search.ask();
      EXPECT_FALSE(schedules.contains("idle"));
      if (value_of(schedules, "a", "rows") == 12) {
        search.reject(schedules);
        continue;
      }
      std::vector<Launch> measured = launches_of(schedules);
      for (Launch& launch : measured) launch.seconds *= std::normal_distribution(1.0, 0.01)(random);
      search.tell({schedules, kKnobs, measured, launches_of({})});
    }
    EXPECT_LT(trials, 5000);
    EXPECT_LT(launches_of(search.best())[0].seconds, 10.7);
    EXPECT_FALSE(search.best().contains("b"));
  }
}

TEST(Search, OnlyAGainBeyondNoiseWins) {
  std::mt19937 random(0);
  const auto count_wins = [&](double ratio, double noise, int pairs) {
    int count = 0;
    for (int duel = 0; duel < 1000; ++duel) {
      std::vector<double> candidate;
      for (int pair = 0; pair < pairs; ++pair)
        candidate.push_back(std::lognormal_distribution(std::log(ratio), noise)(random));
      count += wins(candidate, std::vector<double>(pairs, 1)) ? 1 : 0;
    }
    return count;
  };
  EXPECT_LT(count_wins(1, 0.2, 18), 15);
  EXPECT_EQ(count_wins(0.995, 0.001, 500), 0);
  EXPECT_EQ(count_wins(0.5, 0.01, 3), 0);
  EXPECT_GT(count_wins(0.9, 0.05, 18), 950);
}

}  // namespace
}  // namespace sessile::tune
