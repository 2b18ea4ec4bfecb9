#pragma once

// Evolutionary search over schedules. It only proposes and judges: the caller compiles and
// measures.

#include <random>
#include <set>
#include <vector>

#include "plan/ir/schedule.h"

namespace sessile::tune {

using plan::Knob;
using plan::Knobs;
using plan::Schedules;

struct Launch {
  /// Of the schedules that shaped it.
  std::vector<std::string> keys;
  double seconds = 0;
};

/// A candidate and the default, measured in turns so that both meet the same disturbances.
struct Trial {
  Schedules schedules;
  /// What compiling the candidate asked.
  Knobs knobs;
  std::vector<Launch> candidate;
  std::vector<Launch> usual;
};

/// Keys that share a launch make a site, and each site has a population of its own. One trial thus
/// tries something new at every site of a model.
class Search {
 public:
  /// The knobs and launches are those of the default, which seeds every population.
  Search(Knobs knobs, const std::vector<Launch>& launches, uint64_t seed);

  Schedules ask();
  void tell(const Trial& trial);
  /// A candidate crashed, hung or was wrong. None of its parts is proposed again.
  void reject(const Schedules& schedules);

  /// For each site, the best of what has won repeatedly.
  Schedules best() const;
  /// Whether the latest trials have long brought nothing better.
  bool is_settled() const;

 private:
  struct Individual {
    /// Its time over the default's, in each trial.
    std::vector<double> ratios;
    bool is_rejected = false;

    /// Pessimistic while it has few trials, so that luck does not last.
    double score() const;
  };

  struct Site {
    std::set<std::string> keys;
    std::map<Schedules, Individual> population;

    Schedules part_of(const Schedules& schedules) const;
    /// From the fittest down.
    std::vector<const Schedules*> ranking() const;
  };

  Schedules propose(const Site& site);
  Schedules breed(const Site& site, const std::vector<const Schedules*>& ranking);
  void mutate(const Site& site, Schedules& genes);
  size_t below(size_t count) { return random_() % count; }
  double uniform() { return static_cast<double>(random_() >> 11) * 0x1p-53; }

  Knobs knobs_;
  std::vector<Site> sites_;
  std::mt19937_64 random_;
  int trials_without_news_ = 0;
};

/// Whether paired times show the candidate to be faster, beyond what noise would explain.
bool wins(const std::vector<double>& candidate, const std::vector<double>& usual);

}  // namespace sessile::tune
