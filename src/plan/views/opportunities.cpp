#include "plan/views/opportunities.h"

#include <algorithm>
#include <queue>

#include "plan/analysis/dependences.h"
#include "plan/passes.h"
#include "plan/views/regions.h"

namespace sessile::plan {
namespace {

/// Bounds the pieces that a reader is given.
constexpr int kMostNodesInReader = 96;
/// Each source's edge looks at all regions, so a copy with more sources is left to fusion.
constexpr size_t kMostSources = 128;
/// A source that more copies than this read is offered only to the largest of their destinations.
/// Where concatenations grow step by step, the others then become slices of that one.
constexpr size_t kMostDestinations = 3;
/// In a chain of copies, each would otherwise hand on the names of all that follow it.
constexpr size_t kMostInheritedOrigins = 16;

/// Where a copy puts each element of its source, if it takes them all, once each.
std::optional<Coordinates> placement_of(Stage copy, const Plan& plan, BufferId source) {
  if (copy.stores[0].value->kind != ScalarKind::load || copy.stores[0].value->buffer != source)
    return std::nullopt;
  split_divided_variables(copy);
  const Shape& shape = plan.buffers[source].shape;
  const auto solution = invert(copy.stores[0].value->indices, shape, axis_variables(shape));
  if (!solution || solution->size() != copy.variables.size()) return std::nullopt;
  return substitute(copy.stores[0].coordinates, *solution);
}

}  // namespace

Opportunities::Opportunities(const Plan& plan, const Traffic& traffic)
    : plan_(&plan),
      traffic_(&traffic),
      readers_(plan.buffers.size()),
      writers_(plan.buffers.size()),
      updaters_(plan.buffers.size()),
      is_dense_(find_dense_buffers(plan)),
      is_copy_(plan.steps.size()) {
  int epoch = 0;
  for (const Step& step : plan.steps) {
    const auto* kernel = std::get_if<Kernel>(&step);
    epoch += kernel == nullptr ? 1 : 0;
    epochs_.push_back(epoch);
    stages_.push_back(kernel == nullptr ? std::vector<Stage>() : kernel->stages);
    index(static_cast<int>(stages_.size()) - 1, true);
  }
}

void Opportunities::index(int position, bool is_added) {
  const auto note = [&](std::set<int>& positions) {
    if (is_added) {
      positions.insert(position);
    } else {
      positions.erase(position);
    }
  };
  is_copy_[position] = !stages_[position].empty() && is_copy(stages_[position][0]);
  for (const Stage& stage : stages_[position]) {
    for (const BufferId buffer : reads_of(stage)) note(readers_[buffer]);
    note(writers_[stage.stores[0].buffer]);
    if (stage.stores[0].is_update) note(updaters_[stage.stores[0].buffer]);
  }
}

bool Opportunities::is_candidate(int copy, BufferId source) const {
  std::vector<std::pair<int64_t, int>> destinations;
  for (const int reader : readers_[source]) {
    if (is_copy_[reader])
      destinations.emplace_back(
          estimate(element_count(plan_->buffers[stages_[reader][0].stores[0].buffer].shape)),
          reader);
  }
  return destinations.size() <= kMostDestinations || std::ranges::max(destinations).second == copy;
}

std::vector<Opportunities::Edge> Opportunities::edges_at(int position) const {
  std::set<BufferId> sources;
  for (const Stage& stage : stages_[position]) {
    if (stage.reduction || !is_copy(stage) || is_kept_copy(stage) ||
        plan_->buffers[stage.stores[0].buffer].storage == Storage::prepared)
      continue;
    sources.merge(reads_of(stage));
  }
  if (sources.empty() || sources.size() > kMostSources) return {};
  std::vector<Edge> edges = {{position, -1}};
  for (const BufferId source : sources) {
    if (plan_->buffers[source].storage == Storage::workspace && !is_dense_[source] &&
        is_candidate(position, source))
      edges.push_back({position, source});
  }
  return edges;
}

std::vector<Opportunities::Edge> Opportunities::edges() const {
  std::vector<Edge> edges;
  for (int position = 0; position < std::ssize(stages_); ++position) {
    std::ranges::copy(edges_at(position), std::back_inserter(edges));
  }
  return edges;
}

int Opportunities::next_update(BufferId buffer, int start) const {
  const auto next = updaters_[buffer].upper_bound(start);
  return next == updaters_[buffer].end() ? INT32_MAX : *next;
}

std::optional<Opportunities::Change> Opportunities::read_through(int copy) const {
  if (stages_[copy].size() != 1) return std::nullopt;
  const Stage& definition = stages_[copy][0];
  const Store& store = definition.stores[0];
  const Buffer& buffer = plan_->buffers[store.buffer];
  if (buffer.storage != Storage::workspace || is_dense_[store.buffer] ||
      writers_[store.buffer].size() != 1)
    return std::nullopt;
  const auto solution = invert(store.coordinates, buffer.shape, axis_variables(buffer.shape));
  if (!solution) return std::nullopt;
  // The readers now read the sources later than the copy did.
  const int last_reader = readers_[store.buffer].empty() ? copy : *readers_[store.buffer].rbegin();
  for (const BufferId source : reads_of(definition)) {
    if (next_update(source, copy) <= last_reader) return std::nullopt;
  }
  const Scalar element = substitute(store.value, *solution);
  Change change;
  change.stages[copy] = {};
  for (const int reader : readers_[store.buffer]) {
    for (Stage& stage : change.stages[reader] = stages_[reader]) {
      if (!reads_of(stage).contains(store.buffer)) continue;
      rewrite(stage, {}, [&](const Scalar& node) {
        if (node->kind != ScalarKind::load || node->buffer != store.buffer) return node;
        return rewrite({element}, [&](const Expr& index) {
          return at_coordinates({index}, node->indices)[0];
        })[0];
      });
      if (count_nodes(roots_of(stage)) > kMostNodesInReader) return std::nullopt;
      add_origins(stage, definition.origins);
    }
  }
  return change;
}

std::optional<Opportunities::Change> Opportunities::write_through(int copy, BufferId source) const {
  if (writers_[source].empty() || epochs_[*writers_[source].begin()] != epochs_[copy] ||
      *writers_[source].rbegin() >= copy) {
    return std::nullopt;
  }
  std::vector<Stage> regions;
  for (const Stage& stage : stages_[copy])
    std::ranges::move(split_into_regions(stage), std::back_inserter(regions));
  std::optional<Coordinates> place;
  const auto region = std::ranges::find_if(regions, [&](const Stage& stage) {
    return !stage.reduction && (place = placement_of(stage, *plan_, source)).has_value();
  });
  if (!place) return std::nullopt;
  const BufferId destination = region->stores[0].buffer;
  if (destination == source || *readers_[source].rbegin() >= next_update(destination, copy))
    return std::nullopt;
  std::vector<std::string> origins = region->origins;
  origins.resize(std::min(origins.size(), kMostInheritedOrigins));
  const Alias alias = {tensor_of(*region->stores[0].value), tensor_of(region->stores[0])};
  regions.erase(region);
  // A copy inside one buffer would have to be ordered against the stages that fill it.
  if (std::ranges::any_of(regions,
                          [&](const Stage& stage) { return reads_of(stage).contains(source); }))
    return std::nullopt;
  Change change = {{{copy, std::move(regions)}}, alias};
  for (const std::set<int>* users : {&writers_[source], &readers_[source]}) {
    for (const int user : *users) change.stages.try_emplace(user, stages_[user]);
  }
  for (auto& [position, stages] : change.stages) {
    for (Stage& stage : stages) {
      if (stage.stores[0].buffer == source) add_origins(stage, origins);
      relocate(stage, source, destination,
               [&](const Coordinates& old) { return at_coordinates(*place, old); });
    }
  }
  return change;
}

std::optional<Opportunities::Change> Opportunities::change_for(const Edge& edge) const {
  if (std::ranges::count(edges_at(edge.copy), edge) == 0) return std::nullopt;
  return edge.source < 0 ? read_through(edge.copy) : write_through(edge.copy, edge.source);
}

std::optional<double> Opportunities::saving(const Edge& edge) const {
  constexpr double kLeastSaving = 1e-11;
  const auto change = change_for(edge);
  if (!change) return std::nullopt;
  double saving = 0;
  for (const auto& [position, stages] : change->stages) {
    for (const Stage& stage : stages_[position]) saving += traffic_->cost_of(stage);
    for (const Stage& stage : stages) saving -= traffic_->cost_of(stage);
  }
  const Stage& copy = stages_[edge.copy][0];
  const bool must_go = copy.serves_reduction && copies_for(copy.schedule) == Copies::never;
  return must_go ? std::max(saving, kLeastSaving) : saving;
}

std::vector<Opportunities::Edge> Opportunities::take(const Edge& edge) {
  std::set<int> affected;
  Change change = change_for(edge).value_or(Change());
  if (change.alias) aliases_.push_back(*change.alias);
  for (auto& [position, stages] : change.stages) {
    index(position, false);
    stages_[position] = std::move(stages);
    index(position, true);
    affected.insert(position);
    for (const Stage& stage : stages_[position]) {
      // Only a buffer with one writer can be read through.
      for (const BufferId buffer : reads_of(stage)) {
        if (writers_[buffer].size() == 1) affected.insert(*writers_[buffer].begin());
      }
    }
  }
  std::vector<Edge> edges;
  for (const int position : affected)
    std::ranges::copy(edges_at(position), std::back_inserter(edges));
  return edges;
}

double Opportunities::take_greedily() {
  // Savings in the queue may be stale, so the best is checked again before it is taken.
  std::priority_queue<std::pair<double, Edge>> queue;
  std::set<Edge> queued;
  const auto offer = [&](const std::vector<Edge>& edges) {
    for (const Edge& edge : edges) {
      if (queued.contains(edge)) continue;
      if (const double gain = saving(edge).value_or(0); gain > 0) {
        queue.emplace(gain, edge);
        queued.insert(edge);
      }
    }
  };
  offer(edges());
  double total = 0;
  while (!queue.empty()) {
    const Edge edge = queue.top().second;
    queue.pop();
    const double gain = saving(edge).value_or(0);
    if (gain > 0 && !queue.empty() && gain < queue.top().first) {
      queue.emplace(gain, edge);
      continue;
    }
    queued.erase(edge);
    if (gain <= 0) continue;
    total += gain;
    offer(take(edge));
  }
  return total;
}

std::vector<Step> Opportunities::steps() const {
  std::vector<Step> steps;
  for (size_t position = 0; position < stages_.size(); ++position) {
    if (!std::holds_alternative<Kernel>(plan_->steps[position]))
      steps.push_back(plan_->steps[position]);
    for (const Stage& stage : stages_[position]) steps.emplace_back(Kernel{{}, {stage}});
  }
  return steps;
}

void choose_virtual_tensors(Plan& plan, const Hardware& hardware) {
  const Traffic traffic(plan, hardware);
  Opportunities opportunities(plan, traffic);
  opportunities.take_greedily();
  plan.aliases = opportunities.aliases();
  plan.steps = opportunities.steps();
}

}  // namespace sessile::plan
