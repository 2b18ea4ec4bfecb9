#include "plan/algorithms/winograd.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/ir/arithmetic.h"

namespace sessile::plan {
namespace {

constexpr ElementType kType = ElementType::float32;
/// Rows of transformed tiles get this many spare elements, so that they do not share cache sets.
constexpr int64_t kRowPadding = 16;
/// An output's error is relative to its whole tile. Even data gives a tile four times the sum of
/// squares of a window, so this bound lets the error grow eightfold.
constexpr double kMostEnergyOverWindow = 256;

using Matrix = std::vector<std::vector<double>>;

/// outputs = back * ((filter * taps) . (data * inputs)), by evaluating polynomials at some points
/// and at infinity, and interpolating.
struct Transform {
  Matrix data;
  Matrix filter;
  Matrix back;
};

Transform make_transform(int size, int taps) {
  // Of the points that binary floats hold exactly, these lose the least accuracy.
  const std::vector<double> points =
      size == 4 ? std::vector<double>{0, 1, -1} : std::vector<double>{0, 0.625, -0.625, 1.5, -1.5};
  const int outputs = size - taps + 1;
  Transform transform{Matrix(size, std::vector<double>(size)),
                      Matrix(size, std::vector<double>(taps)),
                      Matrix(outputs, std::vector<double>(size))};
  for (int row = 0; row < size; ++row) {
    std::vector<double>& polynomial = transform.data[row];
    polynomial[0] = 1;
    double scale = 1;
    for (int other = 0; other < size - 1; ++other) {
      if (other == row) continue;
      for (int power = size - 1; power >= 0; --power) {
        polynomial[power] =
            (power > 0 ? polynomial[power - 1] : 0) - (points[other] * polynomial[power]);
      }
      if (row < size - 1) scale *= points[row] - points[other];
    }
    double power = 1;
    for (int exponent = 0; row < size - 1 && exponent < std::max(taps, outputs);
         ++exponent, power *= points[row]) {
      if (exponent < taps) transform.filter[row][exponent] = power / scale;
      if (exponent < outputs) transform.back[exponent][row] = power;
    }
  }
  transform.filter.back().back() = 1;
  transform.back.back().back() = 1;
  return transform;
}

Scalar combine(const std::vector<double>& coefficients, const std::vector<Scalar>& values) {
  const auto one = std::ranges::find(coefficients, 1.0) - coefficients.begin();
  Scalar sum = one < std::ssize(values) ? values[one] : nullptr;
  for (int position = 0; position < std::ssize(values); ++position) {
    if (position == one || coefficients[position] == 0) continue;
    if (sum && std::abs(coefficients[position]) == 1) {
      sum = make_operation(coefficients[position] > 0 ? Operation::add : Operation::subtract, kType,
                           {sum, values[position]});
      continue;
    }
    const Scalar factor = make_literal(Literal::from_double(kType, coefficients[position]));
    sum = sum ? make_operation(Operation::multiply_add, kType, {values[position], factor, sum})
              : make_operation(Operation::multiply, kType, {values[position], factor});
  }
  return sum;
}

/// A stage that stores `down * element * transpose(across)`.
Stage transform_stage(std::vector<Expr> variables, const Matrix& down, const Matrix& across,
                      const std::function<Scalar(int, int)>& element, BufferId buffer,
                      const std::function<Coordinates(int, int)>& place) {
  std::vector<std::vector<Scalar>> columns(across[0].size());
  for (int column = 0; column < std::ssize(columns); ++column) {
    for (int row = 0; row < std::ssize(down[0]); ++row)
      columns[column].push_back(element(row, column));
  }
  Stage stage;
  stage.variables = without_constants(std::move(variables));
  for (int row = 0; row < std::ssize(down); ++row) {
    std::vector<Scalar> half;
    half.reserve(columns.size());
    for (const std::vector<Scalar>& column : columns) half.push_back(combine(down[row], column));
    for (int column = 0; column < std::ssize(across); ++column) {
      stage.stores.push_back({buffer, place(row, column), combine(across[column], half)});
    }
  }
  return stage;
}

/// An output variable and a reduction variable of which the left operand sees only the sum.
struct Axis {
  Expr output;
  Expr tap;
  int taps = 0;
};

struct Convolution {
  Contraction contraction;
  std::array<Axis, 2> axes;
  std::vector<Expr> images;
  Expr channel;
  Expr column;
  bool has_fixed_weights = true;
  int size = 0;     ///< Of a tile's side.
  double gain = 0;  ///< Zero if the size is not the cost model's.
};

bool sees_only_sum(const Scalar& operand, const Expr& first, const Expr& second, const Plan& plan) {
  bool result = depends_on(operand, first);
  plan::visit({operand}, [&](const Scalar& node) {
    for (const Expr& index :
         node->kind == ScalarKind::load ? std::vector{position_of(node, plan)} : node->indices) {
      const auto stride = stride_of(index, first);
      result = result && stride && stride == stride_of(index, second);
    }
  });
  return result;
}

/// Weights are assumed to come from memory, as they do in any large model.
void choose_tile_size(Convolution& convolution, const Schedule& schedule, const Options& options) {
  constexpr double kWeightBytesPerCycle = 6;
  constexpr double kOperationsPerElement = 14;
  constexpr double kWorthwhileGain = 1.25;
  const auto count = [](const std::vector<Expr>& variables) {
    return static_cast<double>(typical_count(variables));
  };
  const auto& [down, across] = convolution.axes;
  const double speed = options.multiply_adds_per_cycle;
  const double pairs = count({convolution.channel, convolution.column});
  const auto cycles = [&](double rows, double elements) {
    return pairs * elements * std::max(rows / speed, size_of(kType) / kWeightBytesPerCycle);
  };
  const double images = count(convolution.images);
  const double direct =
      cycles(images * count({down.output, across.output}), down.taps * across.taps);
  convolution.gain = kWorthwhileGain;
  for (const int size : {4, 6}) {
    if (size <= std::max(down.taps, across.taps)) continue;
    double tiles = images;
    for (const Axis& axis : convolution.axes) {
      tiles *= static_cast<double>(
          estimate(ceiling_divide(extent_of(axis.output), size - axis.taps + 1)));
    }
    const double transforms = tiles * size * size *
                              (count({convolution.channel}) + count({convolution.column})) *
                              kOperationsPerElement / speed;
    const double for_weights = convolution.has_fixed_weights ? 0 : cycles(0, size * size);
    if (const double gain = direct / (cycles(tiles, size * size) + transforms + for_weights);
        gain > convolution.gain) {
      // The larger tile also has more rounding error and more weights, so it must win clearly.
      if (convolution.size != 0 && gain < kWorthwhileGain * convolution.gain) continue;
      convolution.gain = gain;
      convolution.size = size;
    }
  }
  constexpr std::array kSizes = {0, 4, 6};
  const int usual = convolution.size;
  convolution.size = kSizes.at(
      schedule.choose("winograd", std::ranges::find(kSizes, usual) - kSizes.begin(), 0, 2));
  if (convolution.size <= std::max(down.taps, across.taps)) convolution.size = 0;
  if (convolution.size != usual) convolution.gain = 0;
}

std::optional<Convolution> find_convolution(const Stage& stage, const Plan& plan,
                                            const Options& options) {
  constexpr int64_t kFewestChannels = 32;
  const auto contraction = as_contraction(stage);
  if (options.multiply_adds_per_cycle == 0 || !contraction || contraction->left->type != kType ||
      contraction->right->kind != ScalarKind::load || stage.reduction->variables.size() != 3 ||
      contraction->columns.size() != 1 || !contraction->batches.empty() ||
      is_known_before_running(contraction->left, plan) ||
      std::ranges::any_of(stage.stores, &Store::is_update)) {
    return std::nullopt;
  }
  Convolution convolution{*contraction,
                          {},
                          {},
                          {},
                          contraction->columns[0],
                          is_known_before_running(contraction->right, plan)};
  std::vector<Expr> reduced = stage.reduction->variables;
  size_t found = 0;
  for (const Expr& row : contraction->rows) {
    const auto tap = std::ranges::find_if(reduced, [&](const Expr& variable) {
      const int64_t taps = extent_of(variable).constant().value_or(0);
      return (taps == 3 || taps == 4) && sees_only_sum(contraction->left, row, variable, plan);
    });
    if (tap == reduced.end() || found == 2) {
      convolution.images.push_back(row);
      continue;
    }
    convolution.axes.at(found++) = {row, *tap, static_cast<int>(extent_of(*tap).offset())};
    reduced.erase(tap);
  }
  if (found != 2) return std::nullopt;
  convolution.channel = reduced[0];
  for (const Expr& variable : {convolution.channel, convolution.column}) {
    if (extent_of(variable).constant().value_or(0) < kFewestChannels) return std::nullopt;
  }
  choose_tile_size(convolution, stage.schedule, options);
  return convolution.size == 0 ? std::nullopt : std::optional(convolution);
}

class Rewriter {
 public:
  Rewriter(Plan& plan, Stage stage, Convolution convolution)
      : plan_(plan),
        stage_(std::move(stage)),
        convolution_(std::move(convolution)),
        size_(convolution_.size) {
    for (size_t side = 0; side < 2; ++side) {
      const Axis& axis = convolution_.axes.at(side);
      transforms_.at(side) = make_transform(size_, axis.taps);
      steps_.at(side) = size_ - axis.taps + 1;
      tiles_.at(side) = fresh_variable(ceiling_divide(extent_of(axis.output), steps_.at(side)));
    }
    strips_ = convolution_.images;
    strips_.push_back(tiles_[0]);
    strips_ = without_constants(std::move(strips_));
  }

  /// A strip is one row of tiles. If strips are many, each goes through all the steps in cache.
  /// Otherwise the product is a kernel of its own, so that the weights are read once.
  void emit(const Options& options) {
    const int64_t channels = typical_count({convolution_.channel});
    const int64_t columns = typical_count({convolution_.column});
    const int64_t strips = typical_count(strips_);
    is_fused_ = stage_.schedule.decide(
        "winograd_fused",
        strips * typical_count({tiles_[1]}) * (channels + columns) > 2 * channels * columns &&
            strips >= 2 * options.workers);
    const BufferId inputs = tile_buffer(convolution_.channel);
    const BufferId sums = tile_buffer(convolution_.column);
    const Stage middle = product(inputs, transformed_weights(), sums);
    const Stage copy = copy_strip();
    const BufferId strip = copy.stores[0].buffer;
    const BufferId misfits = is_fused_ ? add_buffer({}, Storage::local)
                                       : add_buffer(extents_of(strips_), Storage::workspace);
    const Coordinates place = is_fused_ ? Coordinates() : strips_;
    std::vector<Stage> stages = count_misfits(strip, misfits, place);
    stages.insert(stages.begin(), copy);
    stages.push_back(transform_inputs(strip, inputs));
    if (is_fused_) {
      stages.push_back(middle);
    } else {
      add_kernel(strips_, std::exchange(stages, {}));
      add_kernel({}, {middle});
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
    Kernel kernel{std::move(shared), std::move(stages), {}, std::move(stream)};
    kernel.reason = fmt::format("Winograd convolution on tiles of {0} by {0}", size_);
    if (convolution_.gain != 0)
      kernel.reason +=
          fmt::format(", expected to be {:.1f} times as fast as direct", convolution_.gain);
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
    shape.back() = ceiling_divide(shape.back(), kRowPadding) * kRowPadding + kRowPadding;
    return add_buffer(std::move(shape), is_fused_ ? Storage::local : Storage::workspace);
  }

  BufferId transformed_weights() {
    const Expr& channel = convolution_.channel;
    const Expr& column = convolution_.column;
    const bool is_fixed = convolution_.has_fixed_weights;
    Stage copy;
    copy.variables = {channel, convolution_.axes[0].tap, convolution_.axes[1].tap, column};
    taps_ =
        add_buffer(extents_of(copy.variables), is_fixed ? Storage::prepared : Storage::workspace);
    plan_.buffers[taps_].copy_reason =
        "Winograd's transform of the weights runs along their columns";
    copy.stores = {{taps_, copy.variables, convolution_.contraction.right}};
    add_kernel({}, {copy});
    const BufferId weights = add_buffer({size_ * size_, extent_of(channel), extent_of(column)},
                                        plan_.buffers[taps_].storage);
    add_kernel(
        {},
        {transform_stage(
            {channel, column}, transforms_[0].filter, transforms_[1].filter,
            [&](int row, int tap) { return make_load(kType, taps_, {channel, row, tap, column}); },
            weights,
            [&](int row, int element) {
              return Coordinates{(row * size_) + element, channel, column};
            })});
    return weights;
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
               make_load(kType, taps_, {channel, down.tap, across.tap, convolution_.column})});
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

  Stage product(BufferId inputs, BufferId weights, BufferId sums) const {
    const Expr element = fresh_variable(size_ * size_);
    Stage stage;
    stage.variables = without_constants(in_tile(0, convolution_.column));
    stage.variables.insert(stage.variables.begin(), element);
    stage.reduction = {
        Operation::add,
        {convolution_.channel},
        make_operation(
            Operation::multiply, kType,
            {make_load(kType, inputs, in_tile(element, convolution_.channel)),
             make_load(kType, weights, {element, convolution_.channel, convolution_.column})})};
    stage.stores = {{sums, in_tile(element, convolution_.column), make_reduced(kType)}};
    return stage;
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
  Stage stage_;
  Convolution convolution_;
  int size_;
  std::array<Transform, 2> transforms_;
  std::array<int, 2> steps_{};
  std::array<Expr, 2> tiles_;
  std::vector<Expr> strips_;
  bool is_fused_ = false;
  BufferId taps_ = -1;
};

}  // namespace

bool prefers_winograd(const Stage& stage, const Plan& plan, const Options& options) {
  return find_convolution(stage, plan, options).has_value();
}

void apply_winograd(Plan& plan, const Options& options) {
  for (Step& step : std::exchange(plan.steps, {})) {
    auto* kernel = std::get_if<Kernel>(&step);
    auto convolution = kernel != nullptr && kernel->stages.size() == 1
                           ? find_convolution(kernel->stages[0], plan, options)
                           : std::nullopt;
    if (convolution) {
      Rewriter(plan, std::move(kernel->stages[0]), *std::move(convolution)).emit(options);
    } else {
      plan.steps.push_back(std::move(step));
    }
  }
}

}  // namespace sessile::plan
