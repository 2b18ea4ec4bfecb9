#include "ops/resampling.h"

#include <cmath>

#include "frontend/onnx/registry.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace sessile::onnx {
namespace {

using namespace ops;

enum class Mapping : uint8_t {
  half_pixel,
  symmetric,
  pytorch,
  align_corners,
  asymmetric,
  tf_nearest,
  crop
};
enum class Rounding : uint8_t { half_down, half_up, down, up };

/// One resized axis. Its scale is a quotient of float64 scalars, so that ties are exact.
struct ResizedAxis {
  int axis = 0;
  Expr size;
  Value numerator;
  Value denominator;
  /// The scale, if it is a whole number.
  std::optional<int64_t> factor;
};

Value real(Builder& builder, const Expr& number) {
  return cast(index_scalar(builder, number), ElementType::float64);
}

std::optional<double> constant_of(const Value& value) {
  const auto constant = evaluate(value);
  return constant ? std::optional(constant->get(0).as_double()) : std::nullopt;
}

bool is_given(const Value& input) { return input && element_count(input.shape()) != 0; }

std::vector<ResizedAxis> by_scales(const Value& input, const std::vector<int>& axes,
                                   const Value& scales) {
  Builder& builder = input.builder();
  if (scales.shape() != Shape{std::ssize(axes)})
    fail("expected {} scales, found {}", axes.size(), describe(scales));
  expect_float(scales);
  std::vector<ResizedAxis> result;
  for (const int axis : axes) {
    const Value scale = take(scales, 0, std::ssize(result));
    ResizedAxis resized{axis, 0, cast(scale, ElementType::float64), real(builder, 1), {}};
    const std::optional<double> fixed = constant_of(scale);
    if (fixed && !(*fixed > 0 && *fixed < 1e9)) fail("the scale {} is out of range", *fixed);
    if (fixed && *fixed == std::floor(*fixed)) {
      resized.factor = std::llround(*fixed);
      resized.size = input.size(axis) * *resized.factor;
    } else {
      const Value size = cast(index_scalar(builder, input.size(axis)), scale.element());
      resized.size = sizes_of(cast(floor(size * scale), ElementType::int64))[0];
    }
    result.push_back(std::move(resized));
  }
  return result;
}

std::vector<ResizedAxis> by_sizes(Call& call, const std::vector<int>& axes,
                                  std::optional<Operation> common) {
  Builder& builder = call.builder();
  const Value input = call.input(0);
  const Shape sizes = sizes_of(call.input(3));
  if (sizes.size() != axes.size()) fail("expected {} sizes, found {}", axes.size(), sizes.size());
  std::vector<ResizedAxis> result;
  Value scale;
  for (const int axis : axes) {
    const Expr& size = sizes[result.size()];
    const auto factor = exact_quotient(size, input.size(axis)).value_or(0).constant();
    result.push_back({axis, size, real(builder, size), real(builder, input.size(axis)),
                      factor > 0 ? factor : std::nullopt});
    if (!common) continue;
    const Value own = result.back().numerator / result.back().denominator;
    scale = scale ? map(*common, {scale, own}) : own;
  }
  if (!common) return result;
  for (ResizedAxis& resized : result) {
    const Expr size =
        sizes_of(cast(floor(scale * resized.denominator + 0.5), ElementType::int64))[0];
    resized = {resized.axis, size, scale, real(builder, 1), {}};
  }
  return result;
}

/// Where each position of the result lies in the input. `crop` holds a start and an end. Which
/// pixel is nearest turns on rounding, and the frameworks round each step to float32.
Value source_positions(Mapping mapping, const ResizedAxis& resized, const Expr& from,
                       const Value& crop, bool is_nearest) {
  Builder& builder = resized.numerator.builder();
  const auto rounded = [&](const Value& value) {
    return is_nearest ? cast(cast(value, ElementType::float32), ElementType::float64) : value;
  };
  const Value x = cast(positions_along(builder, resized.size), ElementType::float64);
  const Value last = real(builder, from - 1);
  const Value gaps = real(builder, resized.size - 1);
  const Value scale = rounded(resized.numerator / resized.denominator);
  const auto unscale = [&](const Value& value) {
    return is_nearest ? rounded(value / scale) : value * resized.denominator / resized.numerator;
  };
  switch (mapping) {
    case Mapping::half_pixel:
      return rounded(unscale(x + 0.5) - 0.5);
    case Mapping::symmetric:
      if (!is_nearest) return last * 0.5 + unscale(x - gaps * 0.5);
      return rounded(rounded((last + 1.0) * 0.5 *
                             (1.0 - rounded((gaps + 1.0) / rounded(scale * (last + 1.0))))) +
                     (x + 0.5) / scale - 0.5);
    case Mapping::pytorch:
      return select(less(0.0, gaps), rounded(unscale(x + 0.5) - 0.5), 0.0);
    case Mapping::align_corners:
      return rounded(rounded(x * last) / maximum(gaps, 1.0));
    case Mapping::asymmetric:
      return unscale(x);
    case Mapping::tf_nearest:
      return select(equal(scale, 1.0), x, unscale(x + 0.5));
    case Mapping::crop:
      break;
  }
  const Value start = take(crop, 0, 0);
  const Value span = rounded(take(crop, 0, 1) - start);
  const Value offset = rounded(rounded(rounded(x * span) * last) / gaps);
  return rounded(
      select(less(0.0, gaps), rounded(start * last) + offset, (start + span * 0.5) * last));
}

Value round_positions(const Value& positions, Rounding rounding) {
  // ONNX Runtime takes what is this near to a tie for one.
  constexpr double kHalf = 0.5 + 1e-6;
  if (rounding == Rounding::down) return floor(positions);
  if (rounding == Rounding::half_up) return floor(positions + kHalf);
  return map(Operation::ceiling, {rounding == Rounding::up ? positions : positions - kHalf});
}

/// Whether a nearest resize by a whole factor just repeats each element.
bool repeats_elements(Mapping mapping, Rounding rounding) {
  if (mapping == Mapping::asymmetric || mapping == Mapping::tf_nearest)
    return rounding == Rounding::down;
  return mapping != Mapping::align_corners && mapping != Mapping::crop &&
         (rounding == Rounding::half_down || rounding == Rounding::half_up);
}

struct Resizer {
  Mapping mapping = Mapping::asymmetric;
  /// If absent, as before opset 11: down when growing, and up when shrinking.
  std::optional<Rounding> rounding;
  Filter filter;
  bool antialias = false;

  Value nearest(const Value& input, const ResizedAxis& resized, const Value& positions) const {
    const int axis = resized.axis;
    if (resized.factor && repeats_elements(mapping, rounding.value_or(Rounding::down))) {
      Shape shape = input.shape();
      shape[axis] = resized.size;
      Coordinates coordinates = axis_variables(shape);
      coordinates[axis] = coordinates[axis] / *resized.factor;
      return view(input, shape, std::move(coordinates));
    }
    const Value rounded = rounding
                              ? round_positions(positions, *rounding)
                              : select(less(resized.numerator, resized.denominator),
                                       round_positions(positions, Rounding::up), floor(positions));
    const Value inside =
        minimum(maximum(rounded, 0.0), real(input.builder(), input.size(axis) - 1));
    return gather(input, cast(inside, ElementType::int64), axis);
  }

  Value sample(const Value& input, const ResizedAxis& resized, const Value& positions) const {
    if (filter.interpolation == Interpolation::nearest) return nearest(input, resized, positions);
    Filter stretched = filter;
    if (antialias) {
      const Value shrinking =
          select(less(0.0, resized.numerator), resized.denominator / resized.numerator, 1.0);
      if (constant_of(shrinking).value_or(2) > 1) stretched.stretch = maximum(shrinking, 1.0);
    }
    const Value is_kept = equal(resized.numerator, resized.denominator);
    return interpolate(input, resized.axis, positions, stretched,
                       constant_of(is_kept) == 0 ? Value() : is_kept);
  }
};

Resizer resizer_of(Call& call, bool is_old) {
  using enum Interpolation;
  Resizer resizer;
  resizer.filter.interpolation = call.choose<Interpolation>(
      "mode", {{"nearest", nearest}, {"linear", linear}, {"bilinear", linear}, {"cubic", cubic}});
  if (is_old) return resizer;
  resizer.mapping = call.choose<Mapping>("coordinate_transformation_mode",
                                         {{"half_pixel", Mapping::half_pixel},
                                          {"half_pixel_symmetric", Mapping::symmetric},
                                          {"pytorch_half_pixel", Mapping::pytorch},
                                          {"align_corners", Mapping::align_corners},
                                          {"asymmetric", Mapping::asymmetric},
                                          {"tf_half_pixel_for_nn", Mapping::tf_nearest},
                                          {"tf_crop_and_resize", Mapping::crop}});
  resizer.rounding =
      call.choose<Rounding>("nearest_mode", {{"round_prefer_floor", Rounding::half_down},
                                             {"round_prefer_ceil", Rounding::half_up},
                                             {"floor", Rounding::down},
                                             {"ceil", Rounding::up}});
  resizer.filter.cubic_coefficient = call.real("cubic_coeff_a", -0.75F);
  resizer.filter.drops_outside = call.flag("exclude_outside");
  resizer.antialias = call.flag("antialias");
  return resizer;
}

Value old_scales(Call& call) {
  return call.has("scales") ? Value(call.builder(), call.float_list("scales")) : call.input(1);
}

Value resize(Call& call, bool is_old) {
  const Value input = call.input(0);
  const Resizer resizer = resizer_of(call, is_old);
  const std::vector<int> axes = call.has("axes")
                                    ? normalize_axes(call.integers("axes"), input.rank())
                                    : axis_range(0, input.rank());
  const Value scales = is_old ? old_scales(call) : call.optional_input(2);
  if (is_given(scales) == (!is_old && is_given(call.optional_input(3))))
    fail("expected either scales or sizes");
  const auto common = call.choose<std::optional<Operation>>("keep_aspect_ratio_policy",
                                                            {{"stretch", std::nullopt},
                                                             {"not_larger", Operation::minimum},
                                                             {"not_smaller", Operation::maximum}});
  const std::vector<ResizedAxis> plan =
      is_given(scales) ? by_scales(input, axes, scales) : by_sizes(call, axes, common);
  const bool crops = resizer.mapping == Mapping::crop;
  Value region = call.optional_input(1);
  if (crops) region = reshape(cast(call.input(1), ElementType::float64), {2, std::ssize(axes)});
  const double outside = call.real("extrapolation_value", 0);

  const bool blends = resizer.filter.interpolation != Interpolation::nearest;
  const bool blends_integers = blends && !is_float(input.element());
  Value result = blends_integers ? cast(input, ElementType::float64)
                 : blends        ? widen(input)
                                 : input;
  for (size_t entry = 0; entry < plan.size(); ++entry) {
    const ResizedAxis& resized = plan[entry];
    if (resized.factor == 1 && !crops) continue;
    const Expr from = input.size(resized.axis);
    const Value positions = source_positions(resizer.mapping, resized, from,
                                             crops ? take(region, 1, entry) : Value(), !blends);
    result = resizer.sample(result, resized, positions);
    if (!crops) continue;
    const Value is_outside = less(positions, 0.0) | less(real(call.builder(), from - 1), positions);
    result = select(along_axis(is_outside, resized.axis, input.rank()),
                    scalar_like(result, outside), result);
  }
  return cast(blends_integers ? round(result) : result, input.element());
}

Value grid_sample(Call& call) {
  using enum Interpolation;
  return sample_grid(call.input(0), call.input(1),
                     call.choose<Interpolation>("mode", {{"linear", linear},
                                                         {"bilinear", linear},
                                                         {"nearest", nearest},
                                                         {"cubic", cubic},
                                                         {"bicubic", cubic}}),
                     call.choose<Border>("padding_mode", {{"zeros", Border::zeros},
                                                          {"border", Border::edge},
                                                          {"reflection", Border::reflect}}),
                     call.flag("align_corners"));
}

Value affine_grid(Call& call) {
  const Value theta = widen(call.input(0));
  const Shape space = part(sizes_of(call.input(1)), 2);
  const auto rank = static_cast<int>(space.size());
  if (theta.rank() != 3 || theta.size(1) != rank || theta.size(2) != rank + 1) {
    fail("the matrices {} do not fit {} spatial axes", describe(theta), rank);
  }
  const auto column = [&](int position) {
    return unsqueeze(take(theta, 2, position), axis_range(1, rank + 1));
  };
  const bool aligns = call.flag("align_corners");
  Value result = column(rank);
  for (int axis = 0; axis < rank; ++axis) {
    const Value x =
        cast(positions_along(call.builder(), space[axis], axis, rank + 1), theta.element());
    const Value size = cast(index_scalar(call.builder(), space[axis]), theta.element());
    const Value unit = aligns ? x * 2.0 / maximum(size - 1.0, 1.0) : (x * 2.0 + 1.0) / size;
    result = result + (unit - 1.0) * column(rank - 1 - axis);
  }
  return cast(result, call.input(0).element());
}

}  // namespace

void add_resampling(Registry& registry) {
  registry.add("AffineGrid", affine_grid);
  registry.add("GridSample", grid_sample);
  registry.add("Resize", [](Call& call) { return resize(call, call.opset() < 11); });
  registry.add("Upsample", [](Call& call) { return resize(call, true); });
}

}  // namespace sessile::onnx
