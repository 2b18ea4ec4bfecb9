// A projection that gives queries, keys and values at once is cheaper as three, because each part
// can then take its own consumers as an epilogue.

#include <algorithm>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/passes.h"
#include "plan/views/regions.h"

namespace sessile::plan {
namespace {

/// Narrower parts would leave register tiles half empty.
constexpr int64_t kNarrowestSlice = 64;

/// The ranges that loads of the buffer take on one axis.
void collect_ranges(const Scalar& scalar, BufferId buffer, size_t axis,
                    std::vector<Interval>& ranges) {
  for (const Scalar& load : loads_of({scalar})) {
    if (load->buffer == buffer) ranges.push_back(load->indices[axis].interval());
  }
}

/// A stage's loads, with each guard on a single variable turned into that variable's range.
void collect_ranges(const Stage& stage, BufferId buffer, size_t axis,
                    std::vector<Interval>& ranges) {
  for (const Scalar& root : roots_of(stage)) {
    const auto tested = std::ranges::find_if(stage.variables, [&](const Expr& variable) {
      return !progressions_of(root, variable).empty();
    });
    if (tested == stage.variables.end()) {
      collect_ranges(root, buffer, axis, ranges);
      continue;
    }
    for (const auto& [first, step, count] : progressions_of(root, *tested)) {
      collect_ranges(substitute(root, {{number_of(*tested), first + fresh_variable(count) * step}}),
                     buffer, axis, ranges);
    }
  }
}

/// The positions at which the axis can be cut, from zero to its extent.
std::vector<int64_t> cuts_between(std::vector<Interval> ranges, int64_t extent) {
  std::ranges::sort(ranges, {}, &Interval::lower);
  std::vector<int64_t> cuts = {0};
  int64_t reached = 0;
  for (const auto& [lower, upper] : ranges) {
    if (lower >= reached && lower - cuts.back() >= kNarrowestSlice &&
        extent - lower >= kNarrowestSlice)
      cuts.push_back(lower);
    reached = std::max(reached, upper + 1);
  }
  cuts.push_back(extent);
  return cuts;
}

class Slicer {
 public:
  explicit Slicer(Plan& plan)
      : plan_(plan), writers_(count_writers(plan)), is_dense_(find_dense_buffers(plan)) {
    for (Stage* stage : stages_of(plan)) {
      for (const BufferId buffer : reads_of(*stage)) readers_[buffer].push_back(stage);
    }
  }

  /// The stages that replace this one, or none.
  std::vector<Stage> slice(const Stage& stage) {
    const auto factors = factors_of(stage);
    if (!factors || stage.stores.size() != 1) return {};
    const Store& store = stage.stores[0];
    if (plan_.buffers[store.buffer].storage != Storage::workspace || writers_[store.buffer] != 1 ||
        is_dense_[store.buffer])
      return {};
    for (const Expr& column : classify((*factors)[0], (*factors)[1], stage.variables).columns) {
      const size_t axis = std::ranges::find(store.coordinates, column) - store.coordinates.begin();
      const auto extent = extent_of(column).constant();
      if (axis == store.coordinates.size() || !extent || *extent < 2 * kNarrowestSlice) continue;
      std::vector<Interval> ranges;
      for (const Stage* reader : readers_[store.buffer])
        collect_ranges(*reader, store.buffer, axis, ranges);
      const std::vector<int64_t> cuts = cuts_between(ranges, *extent);
      if (cuts.size() > 2 && each_reads_one_part(store.buffer, axis, cuts))
        return cut(stage, axis, cuts);
    }
    return {};
  }

 private:
  /// The part that a load reads. Under a guard its range may overhang, so its middle decides.
  static size_t part_of(const Expr& coordinate, const std::vector<int64_t>& cuts) {
    const auto [lower, upper] = coordinate.interval();
    return std::upper_bound(cuts.begin() + 1, cuts.end() - 1, (lower / 2) + (upper / 2)) -
           cuts.begin() - 1;
  }

  bool each_reads_one_part(BufferId buffer, size_t axis, const std::vector<int64_t>& cuts) const {
    for (const Stage* reader : readers_.at(buffer)) {
      for (const Scalar& load : loads_of(roots_of(*reader))) {
        if (load->buffer != buffer) continue;
        Stage alone = *reader;
        rewrite(alone, {}, [&](const Scalar& node) {
          const bool is_other = node->kind == ScalarKind::load && node->buffer == buffer &&
                                node->indices != load->indices;
          return is_other ? make_literal({node->type, 0}) : node;
        });
        std::vector<Interval> ranges;
        collect_ranges(alone, buffer, axis, ranges);
        const size_t part = part_of(load->indices[axis], cuts);
        if (std::ranges::any_of(ranges, [&](Interval range) {
              return range.lower < cuts[part] || range.upper >= cuts[part + 1];
            })) {
          return false;
        }
      }
    }
    return true;
  }

  std::vector<Stage> cut(const Stage& stage, size_t axis, const std::vector<int64_t>& cuts) {
    const BufferId whole = stage.stores[0].buffer;
    const auto first = static_cast<BufferId>(plan_.buffers.size());
    std::vector<Stage> parts;
    for (size_t part = 0; part + 1 < cuts.size(); ++part) {
      Buffer buffer = plan_.buffers[whole];
      buffer.shape[axis] = cuts[part + 1] - cuts[part];
      Store& store = parts
                         .emplace_back(restricted(stage, stage.stores[0].coordinates[axis],
                                                  cuts[part], cuts[part + 1]))
                         .stores[0];
      store.buffer = plan_.add(std::move(buffer));
      store.coordinates[axis] = store.coordinates[axis] - cuts[part];
    }
    for (Stage* reader : readers_[whole]) {
      rewrite(*reader, {}, [&](const Scalar& node) {
        if (node->kind != ScalarKind::load || node->buffer != whole) return node;
        const size_t part = part_of(node->indices[axis], cuts);
        Coordinates coordinates = node->indices;
        coordinates[axis] = coordinates[axis] - cuts[part];
        return make_load(node->type, first + static_cast<BufferId>(part), std::move(coordinates));
      });
    }
    return parts;
  }

  Plan& plan_;
  std::vector<int> writers_;
  std::vector<bool> is_dense_;
  std::map<BufferId, std::vector<Stage*>> readers_;
};

}  // namespace

bool split_sliced_buffers(Plan& plan, const Options& options) {
  Slicer slicer(plan);
  std::vector<Step> steps;
  for (const Step& step : plan.steps) {
    const auto* kernel = std::get_if<Kernel>(&step);
    const bool is_large = kernel != nullptr && typical_count(kernel->stages[0].variables) >=
                                                   options.fewest_sliced_results;
    std::vector<Stage> parts = is_large ? slicer.slice(kernel->stages[0]) : std::vector<Stage>();
    if (parts.empty()) steps.push_back(step);
    for (Stage& part : parts) steps.emplace_back(Kernel{{}, {std::move(part)}});
  }
  const bool has_cut = steps.size() != plan.steps.size();
  plan.steps = std::move(steps);
  return has_cut;
}

}  // namespace sessile::plan
