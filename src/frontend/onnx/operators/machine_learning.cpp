// The numeric operators of ai.onnx.ml: what converters write for preprocessing and linear models.

#include <cmath>
#include <numbers>

#include "frontend/onnx/registry.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/special.h"

namespace sessile::onnx {
namespace {

using namespace ops;

Value floats(Call& call, std::string_view name) { return {call.builder(), call.float_list(name)}; }

Value integers(Call& call, std::string_view name) {
  const std::vector<int64_t> values = call.integers(name);
  Tensor list = Tensor::zeros(ElementType::int64, {std::ssize(values)});
  int64_t position = 0;
  for (const int64_t value : values) list.set(position++, Literal::from_integer(list.type, value));
  return {call.builder(), std::move(list)};
}

void refuse_strings(Call& call, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (call.has(name)) fail("{}: strings are not supported", name);
  }
}

/// Results are float32, whatever these are.
Value features(Call& call) {
  const Value input = call.input(0);
  return input.element() == ElementType::float64 ? input : cast(input, ElementType::float32);
}

Value scale(Call& call) {
  const Value x = features(call);
  const auto list = [&](std::string_view name) { return cast(floats(call, name), x.element()); };
  return cast(broadcast_to((x - list("offset")) * list("scale"), x.shape()), ElementType::float32);
}

Value normalize(Call& call) {
  enum class Norm : uint8_t { largest, sum, length };
  const Value x = features(call);
  const std::vector<int> axes = {normalize_axis(-1, x.rank())};
  const auto norm =
      call.choose<Norm>("norm", {{"MAX", Norm::largest}, {"L1", Norm::sum}, {"L2", Norm::length}});
  const Value size = norm == Norm::largest ? reduce(Operation::maximum, x, axes, true)
                     : norm == Norm::sum   ? sum(absolute(x), axes, true)
                                           : square_root(sum(x * x, axes, true));
  return cast(x / select(~equal(size, 0.0), size, 1.0), ElementType::float32);
}

/// NaN is the same as NaN.
Value is_same(const Value& left, const Value& right) {
  return equal(left, right) | (~equal(left, left) & ~equal(right, right));
}

Value impute(Call& call) {
  const Value x = call.input(0);
  const double real = call.real("replaced_value_float", 0);
  const int64_t integer = call.integer("replaced_value_int64", 0);
  const bool is_real = is_float(x.element());
  const Value missing = is_real
                            ? scalar_like(x, real)
                            : scalar(call.builder(), Literal::from_integer(x.element(), integer));
  const Value values =
      is_real ? floats(call, "imputed_value_floats") : integers(call, "imputed_value_int64s");
  return select(is_same(x, missing), broadcast_to(cast(values, x.element()), x.shape()), x);
}

Value extract_features(Call& call) {
  const Value x = call.input(0).rank() == 1 ? unsqueeze(call.input(0), {0}) : call.input(0);
  const Value indices = reshape(call.input(1), {element_count(call.input(1).shape())});
  return gather(x, indices, normalize_axis(-1, x.rank()));
}

/// One sample may come without its axis.
Value as_rows(const Value& x) {
  if (x.rank() == 0) fail("expected a list or a matrix, found {}", describe(x));
  return x.rank() == 1 ? unsqueeze(x, {0})
                       : reshape(x, {x.size(0), element_count(part(x.shape(), 1))});
}

Value join_features(Call& call) {
  std::vector<Value> parts = call.all_inputs();
  const std::vector<int64_t> widths = call.integers("inputdimensions");
  if (widths.size() != parts.size())
    fail("expected {} inputdimensions, found {}", parts.size(), widths.size());
  for (size_t position = 0; position < parts.size(); ++position) {
    const Value rows = as_rows(cast(parts[position], ElementType::float32));
    parts[position] = pad(rows, {0, 0}, {0, widths[position] - rows.size(1)});
  }
  return concatenate(parts, 1);
}

Value linear_scores(Call& call, const Expr& count) {
  const Value rows = as_rows(features(call));
  const Value coefficients = cast(floats(call, "coefficients"), rows.element());
  if (count.offset() < 1 || coefficients.size(0) % count != 0)
    fail("the coefficients do not make {} rows", to_string(count));
  const Value weights = reshape(coefficients, {count, coefficients.size(0) / count});
  const Value scores = matrix_product(rows, transpose(weights, {1, 0}));
  if (!call.has("intercepts")) return scores;
  return scores + conform(cast(floats(call, "intercepts"), rows.element()), {count}, "intercepts");
}

Value transformed(Call& call, const Value& scores) {
  using Transform = Value (*)(const Value&);
  const auto transform = call.choose<Transform>(
      "post_transform",
      {{"NONE", [](const Value& x) { return x; }},
       {"LOGISTIC", [](const Value& x) { return sigmoid(x); }},
       {"SOFTMAX", [](const Value& x) { return softmax(x, {1}); }},
       {"SOFTMAX_ZERO",
        [](const Value& x) {
          return guarded_softmax(select(less(1e-7, absolute(x)), x, -HUGE_VAL), {1});
        }},
       {"PROBIT",
        [](const Value& x) { return inverse_error(x * 2.0 - 1.0) * std::numbers::sqrt2; }}});
  return cast(transform(scores), ElementType::float32);
}

Operands classify(Call& call) {
  call.ignore({"multi_class"});  // It says how the model was trained.
  refuse_strings(call, {"classlabels_strings"});
  const Value labels = integers(call, "classlabels_ints");
  Value scores = linear_scores(
      call, call.has("intercepts") ? floats(call, "intercepts").size(0) : labels.size(0));
  if (scores.size(1) == 1 && labels.size(0) == 2) scores = concatenate({-scores, scores}, 1);
  call.builder().unify(labels.size(0), scores.size(1), "the numbers of labels and of classes");
  return {gather(labels, position_of_extreme(Operation::maximum, scores, 1, false, false), 0),
          transformed(call, scores)};
}

Value encode_one_hot(Call& call) {
  refuse_strings(call, {"cats_strings"});
  const Value x = cast(call.input(0), ElementType::int64);
  const Value is_hot = equal(unsqueeze(x, {x.rank()}), integers(call, "cats_int64s"));
  if (!call.flag("zeros", true)) {
    const Value is_known = reduce(Operation::maximum, is_hot, {x.rank()}, false);
    const Value all = reduce(Operation::minimum, is_known, axis_range(0, x.rank()), false);
    call.builder().require(expressions_of(cast(all, ElementType::int64))[0] - 1,
                           "a value is in no category");
  }
  return cast(is_hot, ElementType::float32);
}

Value encode_labels(Call& call) {
  refuse_strings(call, {"keys_strings", "values_strings", "classes_strings"});
  call.ignore({"default_string", "default_float", "default_int64"});
  const auto list = [&](const std::string& name) {
    if (call.has(name + "_tensor")) return Value(call.builder(), call.tensor(name + "_tensor"));
    return call.has(name + "_floats") ? floats(call, name + "_floats")
                                      : integers(call, name + "_int64s");
  };
  const Value x = call.input(0);
  const Value keys = list("keys");
  const Value values = conform(list("values"), {keys.size(0)}, "the values");
  const Value otherwise = call.has("default_tensor")
                              ? as_scalar(Value(call.builder(), call.tensor("default_tensor")))
                          : is_float(values.element())
                              ? scalar_like(values, call.real("default_float", -0.0F))
                              : index_scalar(call.builder(), call.integer("default_int64", -1));
  // Of equal keys the last wins.
  const Value numbers = cast(positions_along(call.builder(), keys.size(0)), ElementType::int32);
  const Value found =
      reduce(Operation::maximum, select(is_same(unsqueeze(x, {x.rank()}), keys), numbers, -1.0),
             {x.rank()}, false);
  return select(less(found, 0.0), cast(otherwise, values.element()), gather(values, found, 0));
}

}  // namespace

void add_machine_learning(Registry& registry) {
  registry.add("ai.onnx.ml.ArrayFeatureExtractor", extract_features);
  registry.add("ai.onnx.ml.Binarizer", [](Call& call) {
    const Value x = call.input(0);
    return cast(less(call.real("threshold", 0), cast(x, ElementType::float64)), x.element());
  });
  registry.add("ai.onnx.ml.FeatureVectorizer", join_features);
  registry.add("ai.onnx.ml.Imputer", impute);
  registry.add("ai.onnx.ml.LabelEncoder", encode_labels);
  registry.add_general("ai.onnx.ml.LinearClassifier", classify);
  registry.add("ai.onnx.ml.LinearRegressor", [](Call& call) {
    return transformed(call, linear_scores(call, call.integer("targets", 1)));
  });
  registry.add("ai.onnx.ml.Normalizer", normalize);
  registry.add("ai.onnx.ml.OneHotEncoder", encode_one_hot);
  registry.add("ai.onnx.ml.Scaler", scale);
}

}  // namespace sessile::onnx
