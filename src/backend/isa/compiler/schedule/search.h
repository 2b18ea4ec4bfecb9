#pragma once

// The cheapest kernel for one node, over tilings, depths of fusion and schedules.

#include <optional>

#include "backend/isa/compiler/schedule/overlap.h"

namespace sessile::isa {

struct Scheduled {
  Selected kernel;
  Schedule schedule;
  Job job;
  Tiling tiling;
  Restraint restraint;
  /// Other tilings that came near it.
  std::vector<Tiling> rivals;

  const Stored& result() const { return kernel.tasks.back().accesses.back()->stored; }
  std::vector<Stored> reads() const;
  /// Those that it computes.
  std::set<NodeId> nodes(const graph::Graph& graph) const;
};

struct Found {
  enum class Obstacle : uint8_t { no_instructions, no_gain, no_room, out_of_budget };

  std::optional<Scheduled> best;
  /// Why there is none.
  Obstacle obstacle = Obstacle::no_instructions;
};

/// Keeps the schedules that it has made, for kernels that differ only in their tensors.
class Searcher {
 public:
  /// `budget` is in goals of selection, for each job.
  Searcher(const Market& market, int64_t budget)
      : market_(market), guesser_(market.terms, market.repertoire), budget_(budget) {}

  /// A kernel counts only if it is cheaper than `on_host`, with all that both need.
  Found search(const Job& job, const Price& on_host);
  /// Looks for fewer cycles among the kernels that read and write the same tensors.
  void quicken(Scheduled& scheduled, const Stopwatch& stopwatch);

 private:
  class Search;
  using Schedules = std::map<std::vector<int64_t>, std::optional<Schedule>>;

  bool might_compute(const Job& job);

  const Market& market_;
  Guesser guesser_;
  int64_t budget_;
  Schedules cheapest_;
  Schedules quickest_;
};

}  // namespace sessile::isa
