// Winograd's minimal filtering. A convolution with a small window becomes a transform of input
// tiles, one matrix product for each element of a tile, and a transform back. That mixes the
// inputs of a tile, so a row of tiles with an outlier, an infinity or a NaN is computed directly.

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"
#include "plan/algorithms/winograd/weights.h"
#include "plan/analysis/access.h"
#include "plan/ir/arithmetic.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

using namespace winograd;  // NOLINT(google-build-using-namespace)

/// Rows of transformed tiles get this many spare elements, so that they do not share cache sets.
constexpr int64_t kRowPadding = 16;
/// An output's error is relative to its whole tile. Even data gives a tile four times the sum of
/// squares of a window, so this bound lets the error grow eightfold.
constexpr double kMostEnergyOverWindow = 256;

class Rewriter {
 public:
  Rewriter(Plan& plan, const Stage& stage, const Convolution& convolution, const Form& form,
           Weights& weights)
      : plan_(plan),
        stage_(stage),
        convolution_(convolution),
        form_(form),
        weights_(weights),
        size_(form.size),
        is_fused_(form.steps == Form::Steps::fused) {
    for (size_t side = 0; side < 2; ++side) {
      const Axis& axis = convolution_.axes.at(side);
      transforms_.at(side) = make_transform(size_, axis.taps);
      steps_.at(side) = size_ - axis.taps + 1;
      tiles_.at(side) = fresh_variable(axis.tiles(size_));
    }
    strips_ = convolution_.images;
    strips_.push_back(tiles_[0]);
    strips_ = without_constants(std::move(strips_));
  }

  void emit() {
    const BufferId inputs = tile_buffer(convolution_.channel);
    const BufferId sums = tile_buffer(convolution_.column);
    const Kernel middle = form_.steps == Form::Steps::separate_from_taps
                              ? product_from_taps(inputs, sums)
                              : product(inputs, sums);
    const Stage copy = copy_strip();
    const BufferId strip = copy.stores[0].buffer;
    const BufferId misfits = is_fused_ ? add_buffer({}, Storage::local)
                                       : add_buffer(extents_of(strips_), Storage::workspace);
    const Coordinates place = is_fused_ ? Coordinates() : strips_;
    std::vector<Stage> stages = count_misfits(strip, misfits, place);
    stages.insert(stages.begin(), copy);
    stages.push_back(transform_inputs(strip, inputs));
    if (is_fused_) {
      stages.push_back(middle.stages[0]);
    } else {
      add_kernel(strips_, std::exchange(stages, {}));
      add_kernel(middle.shared, middle.stages);
    }

    const BufferId results =
        add_buffer({steps_[0], extent_of(tiles_[1]) * steps_[1], extent_of(convolution_.column)},
                   Storage::local);
    stages.push_back(transform_outputs(sums, results));
    Stream stream{.begin = stages.size()};
    stages.push_back(decide_on_fallback(sums, make_load(kType, misfits, place)));
    stream.gates[stream.begin] = stages.back().stores[0].buffer;
    if (!is_fused_) stages.emplace_back(copy_strip()).is_fallback = true;
    stages.push_back(direct_product(is_fused_ ? strip : stages.back().stores[0].buffer, results));
    stream.end = stages.size();
    stages.push_back(epilogue(results));
    add_kernel(strips_, std::move(stages), std::move(stream));
  }

 private:
  void add_kernel(std::vector<Expr> shared, std::vector<Stage> stages, Stream stream = {}) {
    for (Stage& stage : stages) {
      inherit(stage, stage_);
      if (stage.is_fallback) stage.schedule = {};
    }
    Kernel kernel{std::move(shared), std::move(stages), {},
                  std::move(stream), form_.condition,   true};
    kernel.reason = fmt::format("Winograd convolution on tiles of {0} by {0}", size_);
    if (form_.gain != 0)
      kernel.reason += fmt::format(", expected to be {:.1f} times as fast as direct", form_.gain);
    plan_.steps.emplace_back(std::move(kernel));
  }

  BufferId add_buffer(Shape shape, Storage storage) {
    return plan_.add(
        {kType, std::move(shape), storage, plan_.buffers[stage_.stores[0].buffer].name, {}});
  }

  Coordinates in_tile(const Expr& element, const Expr& channel) const {
    Coordinates coordinates = is_fused_ ? Coordinates() : strips_;
    coordinates.insert(coordinates.end(), {tiles_[1], element, channel});
    return coordinates;
  }

  BufferId tile_buffer(const Expr& channel) {
    Shape shape = extents_of(in_tile(fresh_variable(size_ * size_), channel));
    const Expr grain = maximum(extent_of(weights_.lane()), kRowPadding);
    shape.back() =
        ceiling_divide(ceiling_divide(shape.back(), grain) * grain, kRowPadding) * kRowPadding +
        kRowPadding;
    return add_buffer(std::move(shape), is_fused_ ? Storage::local : Storage::workspace);
  }

  /// The strip is copied first, which settles padding and layout once for each element.
  Stage copy_strip() {
    const Expr& channel = convolution_.channel;
    const std::array within = {
        fresh_variable(size_),
        fresh_variable(extent_of(tiles_[1]) * steps_[1] + size_ - steps_[1])};
    const std::array place = {tiles_[0] * steps_[0] + within[0], within[1]};
    Substitution window;
    Guard inside;
    for (size_t side = 0; side < 2; ++side) {
      const Axis& axis = convolution_.axes.at(side);
      window[number_of(axis.output)] = place.at(side);
      window[number_of(axis.tap)] = 0;
      inside.push_back(extent_of(axis.output) + axis.taps - 2 - place.at(side));
    }
    Stage copy;
    copy.variables = {within[0], within[1], channel};
    const BufferId strip = add_buffer(extents_of(copy.variables), Storage::local);
    copy.stores = {{strip, copy.variables,
                    make_choice(inside, substitute(convolution_.contraction.left, window),
                                make_literal({kType, 0}))}};
    return copy;
  }

  /// Counts the outputs whose windows hold too little of their tiles, or whose tiles are not
  /// finite.
  std::vector<Stage> count_misfits(BufferId strip, BufferId misfits, const Coordinates& place) {
    const Expr& channel = convolution_.channel;
    const auto& [down, across] = convolution_.axes;
    const auto sum = [](std::vector<Expr> variables, std::vector<Expr> reduced, Scalar term,
                        BufferId buffer, Coordinates at) {
      return Stage{.variables = without_constants(std::move(variables)),
                   .reduction = Reduction{Operation::add, std::move(reduced), std::move(term)},
                   .stores = {{buffer, std::move(at), make_reduced(kType)}}};
    };
    const Coordinates pixel = {fresh_variable(size_),
                               fresh_variable(plan_.buffers[strip].shape[1])};
    const BufferId energies = add_buffer(extents_of(pixel), Storage::local);
    const Scalar element = make_load(kType, strip, {pixel[0], pixel[1], channel});
    const auto energy = [&](const Expr& row, const Expr& column) {
      return make_load(kType, energies, {row, column});
    };

    // Each column of outputs gets the energy of its tile, so that the last stage needs no gather.
    const Expr offset = fresh_variable(size_);
    const Expr start = tiles_[1] * steps_[1];
    const BufferId wholes = add_buffer({extent_of(tiles_[1]) * steps_[1]}, Storage::local);
    Stage tiles =
        sum({tiles_[1]}, {pixel[0], offset}, energy(pixel[0], start + offset), wholes, {});
    tiles.stores.resize(steps_[1], tiles.stores[0]);
    for (int column = 0; column < steps_[1]; ++column)
      tiles.stores[column].coordinates = {start + column};

    const Expr within = fresh_variable(steps_[0]);
    const Expr row = minimum(within, extent_of(down.output) - 1 - tiles_[0] * steps_[0]);
    Scalar window = energy(row, across.output);
    for (int tap = 1; tap < down.taps * across.taps; ++tap) {
      window = apply(Operation::add,
                     {window, energy(row + tap / across.taps, across.output + tap % across.taps)});
    }
    const Scalar whole = make_load(kType, wholes, {across.output});
    const Scalar fits = apply(
        Operation::bitwise_and,
        {apply(Operation::less,
               {whole, make_number(kType, std::numeric_limits<double>::infinity())}),
         apply(Operation::less_or_equal,
               {whole,
                apply(Operation::multiply, {window, make_number(kType, kMostEnergyOverWindow)})})});
    return {sum(pixel, {channel}, apply(Operation::multiply, {element, element}), energies, pixel),
            tiles,
            sum({}, without_constants({within, across.output}),
                apply(Operation::select, {fits, make_number(kType, 0), make_number(kType, 1)}),
                misfits, place)};
  }

  /// The second element of a tile's second row has a part of every weight, and so is finite only
  /// if they all are.
  Stage decide_on_fallback(BufferId sums, const Scalar& misfits) {
    const Scalar zero = make_number(kType, 0);
    const Scalar sum = make_load(kType, sums, in_tile(size_ + 1, convolution_.column));
    const Scalar all = apply(Operation::add, {make_reduced(kType), misfits});
    const BufferId flag = add_buffer({}, Storage::local);
    plan_.buffers[flag].type = ElementType::boolean;
    return {
        .reduction = Reduction{Operation::add, without_constants({tiles_[1], convolution_.column}),
                               apply(Operation::multiply, {sum, zero})},
        .stores = {
            {flag, {}, apply(Operation::bitwise_not, {apply(Operation::equal, {all, zero})})}}};
  }

  Stage direct_product(BufferId strip, BufferId results) const {
    const auto& [down, across] = convolution_.axes;
    const Expr& channel = convolution_.channel;
    const Coordinates place = {fresh_variable(steps_[0]),
                               fresh_variable(plan_.buffers[results].shape[1]),
                               convolution_.column};
    const Scalar term =
        apply(Operation::multiply,
              {make_load(kType, strip, {place[0] + down.tap, place[1] + across.tap, channel}),
               weights_.direct()});
    return {.variables = without_constants(place),
            .reduction = Reduction{Operation::add, {down.tap, across.tap, channel}, term},
            .stores = {{results, place, make_reduced(kType)}},
            .is_fallback = true};
  }

  Stage transform_inputs(BufferId strip, BufferId inputs) const {
    const Expr& channel = convolution_.channel;
    return transform_stage(
        {tiles_[1], channel}, transforms_[0].data, transforms_[1].data,
        [&](int row, int column) {
          return make_load(kType, strip, {row, tiles_[1] * steps_[1] + column, channel});
        },
        inputs, [&](int row, int column) { return in_tile((row * size_) + column, channel); });
  }

  /// `outer` counts through the elements, and `inner` through the columns.
  Stage multiply_tiles(BufferId inputs, const Scalar& weight, BufferId sums, const Expr& outer,
                       const Expr& element, const Expr& inner, const Expr& column) const {
    Stage stage;
    stage.variables = without_constants(in_tile(0, inner));
    stage.variables.insert(stage.variables.begin(), outer);
    const Scalar input = make_load(kType, inputs, in_tile(element, convolution_.channel));
    stage.reduction = {
        Operation::add, {convolution_.channel}, apply(Operation::multiply, {input, weight})};
    stage.stores = {{sums, in_tile(element, column), make_reduced(kType)}};
    return stage;
  }

  Kernel product(BufferId inputs, BufferId sums) {
    const Expr element = fresh_variable(size_ * size_);
    const Expr& column = convolution_.column;
    const Scalar weight = weights_.transformed(form_, transforms_, element);
    return {{}, {multiply_tiles(inputs, weight, sums, element, element, column, column)}};
  }

  Kernel product_from_taps(BufferId inputs, BufferId sums) {
    const Expr row = fresh_variable(size_);
    const Expr within = fresh_variable(size_);
    const Expr& lane = weights_.lane();
    const Stage first = weights_.transform_row(transforms_, row);
    const Scalar weight =
        make_load(kType, first.stores[0].buffer, {within, convolution_.channel, lane});
    return {without_constants({weights_.panel(), row}),
            {first, multiply_tiles(inputs, weight, sums, within, row * size_ + within, lane,
                                   weights_.panel() * extent_of(lane) + lane)}};
  }

  Stage transform_outputs(BufferId sums, BufferId results) const {
    const Expr& column = convolution_.column;
    return transform_stage(
        {tiles_[1], column}, transforms_[0].back, transforms_[1].back,
        [&](int first, int second) {
          return make_load(kType, sums, in_tile((first * size_) + second, column));
        },
        results,
        [&](int first, int second) {
          return Coordinates{first, tiles_[1] * steps_[1] + second, column};
        });
  }

  /// Rows of the last strip that lie past the end repeat the last row.
  Stage epilogue(BufferId results) const {
    const Expr& column = convolution_.column;
    const auto& [down, across] = convolution_.axes;
    const Expr within = fresh_variable(steps_[0]);
    const Expr start = tiles_[0] * steps_[0];
    const Expr row = minimum(within, extent_of(down.output) - 1 - start);
    Stage epilogue;
    epilogue.variables = {within, across.output, column};
    epilogue.stores = stage_.stores;
    rewrite(
        epilogue,
        [&](const Expr& index) {
          return substitute(index, {{number_of(down.output), start + row}});
        },
        [&](const Scalar& node) {
          return node->kind == ScalarKind::reduced
                     ? make_load(kType, results, {row, across.output, column})
                     : node;
        });
    return epilogue;
  }

  Plan& plan_;
  const Stage& stage_;
  const Convolution& convolution_;
  const Form& form_;
  Weights& weights_;
  int size_;
  bool is_fused_;
  std::array<Transform, 2> transforms_;
  std::array<int, 2> steps_{};
  std::array<Expr, 2> tiles_;
  std::vector<Expr> strips_;
};

void add_forms(const Kernel& kernel, const Convolution& convolution, const std::vector<Form>& forms,
               Plan& plan, const Hardware& hardware) {
  const Stage& stage = kernel.stages[0];
  Weights weights(
      plan, stage, convolution,
      tile_for(convolution,
               std::ranges::max(forms, {},
                                [](const Form& form) { return std::pair(form.steps, form.size); }),
               stage.schedule, hardware)
          .columns());
  for (const Form& form : forms) {
    if (form.size != 0) {
      Rewriter(plan, stage, convolution, form, weights).emit();
      continue;
    }
    Kernel direct{.stages = {stage}, .condition = form.condition, .is_sealed = true};
    direct.stages[0].reduction->term =
        apply(Operation::multiply, {convolution.contraction.left, weights.direct()});
    plan.steps.emplace_back(std::move(direct));
  }
}

}  // namespace

void apply_winograd(Plan& plan, const CostModel& model) {
  for (Step& step : std::exchange(plan.steps, {})) {
    const auto* kernel = std::get_if<Kernel>(&step);
    const auto convolution = kernel ? find_convolution(kernel->stages[0], plan) : std::nullopt;
    const auto forms =
        convolution ? choose_forms(*convolution, *kernel, plan, model) : std::vector<Form>();
    if (convolution && std::ranges::any_of(forms, &Form::size)) {
      add_forms(*kernel, *convolution, forms, plan, model.hardware());
    } else {
      plan.steps.push_back(std::move(step));
    }
  }
}

}  // namespace sessile::plan
