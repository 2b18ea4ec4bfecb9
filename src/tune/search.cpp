#include "tune/search.h"

#include <algorithm>
#include <cmath>

namespace sessile::tune {
namespace {

/// A smaller gain does not survive a change of process or of memory placement.
constexpr double kLeastGain = 0.02;
constexpr size_t kTrialsToTrust = 3;
constexpr size_t kParents = 4;
constexpr int kPatience = 120;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Sets of keys that are linked by launches.
class Links {
 public:
  void add(const std::vector<Launch>& launches) {
    for (const Launch& launch : launches) {
      for (const std::string& key : launch.keys) {
        const std::string own = root_of(key);
        if (const std::string first = root_of(launch.keys[0]); own != first) parents_[own] = first;
      }
    }
  }

  std::string root_of(std::string key) const {
    while (parents_.contains(key)) key = parents_.at(key);
    return key;
  }

  std::map<std::string, double> seconds_by_root(const std::vector<Launch>& launches) const {
    std::map<std::string, double> seconds;
    for (const Launch& launch : launches) {
      if (!launch.keys.empty()) seconds[root_of(launch.keys[0])] += launch.seconds;
    }
    return seconds;
  }

 private:
  std::map<std::string, std::string> parents_;
};

}  // namespace

double Search::Individual::score() const {
  return median(ratios) + (kLeastGain / static_cast<double>(ratios.size()));
}

Schedules Search::Site::part_of(const Schedules& schedules) const {
  Schedules part;
  for (const std::string& key : keys) {
    if (const auto found = schedules.find(key); found != schedules.end()) part.insert(*found);
  }
  return part;
}

std::vector<const Schedules*> Search::Site::ranking() const {
  std::vector<std::pair<double, const Schedules*>> scores;
  for (const auto& [genes, individual] : population) {
    if (genes.empty()) {
      scores.emplace_back(1, &genes);
    } else if (!individual.is_rejected) {
      scores.emplace_back(individual.score(), &genes);
    }
  }
  std::ranges::stable_sort(scores, {}, [](const auto& each) { return each.first; });
  std::vector<const Schedules*> ranked;
  for (const auto& [score, genes] : scores) ranked.push_back(genes);
  return ranked;
}

Search::Search(Knobs knobs, const std::vector<Launch>& launches, uint64_t seed)
    : knobs_(std::move(knobs)), random_(seed) {
  // Compiling variants of the rest would take time from what matters.
  constexpr double kLeastShare = 0.003;
  Links links;
  links.add(launches);
  double total = 0;
  for (const Launch& launch : launches) total += launch.seconds;
  std::map<std::string, double> seconds = links.seconds_by_root(launches);
  std::map<std::string, Site> sites;
  for (const auto& [key, own] : knobs_) {
    const std::string root = links.root_of(key);
    if (seconds[root] > kLeastShare * total) sites[root].keys.insert(key);
  }
  for (auto& [root, site] : sites) {
    site.population[{}] = {};
    sites_.push_back(std::move(site));
  }
}

Schedules Search::ask() {
  Schedules schedules;
  for (const Site& site : sites_) schedules.merge(propose(site));
  return schedules;
}

Schedules Search::propose(const Site& site) {
  constexpr int kAttempts = 20;
  const std::vector<const Schedules*> ranking = site.ranking();
  const Individual& leader = site.population.at(*ranking[0]);
  if (!ranking[0]->empty() && leader.ratios.size() < kTrialsToTrust) return *ranking[0];
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Schedules child = breed(site, ranking);
    if (!site.population.contains(child)) return child;
  }
  return *ranking[0];
}

Schedules Search::breed(const Site& site, const std::vector<const Schedules*>& ranking) {
  const size_t parents = std::min(kParents, ranking.size());
  const auto pick = [&] { return *ranking[std::min(below(parents), below(parents))]; };
  Schedules child = pick();
  if (below(4) == 0) {
    for (const auto& [key, settings] : pick()) {
      for (const auto& [name, value] : settings) {
        if (below(2) == 0) child[key][name] = value;
      }
    }
  }
  do {
    mutate(site, child);
  } while (below(3) == 0);
  std::erase_if(child, [](const auto& entry) { return entry.second.empty(); });
  return child;
}

void Search::mutate(const Site& site, Schedules& genes) {
  constexpr int64_t kWidestListedRange = 16;
  std::vector<std::pair<const std::string*, const std::string*>> all;
  for (const std::string& key : site.keys) {
    for (const auto& [name, knob] : knobs_.at(key)) all.emplace_back(&key, &name);
  }
  const auto [key, name] = all[below(all.size())];
  const Knob& knob = knobs_.at(*key).at(*name);
  plan::Settings& settings = genes[*key];
  const auto [entry, is_new] =
      settings.try_emplace(*name, std::clamp(knob.usual, knob.least, knob.most));
  int64_t& value = entry->second;
  if (knob.most - knob.least <= kWidestListedRange) {
    value = knob.least + static_cast<int64_t>(below(knob.most - knob.least + 1));
  } else {
    const double scaled = (static_cast<double>(value) + 0.5) * std::exp2((5 * uniform()) - 2.5);
    value = std::clamp(static_cast<int64_t>(scaled), knob.least, knob.most);
  }
  if (value == knob.usual || (!is_new && below(4) == 0)) settings.erase(entry);
}

void Search::tell(const Trial& trial) {
  const Schedules before = best();
  for (const auto& [key, own] : trial.knobs) knobs_[key].insert(own.begin(), own.end());
  // Fusing two sites' kernels makes them answer for each other in this trial.
  Links links;
  links.add(trial.usual);
  links.add(trial.candidate);
  std::map<std::string, double> candidate = links.seconds_by_root(trial.candidate);
  std::map<std::string, double> usual = links.seconds_by_root(trial.usual);
  for (Site& site : sites_) {
    const std::string root = links.root_of(*site.keys.begin());
    site.population[site.part_of(trial.schedules)].ratios.push_back(
        usual[root] > 0 && candidate[root] > 0 ? candidate[root] / usual[root] : 1);
  }
  trials_without_news_ = best() == before ? trials_without_news_ + 1 : 0;
}

void Search::reject(const Schedules& schedules) {
  for (Site& site : sites_) {
    // What has run before is not to blame.
    Individual& individual = site.population[site.part_of(schedules)];
    individual.is_rejected = individual.ratios.empty() || sites_.size() == 1;
  }
  ++trials_without_news_;
}

Schedules Search::best() const {
  Schedules schedules;
  for (const Site& site : sites_) {
    for (const Schedules* genes : site.ranking()) {
      const std::vector<double>& ratios = site.population.at(*genes).ratios;
      if (genes->empty()) break;
      if (ratios.size() < kTrialsToTrust || median(ratios) > 1 - kLeastGain) continue;
      schedules.insert(genes->begin(), genes->end());
      break;
    }
  }
  return schedules;
}

bool Search::is_settled() const { return sites_.empty() || trials_without_news_ >= kPatience; }

bool wins(const std::vector<double>& candidate, const std::vector<double>& usual) {
  // A sign test. Equal schedules pass it less than once in two hundred times.
  constexpr double kDeviations = 2.6;
  std::vector<double> ratios;
  for (size_t pair = 0; pair < candidate.size(); ++pair)
    ratios.push_back(candidate[pair] / usual.at(pair));
  const auto pairs = static_cast<double>(ratios.size());
  const auto won =
      static_cast<double>(std::ranges::count_if(ratios, [](double each) { return each < 1; }));
  return 2 * won - pairs > kDeviations * std::sqrt(pairs) && median(ratios) <= 1 - kLeastGain;
}

}  // namespace sessile::tune
