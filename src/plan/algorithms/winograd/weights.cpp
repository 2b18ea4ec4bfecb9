#include "plan/algorithms/winograd/weights.h"

#include "plan/ir/arithmetic.h"

namespace sessile::plan::winograd {

Weights::Weights(Plan& plan, const Stage& stage, const Convolution& convolution, int64_t width)
    : plan_(plan),
      stage_(stage),
      convolution_(convolution),
      width_(width),
      panel_(fresh_variable(ceiling_divide(extent_of(convolution.column), width))),
      lane_(fresh_variable(width)) {
  const auto& [down, across] = convolution.axes;
  const Coordinates place = {panel_, down.tap, across.tap, convolution.channel, lane_};
  Shape shape = extents_of(place);
  // A spare channel keeps the taps from sharing cache sets.
  shape[3] = shape[3] + 1;
  taps_ = add_buffer(shape, convolution.has_fixed_weights ? Storage::prepared : Storage::workspace);
  plan.buffers[taps_].copy_reason = "Winograd's transform of the weights runs along their columns";
  const Expr column = panel_ * width + lane_;
  const Scalar weight = make_choice(
      {extent_of(convolution.column) - 1 - column},
      substitute(convolution.contraction.right, {{number_of(convolution.column), column}}),
      make_number(kType, 0));
  add_kernel(
      {.variables = without_constants({panel_, convolution.channel, down.tap, across.tap, lane_}),
       .stores = {{taps_, place, weight}}},
      {});
}

BufferId Weights::add_buffer(Shape shape, Storage storage) {
  return plan_.add(
      {kType, std::move(shape), storage, plan_.buffers[stage_.stores[0].buffer].name, {}, width_});
}

void Weights::add_kernel(Stage stage, Condition condition) {
  inherit(stage, stage_);
  plan_.steps.emplace_back(Kernel{.stages = {std::move(stage)},
                                  .reason = "the weights of a Winograd convolution",
                                  .condition = std::move(condition),
                                  .is_sealed = true});
}

Scalar Weights::tap(const Expr& down, const Expr& across) const {
  return make_load(kType, taps_, {panel_, down, across, convolution_.channel, lane_});
}

Scalar Weights::direct() const {
  const auto& [down, across] = convolution_.axes;
  const Expr& column = convolution_.column;
  return make_load(kType, taps_,
                   {column / width_, down.tap, across.tap, convolution_.channel, column % width_});
}

Scalar Weights::transformed(const Form& form, const std::array<Transform, 2>& transforms,
                            const Expr& element) {
  const Expr& channel = convolution_.channel;
  const bool is_fixed = convolution_.has_fixed_weights;
  if (!is_fixed || !prepared_.contains(form.size)) {
    prepared_[form.size] =
        add_buffer({form.size * form.size, extent_of(panel_), extent_of(channel), width_},
                   plan_.buffers[taps_].storage);
    add_kernel(transform_stage(
                   {panel_, channel, lane_}, transforms[0].filter, transforms[1].filter,
                   [&](int down, int across) { return tap(down, across); }, prepared_[form.size],
                   [&](int row, int column) {
                     return Coordinates{(row * form.size) + column, panel_, channel, lane_};
                   }),
               is_fixed ? Condition() : form.condition);
  }
  const Expr& column = convolution_.column;
  return make_load(kType, prepared_[form.size],
                   {element, column / width_, channel, column % width_});
}

Stage Weights::transform_row(const std::array<Transform, 2>& transforms, const Expr& row) {
  const Matrix& filter = transforms[0].filter;
  const auto& [down, across] = convolution_.axes;
  Tensor table = Tensor::zeros(kType, {std::ssize(filter), down.taps});
  for (int64_t position = 0; position < table.size(); ++position) {
    table.set(position,
              Literal::from_double(kType, filter[position / down.taps][position % down.taps]));
  }
  const BufferId factors =
      plan_.add({kType, {std::ssize(filter), down.taps}, Storage::constant, "", std::move(table)});
  std::vector<Scalar> halves;
  for (int column = 0; column < across.taps; ++column) {
    Scalar sum = apply(Operation::multiply, {tap(0, column), make_load(kType, factors, {row, 0})});
    for (int each = 1; each < down.taps; ++each) {
      sum = apply(Operation::multiply_add,
                  {tap(each, column), make_load(kType, factors, {row, each}), sum});
    }
    halves.push_back(sum);
  }
  const Expr& channel = convolution_.channel;
  const BufferId local =
      add_buffer({std::ssize(filter), extent_of(channel) + 1, width_}, Storage::local);
  Stage stage{.variables = {channel, lane_}};
  for (Scalar& value : multiply(transforms[1].filter, halves))
    stage.stores.push_back({local, {std::ssize(stage.stores), channel, lane_}, std::move(value)});
  return stage;
}

}  // namespace sessile::plan::winograd
