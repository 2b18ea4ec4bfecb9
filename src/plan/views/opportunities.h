#pragma once

#include <map>
#include <optional>
#include <set>

#include "plan/cost/traffic.h"

namespace sessile::plan {

/// The graph of ways to remove copies. Its nodes are buffers. An edge says that one buffer can be
/// virtual over others, and taking it rewrites the stages. Two edges conflict when they would give
/// an element two places: after the first is taken, the second has no saving to offer.
class Opportunities {
 public:
  struct Edge {
    /// The position of the copy among the plan's steps.
    int copy = 0;
    /// This source moves into its part of the copy's destination. If it is -1, the destination goes
    /// instead, and its readers read the sources through the copy's map.
    BufferId source = -1;

    auto operator<=>(const Edge&) const = default;
  };

  /// The plan has a stage to a kernel, as `inline_graph` leaves it. Both must outlive this.
  Opportunities(const Plan& plan, const Traffic& traffic);

  std::vector<Edge> edges() const;
  /// Nothing if the edge is no longer legal.
  std::optional<double> saving(const Edge& edge) const;
  /// Returns the edges whose savings may have changed.
  std::vector<Edge> take(const Edge& edge);
  /// Takes the edge with the largest saving until none saves anything, and returns their sum.
  double take_greedily();

  std::vector<Step> steps() const;
  const std::vector<Alias>& aliases() const { return aliases_; }

 private:
  struct Change {
    /// New stages for some positions.
    std::map<int, std::vector<Stage>> stages;
    std::optional<Alias> alias;
  };

  bool is_candidate(int copy, BufferId source) const;
  std::vector<Edge> edges_at(int position) const;
  std::optional<Change> change_for(const Edge& edge) const;
  std::optional<Change> read_through(int copy) const;
  std::optional<Change> write_through(int copy, BufferId source) const;
  /// The first position after `start` that overwrites elements of the buffer.
  int next_update(BufferId buffer, int start) const;
  void index(int position, bool is_added);

  const Plan* plan_;
  const Traffic* traffic_;
  std::vector<std::vector<Stage>> stages_;
  std::vector<std::set<int>> readers_;
  std::vector<std::set<int>> writers_;
  std::vector<std::set<int>> updaters_;
  std::vector<bool> is_dense_;
  std::vector<bool> is_copy_;
  /// How many control steps come before each position.
  std::vector<int> epochs_;
  std::vector<Alias> aliases_;
};

}  // namespace sessile::plan
