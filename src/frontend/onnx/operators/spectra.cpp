// Fourier transforms and mel filters.

#include "frontend/onnx/registry.h"
#include "ops/elementwise.h"
#include "ops/fourier.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace sessile::onnx {
namespace {

using namespace ops;

/// The signal is [..., samples, 1 or 2], and so is the result, which has `count` samples.
Value transform(const Value& signal, const Expr& length, const Expr& count, bool is_inverse) {
  if (signal.size(-1) != 1 && signal.size(-1) != 2)
    fail("expected a last dimension of 1 or 2, found {}", describe(signal));
  const Value whole = fourier_transform(move_axis(signal, -1, -2), length, is_inverse);
  const Value both = move_axis(slice(whole, whole.rank() - 1, 0, minimum(count, length)), -1, -2);
  return is_inverse ? both / cast(index_scalar(signal.builder(), length), both.element()) : both;
}

Expr size_from(const Value& scalar) { return sizes_of(reshape(scalar, {1}))[0]; }

Value fourier(Call& call) {
  const Value input = call.input(0);
  expect_float(input);
  const int axis = normalize_axis(
      call.opset() < 20 ? call.integer("axis", 1)
                        : (call.optional_input(2) ? call.constant_integer(2, "the axis") : -2),
      input.rank());
  const int last = input.rank() - 1;
  if (axis == last) fail("the last axis holds real and imaginary parts, and cannot be transformed");
  const bool is_inverse = call.flag("inverse");
  const bool is_half = call.flag("onesided");
  const bool restores = is_inverse && is_half;
  Value signal = move_axis(input, axis, last - 1);
  const Expr length = call.optional_input(1)
                          ? size_from(call.input(1))
                          : (restores ? maximum(2 * signal.size(-2) - 2, 0) : signal.size(-2));
  if (restores) signal = move_axis(with_mirror_images(move_axis(signal, -1, -2), length), -1, -2);
  Value result =
      transform(signal, length, is_half && !is_inverse ? length / 2 + 1 : length, is_inverse);
  if (restores) result = slice(result, last, 0, 1);
  return cast(move_axis(result, last - 1, axis), input.element());
}

Value short_time_fourier(Call& call) {
  // PyTorch's exporter leaves out the last axis of a real signal.
  const Value signal = call.input(0).rank() == 2 ? unsqueeze(call.input(0), {2}) : call.input(0);
  expect_float(signal);
  if (signal.rank() != 3) fail("expected a signal of rank 2 or 3, found {}", describe(signal));
  call.builder().require(size_from(call.input(1)) - 1, "the frame step must be positive");
  const Expr step = maximum(size_from(call.input(1)), 1);
  const Value window = call.optional_input(2);
  Expr length = window ? window.size(0) : signal.size(1);
  if (const Value stated = call.optional_input(3))
    length = window ? call.builder().unify(length, size_from(stated),
                                           "the frame's and the window's lengths")
                    : size_from(stated);
  call.builder().require(signal.size(1) - length, "the frame is longer than the signal");
  const Shape shape = {signal.size(0), maximum((signal.size(1) - length) / step + 1, 0), length,
                       signal.size(2)};
  const Coordinates at = axis_variables(shape);
  Value frames = widen(view(signal, shape, {at[0], at[1] * step + at[2], at[3]}));
  if (window) frames = frames * along_axis(cast(window, frames.element()), 2, 4);
  return cast(
      transform(frames, length, call.flag("onesided", true) ? length / 2 + 1 : length, false),
      signal.element());
}

/// Triangles over the bins of a spectrum, whose corners are evenly spaced in mels.
Value mel_weights(Call& call) {
  constexpr double kKneeHertz = 700;
  const auto real_input = [&](int position) {
    return cast(as_scalar(call.input(position)), ElementType::float64);
  };
  const auto positions = [&](const Expr& count, int axis) {
    return cast(positions_along(call.builder(), count, axis, 2), ElementType::float64);
  };
  // The factor of the mel scale cancels.
  const Value lowest = logarithm_one_plus(real_input(3) / kKneeHertz);
  const Value step =
      (logarithm_one_plus(real_input(4) / kKneeHertz) - lowest) / (real_input(0) + 2.0);
  const Value bands = positions(size_from(call.input(0)), 1);
  const auto corner = [&](double offset) {
    const Value hertz = exponential_minus_one((bands + offset) * step + lowest) * kKneeHertz;
    return floor(hertz * (real_input(1) + 1.0) / real_input(2));
  };
  const Value bins = positions(size_from(call.input(1)) / 2 + 1, 0);
  const Value peak = corner(1);
  const Value reach = select(less(bins, peak), peak - corner(0), corner(2) - peak);
  return cast(maximum(1.0 - absolute(bins - peak) / maximum(reach, 1.0), 0.0),
              call.type("output_datatype", ElementType::float32));
}

}  // namespace

void add_spectra(Registry& registry) {
  registry.add("DFT", fourier);
  registry.add("MelWeightMatrix", mel_weights);
  registry.add("STFT", short_time_fourier);
}

}  // namespace sessile::onnx
