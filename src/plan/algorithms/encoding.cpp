// A product whose weights are dequantised before running would hold them as floats. Here it gets
// their codes instead, packed in words, and decodes them as it multiplies.

#include <fmt/format.h>

#include <bit>
#include <cstring>
#include <numeric>

#include "plan/algorithms/rounding.h"
#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/analysis/quantized.h"
#include "plan/cost/alternatives.h"
#include "plan/ir/arithmetic.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

constexpr ElementType kType = ElementType::float32;
constexpr ElementType kWord = ElementType::uint32;
/// With shorter blocks the scales would take more than the codes.
constexpr int64_t kShortestBlock = 8;
/// Sums of so many products of a byte and four bits fit the int16 that AVX2 adds them in.
constexpr int64_t kLongestRoundedBlock = 32;
constexpr int kPanelVectors = 2;

/// Files often hold float32 scales that came from float16.
bool fits_float16(const Tensor& tensor) {
  constexpr float kLargest = 65504;
  constexpr uint32_t kExtraBits = (1 << 13) - 1;
  for (int64_t position = 0, count = tensor.size(); position < count; ++position) {
    float value = 0;
    std::memcpy(&value, tensor.data.get() + (position * sizeof(float)), sizeof(float));
    const float size = std::abs(value);
    const bool fits = size >= 0x1p-14F
                          ? size <= kLargest && (std::bit_cast<uint32_t>(value) & kExtraBits) == 0
                          : size * 0x1p24F == std::floor(size * 0x1p24F);
    if (!fits) return false;
  }
  return true;
}

/// A product whose weight is in terms of one column and one term.
struct Candidate {
  Contraction contraction;
  Expr column;
  Expr term;
  Quantized weight;
  int64_t block = 0;
  ElementType scale_type = kType;
  ElementType zero_type = kType;
};

/// Replaces the variables by the digits of one.
Expr merged(const std::vector<Expr>& variables, Substitution& digits) {
  const Shape extents = extents_of(variables);
  Expr whole = fresh_variable(element_count(extents));
  const Coordinates values = unflatten(whole, extents);
  for (size_t digit = 0; digit < values.size(); ++digit)
    digits[number_of(variables[digit])] = values[digit];
  return whole;
}

ElementType narrowest_for(const Scalar& scale, const Definitions& definitions, const Plan& plan) {
  const Scalar defined = definitions.definition_of(scale);
  const Scalar& stored = without_widening(defined);
  if (is_narrow_float(stored->type)) return stored->type;
  const bool is_constant = stored->kind == ScalarKind::load && stored->type == kType &&
                           plan.buffers[stored->buffer].storage == Storage::constant;
  return is_constant && fits_float16(plan.buffers[stored->buffer].constant) ? ElementType::float16
                                                                            : kType;
}

bool fits_byte(const Quantized& weight, const Definitions& definitions) {
  Scalar zero = definitions.definition_of(weight.zero);
  if (is(zero, Operation::cast)) zero = Scalar(zero->operands[0]);
  const Range range = definitions.range_of(zero);
  return Range{range.lowest - weight.range.lowest, range.highest - weight.range.lowest}
      .fits<uint8_t>();
}

std::optional<Candidate> find_candidate(const Kernel& kernel, const Definitions& definitions,
                                        const Plan& plan) {
  const Stage& stage = kernel.stages[0];
  const auto contraction =
      kernel.is_sealed || is_preparation(kernel, plan) ? std::nullopt : as_contraction(stage);
  if (!contraction || contraction->right->type != kType || !contraction->batches.empty() ||
      !is_known_before_running(contraction->right, plan) ||
      !element_count(extents_of(stage.reduction->variables)).constant())
    return std::nullopt;
  Substitution digits;
  Candidate found{*contraction, merged(contraction->columns, digits),
                  merged(stage.reduction->variables, digits)};
  const auto weight = as_quantized(substitute(contraction->right, digits), definitions);
  if (!weight) return std::nullopt;
  found.weight = *weight;
  found.block = block_along(*weight, found.term);
  if (found.block < kShortestBlock) return std::nullopt;
  found.contraction.left = substitute(contraction->left, digits);
  found.scale_type = narrowest_for(weight->scale, definitions, plan);
  if (weight->zero && fits_byte(*weight, definitions)) found.zero_type = ElementType::uint8;
  return found;
}

class Encoder {
 public:
  Encoder(Plan& plan, const Stage& stage, Candidate candidate, const Options& options)
      : plan_(plan),
        stage_(stage),
        found_(std::move(candidate)),
        options_(options),
        bits_(std::max<int>(std::bit_ceil<unsigned>(std::bit_width<uint64_t>(
                                found_.weight.range.highest - found_.weight.range.lowest)),
                            2)),
        fields_(kWordBits / bits_),
        width_(int64_t{kPanelVectors} * options.hardware.lanes),
        depth_(extent_of(found_.term).offset()),
        panel_(fresh_variable(ceiling_divide(extent_of(found_.column), width_))),
        lane_(fresh_variable(width_)) {}

  void emit(Rounder& rounder) {
    const int64_t block = found_.block == depth_ ? kLongestRoundedBlock
                                                 : std::gcd(found_.block, kLongestRoundedBlock);
    const bool rounds = stage_.reduction->may_round && options_.multiply_codes &&
                        !found_.weight.meaning && block >= 16 && depth_ > block;
    pack(rounds ? block : fields_);
    if (rounds) return add_rounded(block, rounder);

    // Many rows repay a decoded copy of each panel, and one row decodes in registers.
    const std::array conditions = split_at(element_count(extents_of(found_.contraction.rows)), 2);
    const bool has_whole_words = depth_ % fields_ == 0 && depth_ > fields_ && !has_window();
    const std::vector<Expr>& terms = stage_.reduction->variables;
    const Scalar left = as_contraction(stage_).value_or(Contraction()).left;
    add_product(terms, left, flatten(terms, extents_of(terms)),
                has_whole_words ? conditions[0] : Condition(), 0);
    if (!has_whole_words) return;
    const std::vector digits = {fresh_variable(depth_ / fields_), fresh_variable(fields_)};
    const Expr term = digits[0] * fields_ + digits[1];
    add_product(digits, substitute(found_.contraction.left, {{number_of(found_.term), term}}), term,
                conditions[1], 1);
  }

 private:
  /// A convolution has many rows, and needs its own variables to find them.
  bool has_window() const {
    const Scalar& left = found_.contraction.left;
    return left->kind == ScalarKind::choice && stage_.reduction->variables.size() > 1;
  }

  /// The value for one lane of a panel, and zero where there is no such column or term.
  Scalar in_panel(const Scalar& value, const Expr& term) const {
    const Expr column = panel_ * width_ + lane_;
    return make_choice(
        {extent_of(found_.column) - 1 - column, depth_ - 1 - term},
        substitute(value, {{number_of(found_.column), column}, {number_of(found_.term), term}}),
        make_number(value->type, 0));
  }

  BufferId add_packed(const Expr& row, const Scalar& value,
                      std::optional<Reduction> reduction = {}) {
    const Coordinates place = {panel_, row, lane_};
    const BufferId buffer = plan_.add({value->type,
                                       extents_of(place),
                                       Storage::prepared,
                                       plan_.buffers[stage_.stores[0].buffer].name,
                                       {},
                                       width_});
    Stage stage{without_constants(place),
                std::move(reduction),
                false,
                {{buffer, place, value}},
                stage_.origins};
    plan_.steps.emplace_back(Kernel{.stages = {std::move(stage)}, .is_sealed = true});
    return buffer;
  }

  /// The terms are filled out to a multiple of `grain`.
  void pack(int64_t grain) {
    const Quantized& weight = found_.weight;
    const auto lowest = static_cast<double>(weight.range.lowest);
    const Expr word = fresh_variable(ceiling_divide(depth_, grain) * (grain / fields_));
    const Expr field = fresh_variable(fields_);
    const Scalar code = apply(Operation::subtract, {cast(weight.code, ElementType::int32),
                                                    make_number(ElementType::int32, lowest)});
    const Scalar placed =
        apply(Operation::shift_left, {in_panel(cast(code, kWord), word * fields_ + field),
                                      cast(make_index(shift_of(field, bits_)), kWord)});
    words_ = add_packed(word, make_reduced(kWord), Reduction{Operation::add, {field}, placed});
    plan_.buffers[words_].code_bits = bits_;
    plan_.buffers[words_].decoded_type = without_widening(found_.contraction.right)->type;

    const Expr block = fresh_variable(ceiling_divide(depth_, found_.block));
    const auto by_block = [&](const Scalar& value, ElementType type) {
      return add_packed(block, in_panel(cast(value, type), block * found_.block));
    };
    scales_ = by_block(weight.scale, found_.scale_type);
    zero_ = make_number(kType, 0 - lowest);
    if (weight.zero) zero_ = apply(Operation::add, {cast(weight.zero, kType), zero_});
    if (depends_on(zero_, found_.column) || depends_on(zero_, found_.term))
      zeros_ = by_block(zero_, found_.zero_type);
  }

  void add_product(std::vector<Expr> variables, const Scalar& left, const Expr& term,
                   const Condition& condition, int most_rows) {
    if (condition.holds == 0) return;
    const std::vector<Expr>& columns = found_.contraction.columns;
    const Expr column = flatten(columns, extents_of(columns));
    const auto load = [&](BufferId buffer, const Expr& row) {
      return make_load(plan_.buffers[buffer].type, buffer, {column / width_, row, column % width_});
    };
    const Expr block = found_.block == depth_ ? 0 : term / found_.block;
    const Encoded parts{load(words_, term / fields_),
                        zeros_ < 0 ? zero_ : cast(load(zeros_, block), kType),
                        cast(load(scales_, block), kType), bits_};
    Kernel kernel{.stages = {stage_},
                  .reason = fmt::format("the weights stay in {} bits", bits_),
                  .condition = condition,
                  .is_sealed = true,
                  .most_rows = most_rows};
    kernel.stages[0].reduction = {
        Operation::add, std::move(variables),
        apply(Operation::multiply,
              {left, make_decoded(parts, term % fields_, found_.weight.meaning)})};
    plan_.steps.emplace_back(std::move(kernel));
  }

  void add_rounded(int64_t size, Rounder& rounder) {
    const Expr block = fresh_variable(ceiling_divide(depth_, size));
    const Expr within = fresh_variable(size);
    const Rounded left = rounder.round(found_.contraction.left, found_.contraction.rows,
                                       found_.term, block, within, stage_, plan_.steps);
    add_product({block, within}, make_decoded(left), block * size + within, {}, 0);
    std::get<Kernel>(plan_.steps.back()).reason += ", and multiply activations of 8";
  }

  Plan& plan_;
  const Stage& stage_;
  Candidate found_;
  const Options& options_;
  int bits_;
  int fields_;
  int64_t width_;
  int64_t depth_;
  Expr panel_;
  Expr lane_;
  BufferId words_ = -1;
  BufferId scales_ = -1;
  /// Unless one zero point serves all.
  BufferId zeros_ = -1;
  Scalar zero_;
};

}  // namespace

void encode_weights(Plan& plan, const Options& options) {
  std::map<size_t, Candidate> candidates;
  const Definitions definitions(plan);
  for (size_t position = 0; position < plan.steps.size(); ++position) {
    const auto* kernel = std::get_if<Kernel>(&plan.steps[position]);
    if (auto found = kernel != nullptr ? find_candidate(*kernel, definitions, plan) : std::nullopt)
      candidates.emplace(position, *std::move(found));
  }
  if (candidates.empty()) return;

  Rounder rounder(plan);
  std::vector<Step> steps = std::exchange(plan.steps, {});
  for (size_t position = 0; position < steps.size(); ++position) {
    const auto* kernel = std::get_if<Kernel>(&steps[position]);
    const bool overwrites = kernel != nullptr && !updates_of(*kernel).empty();
    const auto found = candidates.find(position);
    if (found == candidates.end()) {
      plan.steps.push_back(std::move(steps[position]));
    } else {
      Encoder(plan, kernel->stages[0], std::move(found->second), options).emit(rounder);
    }
    if (overwrites) rounder.forget(updates_of(std::get<Kernel>(plan.steps.back())));
  }
  remove_unread_stores(plan);
}

}  // namespace sessile::plan
