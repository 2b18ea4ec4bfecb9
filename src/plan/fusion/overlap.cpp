// A window needs its neighbours' rows, so it cannot share rows with its producer as they are. Here
// both are cut into bands, and the producer computes each band's border again. Grouping then keeps
// the tensor between them in cache: the expansion before a depthwise convolution, for example.

#include <algorithm>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

/// A smaller tensor, in multiples of all workers' local memory, is cheaper to store than to repeat.
constexpr int64_t kSmallestTensor = 8;
constexpr double kMostRepetition = 1.35;

/// A coordinate `stride * output + first + (0 to span - 1)`.
struct Window {
  size_t axis = 0;
  Expr output;
  int64_t stride = 0;
  int64_t first = 0;
  int64_t span = 0;
};

std::optional<Window> find_window(const Stage& consumer, const Scalar& load) {
  for (size_t axis = 0; axis < load->indices.size(); ++axis) {
    for (const Expr& output : consumer.variables) {
      const int64_t stride =
          stride_of(load->indices[axis], output).value_or(0).constant().value_or(0);
      const Expr taps = load->indices[axis] - output * stride;
      const auto [first, last] = taps.interval();
      const bool has_only_taps = std::ranges::none_of(
          consumer.variables, [&](const Expr& other) { return depends_on(taps, other); });
      if (stride > 0 && has_only_taps && last > first && last - first < INT16_MAX &&
          extent_of(output).constant()) {
        return Window{axis, output, stride, first, last - first + 1};
      }
    }
  }
  return std::nullopt;
}

/// The most output rows for which a band fits in cache, or zero if too much would be repeated.
int64_t band_height(const Window& window, int64_t row_bytes, const Hardware& hardware) {
  const int64_t outputs = extent_of(window.output).offset();
  for (int64_t height = std::min(outputs / 2, hardware.local_bytes / row_bytes); height > 1;
       --height) {
    const int64_t rows = (window.stride * (height - 1)) + window.span;
    if (outputs % height != 0 || rows * row_bytes > hardware.local_bytes / 2) continue;
    return static_cast<double>(rows) <=
                   kMostRepetition * static_cast<double>(window.stride * height)
               ? height
               : 0;
  }
  return 0;
}

void replace_by_band(Stage& stage, const Expr& variable, const Expr& band, const Expr& within,
                     const Expr& value) {
  const auto place = std::ranges::find(stage.variables, variable);
  *place = within;
  stage.variables.insert(place, band);
  substitute(stage, {{number_of(variable), value}});
}

void overlap(Stage& producer, Stage& consumer, const Scalar& load, Buffer& buffer,
             const Hardware& hardware) {
  const auto window = find_window(consumer, load);
  // The first axis is taken to count images, as it does in every convolution. An open batch may be
  // one image.
  Shape shape = buffer.shape;
  if (window && window->axis != 0 && !shape[0].constant()) shape[0] = 1;
  const int64_t bytes = element_count(shape).constant().value_or(0) * size_of(buffer.type);
  if (!window || bytes < kSmallestTensor * hardware.local_bytes * hardware.workers) return;
  const size_t axis = window->axis;
  const Expr row = producer.stores[0].coordinates[axis];
  if (std::ranges::count(producer.variables, row) == 0) return;
  const auto factors = factors_of(producer);
  if (!factors || depends_on((*factors)[1], row)) return;
  const int64_t row_bytes = bytes / shape[axis].offset() / (axis == 0 ? 1 : shape[0].offset());
  const int64_t height = band_height(*window, row_bytes, hardware);
  if (height == 0) return;

  const Expr bands = extent_of(window->output) / height;
  const Expr rows = (window->stride * (height - 1)) + window->span;
  const auto start = [&](const Expr& band) {
    return band * (window->stride * height) + window->first;
  };
  const auto in_band = [&](Coordinates coordinates, const Expr& band, const Expr& within) {
    coordinates[axis] = within;
    coordinates.insert(coordinates.begin() + static_cast<int64_t>(axis), band);
    return coordinates;
  };
  // Rows outside the image are padding that the window never loads, so any row may stand in.
  const Expr made = fresh_variable(bands);
  const Expr made_row = fresh_variable(rows);
  replace_by_band(producer, row, made, made_row,
                  minimum(maximum(start(made) + made_row, 0), buffer.shape[axis] - 1));
  producer.stores[0].coordinates = in_band(producer.stores[0].coordinates, made, made_row);
  const Expr band = fresh_variable(bands);
  const Expr within = fresh_variable(height);
  replace_by_band(consumer, window->output, band, within, band * height + within);
  relocate(consumer, load->buffer, load->buffer,
           [&](const Coordinates& old) { return in_band(old, band, old[axis] - start(band)); });
  buffer.shape = in_band(buffer.shape, bands, rows);
}

}  // namespace

void overlap_windows(Plan& plan, const Hardware& hardware) {
  const std::vector<int> writers = count_writers(plan);
  const std::vector<int> readers = count_readers(plan);
  std::map<BufferId, Stage*> producers;
  for (Stage* stage : stages_of(plan)) {
    if (stage->stores.size() == 1 && !stage->stores[0].is_update)
      producers[stage->stores[0].buffer] = stage;
    if (!stage->reduction || stage->is_sequential) continue;
    // A window that is a contraction's left operand has enough arithmetic to hide its loads.
    const auto factors = factors_of(*stage);
    if (factors && !classify((*factors)[0], (*factors)[1], stage->variables).columns.empty())
      continue;
    const std::vector<Scalar> loads = loads_of(roots_of(*stage));
    for (const Scalar& load : loads_of({stage->reduction->term})) {
      const BufferId id = load->buffer;
      const auto producer = producers.find(id);
      if (producer == producers.end() || writers[id] != 1 || readers[id] != 1 ||
          plan.buffers[id].storage != Storage::workspace ||
          std::ranges::count(loads, id, &ScalarNode::buffer) != 1 ||
          tables_of(*stage).contains(id)) {
        continue;
      }
      overlap(*producer->second, *stage, load, plan.buffers[id], hardware);
      break;
    }
  }
}

}  // namespace sessile::plan
