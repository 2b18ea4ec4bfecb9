// What each form of a convolution costs, and which are kept.

#include <algorithm>
#include <bit>

#include "plan/algorithms/winograd/convolution.h"
#include "plan/analysis/access.h"
#include "plan/cost/alternatives.h"

namespace sessile::plan::winograd {
namespace {

constexpr std::array kSizes = {0, 4, 6};
/// Each larger tile has more rounding error, and takes longer to compile, so it must win clearly.
constexpr std::array kHandicaps = {1.0, 1.15, 1.25};
constexpr double kElementBytes = 4;
constexpr int64_t kMostKeptWeights = 3 << 20;

// For each vector of a transformed tile and each element of the tile's side, with loads and spills.
constexpr double kInputInstructions = 2;
constexpr double kOutputInstructions = 2;
/// For each vector of a strip, which is copied and checked; for each pixel; and for the strip.
constexpr double kCopyInstructions = 6;
constexpr double kPixelInstructions = 16;
constexpr double kStripInstructions = 600;
/// For each vector of transformed weights.
constexpr double kWeightInstructions = 8;
constexpr double kFewestRows = 24;

Expr count_tiles(const Convolution& convolution, int size) {
  const auto& [down, across] = convolution.axes;
  return element_count(extents_of(convolution.images)) * down.tiles(size) * across.tiles(size);
}

Expr count_pixels(const Convolution& convolution) {
  return element_count(extents_of(convolution.contraction.rows));
}

class Pricer {
 public:
  Pricer(const Convolution& convolution, const Form& form, const CostModel& model)
      : convolution_(convolution),
        form_(form),
        model_(model),
        tile_(tile_for(convolution, form, {}, model.hardware())),
        elements_(form.size * form.size),
        channels_(static_cast<double>(typical_count({convolution.channel}))),
        columns_(static_cast<double>(typical_count({convolution.column}))),
        tiles_(model.sizes().of(count_tiles(convolution, form.size))),
        strip_tiles_(model.sizes().of(convolution.axes[1].tiles(form.size))),
        strips_(tiles_ / strip_tiles_),
        pixels_(model.sizes().of(count_pixels(convolution))) {}

  Figures seconds() const {
    const bool transforms_apart =
        !convolution_.has_fixed_weights && form_.steps != Form::Steps::separate_from_taps;
    const Figures weights =
        CostModel::overlapped(weight_transforms(), 2 * stream(weight_bytes(elements_)));
    return (form_.steps == Form::Steps::fused ? fused() : separate()) +
           (transforms_apart ? model_.launch(weights, channels_) : 0);
  }

 private:
  double vectors(double count) const { return std::ceil(count / model_.hardware().lanes); }
  double weight_bytes(double each) const { return each * channels_ * columns_ * kElementBytes; }
  Figures stream(const Figures& bytes) const { return model_.transfer(bytes, bytes); }
  Figures tile_bytes(double channels) const {
    return tiles_ * (elements_ * channels * kElementBytes);
  }

  Figures inputs() const {
    const int halo = convolution_.axes[1].taps - 1;
    const Figures pixels = strips_ * (strip_tiles_ * (form_.size - halo) + halo) * form_.size;
    return model_.instructions(
        tiles_ * (vectors(channels_) * elements_ * form_.size * kInputInstructions) +
        pixels * ((vectors(channels_) * kCopyInstructions) + kPixelInstructions) +
        strips_ * kStripInstructions);
  }

  Figures outputs() const {
    return model_.instructions(tiles_ *
                               (vectors(columns_) * elements_ * form_.size * kOutputInstructions));
  }

  Figures weight_transforms() const {
    return model_.instructions(elements_ * channels_ * vectors(columns_) * kWeightInstructions);
  }

  Figures products(const Figures& rows) const {
    return elements_ * model_.product(tile_, rows, columns_, channels_);
  }

  Figures fused() const {
    const Figures task_strips =
        least_of(parts_of(kFewestRows, strip_tiles_), parts_of(strips_, model_.hardware().workers));
    const Figures tasks = parts_of(strips_, task_strips);
    const double weights = weight_bytes(elements_);
    const Figures local = (tile_bytes(channels_) + tile_bytes(columns_)) / tasks;
    const auto near = static_cast<double>(model_.hardware().local_bytes);
    const Figures transfers =
        model_.weight_transfer(weights) +
        ramp(local + weights, near, 3 * near) * (tasks - 1) * stream(weights) +
        ramp(local, near, 6 * near) * 2 * tasks * stream(local);
    const Figures work =
        CostModel::overlapped(tasks * products(task_strips * strip_tiles_), transfers) +
        CostModel::overlapped(inputs() + outputs(),
                              stream(pixels_ * ((channels_ + columns_) * kElementBytes)));
    return model_.launch(work, tasks);
  }

  Figures separate() const {
    const Figures before = tile_bytes(channels_);
    const Figures after = tile_bytes(columns_);
    const auto move = [&](const Figures& bytes) { return model_.transfer(bytes, before + after); };
    Figures middle = products(tiles_);
    double weights = weight_bytes(elements_);
    if (form_.steps == Form::Steps::separate_from_taps) {
      middle += weight_transforms();
      weights = weight_bytes(convolution_.axes[0].taps * convolution_.axes[1].taps);
    }
    const Figures transfers = model_.weight_transfer(weights) + move(before + 1.5 * after);
    const Figures image = pixels_ * kElementBytes;
    return model_.launch(CostModel::overlapped(inputs(), move(1.5 * before + image * channels_)),
                         strips_) +
           model_.launch(CostModel::overlapped(middle, transfers), form_.size * vectors(columns_)) +
           model_.launch(CostModel::overlapped(outputs(), move(after + 1.5 * image * columns_)),
                         strips_);
  }

  const Convolution& convolution_;
  const Form& form_;
  const CostModel& model_;
  RegisterTile tile_;
  double elements_;
  double channels_;
  double columns_;
  Figures tiles_;
  Figures strip_tiles_;
  Figures strips_;
  Figures pixels_;
};

std::vector<Form> candidates(const Convolution& convolution) {
  std::vector<Form> forms = {{}};
  for (const int size : kSizes) {
    if (size <= std::max(convolution.axes[0].taps, convolution.axes[1].taps)) continue;
    for (const Form::Steps steps :
         {Form::Steps::fused, Form::Steps::separate, Form::Steps::separate_from_taps}) {
      forms.push_back({size, steps});
    }
  }
  return forms;
}

}  // namespace

RegisterTile tile_for(const Convolution& convolution, const Form& form, const Schedule& schedule,
                      const Hardware& hardware) {
  const Expr rows =
      form.size == 0 ? count_pixels(convolution) : count_tiles(convolution, form.size);
  // The weights that a task transforms must stay in its cache, so their panel is narrow.
  if (form.steps == Form::Steps::separate_from_taps)
    return with_rows({1, 2, hardware.lanes}, rows, {}, hardware);
  return best_tile(rows, extent_of(convolution.column), Expr::kLargestSymbol, hardware.lanes,
                   schedule, hardware);
}

std::vector<Form> choose_forms(const Convolution& convolution, const Kernel& kernel,
                               const Plan& plan, const CostModel& model) {
  std::vector<Form> forms = candidates(convolution);
  const Figures direct = model.seconds({&kernel, 1}, plan);
  const auto rank = [](const Form& form) {
    return std::ranges::find(kSizes, form.size) - kSizes.begin();
  };
  // Open sizes may turn out small, and then large transformed weights would be kept in vain.
  const auto is_wasteful = [&](const Form& form) {
    const int64_t pairs = typical_count({convolution.channel, convolution.column});
    return !count_pixels(convolution).constant() && form.steps != Form::Steps::separate_from_taps &&
           pairs * form.size * form.size > kMostKeptWeights;
  };
  std::vector<Figures> seconds;
  for (const Form& form : forms) {
    seconds.push_back(form.size == 0 ? direct : Pricer(convolution, form, model).seconds());
    if (model.sizes().count() == 1)
      forms[seconds.size() - 1].gain = (direct / seconds.back()).mean();
    seconds.back() = seconds.back() * (kHandicaps.at(rank(form)) * (is_wasteful(form) ? 4 : 1));
  }

  const auto usual = [&] {
    const auto least = std::ranges::min_element(
        seconds, {}, [&](const Figures& each) { return (each / direct).mean(); });
    return forms[least - seconds.begin()];
  };
  const auto keep_if = [&](const auto& is_wanted) {
    if (std::ranges::none_of(forms, is_wanted)) return;
    for (size_t position = forms.size(); position-- > 0;) {
      if (is_wanted(forms[position])) continue;
      forms.erase(forms.begin() + static_cast<int64_t>(position));
      seconds.erase(seconds.begin() + static_cast<int64_t>(position));
    }
  };
  const Schedule& schedule = kernel.stages[0].schedule;
  const int64_t size = schedule.choose("winograd", rank(usual()), 0, 2);
  if (schedule.is_given("winograd")) keep_if([&](const Form& form) { return rank(form) == size; });
  if (size != 0) {
    const bool is_fused = schedule.decide("winograd_fused", usual().steps == Form::Steps::fused);
    if (schedule.is_given("winograd_fused")) {
      keep_if([&](const Form& form) {
        return form.size == 0 || (form.steps == Form::Steps::fused) == is_fused;
      });
    }
  }

  const auto& [down, across] = convolution.axes;
  const std::vector conditions =
      choose_by_size(seconds,
                     {count_pixels(convolution), extent_of(down.output) * extent_of(across.output),
                      element_count(extents_of(convolution.images)) * extent_of(down.output)},
                     model);
  std::vector<Form> kept;
  for (size_t position = 0; position < forms.size(); ++position) {
    if (const auto& condition = conditions[position])
      kept.emplace_back(forms[position]).condition = *condition;
  }
  return kept;
}

}  // namespace sessile::plan::winograd
