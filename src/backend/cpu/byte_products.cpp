// The planner subtracts an activation's zero point before the product, which takes a ninth bit.
// Here the subtraction moves behind it: the sum of (a - zero) * w is that of a * w, less zero times
// the sum of w, which is known before running. Integer sums wrap, so the two are always equal.

#include "backend/cpu/byte_products.h"

#include <algorithm>

#include "backend/cpu/left_operand.h"
#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/passes.h"

namespace sessile::cpu {
namespace {

using plan::BufferId;
using plan::Kernel;
using plan::Scalar;
using plan::ScalarKind;
using plan::Stage;

constexpr ElementType kWide = ElementType::int32;
constexpr ElementType kByte = ElementType::uint8;
constexpr int kBytesInWord = 4;

bool is(const Scalar& node, Operation operation) {
  return node->kind == ScalarKind::operation && node->operation == operation;
}

Scalar integer(ElementType type, int64_t value) {
  return plan::make_literal(Literal::from_integer(type, value));
}

Scalar apply(Operation operation, const Scalar& left, const Scalar& right) {
  return plan::make_operation(operation, left->type, {left, right});
}

/// An int16 that is `byte - zero`.
struct Centred {
  Scalar byte;
  Scalar zero;
};

std::optional<Centred> as_centred(const Scalar& value) {
  if (!is(value, Operation::cast) || value->operands[0]->type != kWide) return std::nullopt;
  const Scalar& steps = value->operands[0];
  const bool has_zero = is(steps, Operation::subtract);
  const Scalar& byte = plan::without_widening(has_zero ? steps->operands[0] : steps);
  Scalar zero = has_zero ? steps->operands[1] : integer(kWide, 0);
  if (const Scalar& narrow = plan::without_widening(zero);
      narrow->kind == ScalarKind::literal && is_integer(narrow->type)) {
    zero = integer(kWide, narrow->literal.as_integer());
  }
  if (byte->type == kByte) return Centred{byte, zero};
  if (byte->type != ElementType::int8) return std::nullopt;
  // Flipping the sign bit adds 128.
  constexpr int64_t kSignBit = 128;
  return Centred{
      apply(Operation::bitwise_xor, plan::make_operation(Operation::bit_cast, kByte, {byte}),
            integer(kByte, kSignBit)),
      zero->kind == ScalarKind::literal ? integer(kWide, zero->literal.as_integer() + kSignBit)
                                        : apply(Operation::add, zero, integer(kWide, kSignBit))};
}

class ByteNarrower {
 public:
  explicit ByteNarrower(plan::Plan& plan)
      : plan_(plan), writers_(count_writers(plan)), is_dense_(find_dense_buffers(plan)) {
    for (plan::Step& step : plan.steps) {
      auto* kernel = std::get_if<Kernel>(&step);
      if (kernel == nullptr) continue;
      for (Stage& stage : kernel->stages) {
        for (const BufferId buffer : reads_of(stage)) readers_[buffer].push_back({kernel, &stage});
        for (const plan::Store& store : stage.stores) {
          values_[store.buffer] = store.value;
          if (!kernel->shared.empty() || kernel->stream.begin != kernel->stream.end)
            written_in_parts_.insert(store.buffer);
        }
      }
    }
  }

  void narrow(plan::Store& store) {
    const plan::Storage storage = plan_.buffers[store.buffer].storage;
    if (store.value->type != ElementType::int16 || writers_[store.buffer] != 1 ||
        is_dense_[store.buffer] ||
        (storage != plan::Storage::workspace && storage != plan::Storage::local)) {
      return;
    }
    const auto centred = as_centred(store.value);
    const std::vector<Reader>& readers = readers_[store.buffer];
    if (!centred || !is_same_everywhere(centred->zero) || !is_small(centred->zero) ||
        !std::ranges::all_of(readers, [&](const Reader& reader) {
          return takes_bytes(*reader.stage, store.buffer, centred->zero);
        })) {
      return;
    }
    plan_.buffers[store.buffer].type = kByte;
    store.value = centred->byte;
    // The readers may be in later kernels.
    for (const Scalar& load : plan::loads_of({centred->zero})) {
      if (is_local(load->buffer)) plan_.buffers[load->buffer].storage = plan::Storage::workspace;
    }
    for (const Reader& reader : readers) convert(*reader.kernel, *reader.stage, centred->zero);
  }

 private:
  struct Reader {
    const Kernel* kernel;
    Stage* stage;
  };

  bool is_local(BufferId buffer) const {
    return plan_.buffers[buffer].storage == plan::Storage::local;
  }

  /// Whether any later stage can evaluate it, and get the same value.
  bool is_same_everywhere(const Scalar& value) const {
    bool is_same = true;
    plan::visit({value}, [&](const Scalar& node) {
      is_same = is_same && node->kind != ScalarKind::reduced &&
                std::ranges::all_of(node->indices,
                                    [](const Expr& index) { return index.constant().has_value(); });
      if (node->kind != ScalarKind::load) return;
      is_same = is_same && writers_[node->buffer] <= 1 &&
                (!is_local(node->buffer) || !written_in_parts_.contains(node->buffer));
    });
    return is_same;
  }

  /// Whether subtracting it from a byte cannot overflow an int16.
  bool is_small(const Scalar& zero) const {
    const Scalar& narrow = plan::without_widening(zero);
    if (size_of(narrow->type) == 1) return true;
    if (zero->kind == ScalarKind::literal) return std::abs(zero->literal.as_integer()) <= UINT8_MAX;
    if (is(zero, Operation::add))
      return is_small(zero->operands[0]) && zero->operands[1]->kind == ScalarKind::literal &&
             is_small(zero->operands[1]);
    const auto stored = zero->kind == ScalarKind::load ? values_.find(zero->buffer) : values_.end();
    return stored != values_.end() && size_of(plan::without_widening(stored->second)->type) == 1;
  }

  static const Scalar& load_in(const Scalar& left) {
    return left->kind == ScalarKind::choice ? left->operands[0] : left;
  }

  bool takes_bytes(const Stage& stage, BufferId buffer, const Scalar& zero) const {
    const auto product = plan::as_contraction(stage);
    if (!product || product->right->type != kWide ||
        plan::without_widening(product->right)->type != ElementType::int8 ||
        !is_known_before_running(product->right, plan_) ||
        !element_count(extents_of(stage.reduction->variables)).constant()) {
      return false;
    }
    const Scalar& left = plan::without_widening(product->left);
    if (left->kind == ScalarKind::choice) {
      // Padding becomes the zero point, which a row of constants has to hold.
      const Scalar& fill = left->operands[1];
      if (fill->kind != ScalarKind::literal || fill->literal.bits != 0 ||
          zero->kind != ScalarKind::literal || zero->literal.as_integer() < 0 ||
          zero->literal.as_integer() > UINT8_MAX) {
        return false;
      }
    }
    return load_in(left)->kind == ScalarKind::load && load_in(left)->buffer == buffer &&
           std::ranges::count(plan::loads_of(stored_values(stage)), buffer,
                              &plan::ScalarNode::buffer) == 0 &&
           is_made_of_words(left, stage.reduction->variables.back(), kBytesInWord);
  }

  /// Adds the kernel that sums the weights of each column, and returns a load of the result.
  Scalar sum_weights(const Kernel& kernel, const Stage& reader, const Scalar& weights) {
    Stage stage;
    stage.variables = outer_variables(kernel, reader);
    std::ranges::copy(reader.variables, std::back_inserter(stage.variables));
    stage.variables = plan::variables_in(weights, stage.variables);
    const Shape shape = extents_of(stage.variables);
    const Coordinates position = {flatten(stage.variables, shape)};
    const BufferId sums = plan_.add({kWide, shape, plan::Storage::prepared, "sums of weights", {}});
    stage.reduction = {Operation::add, reader.reduction->variables, weights};
    stage.stores = {{sums, position, plan::make_reduced(kWide)}};
    inherit(stage, reader);
    plan_.preparation.push_back({{}, {std::move(stage)}});
    return plan::make_load(kWide, sums, position);
  }

  void convert(const Kernel& kernel, Stage& stage, const Scalar& zero) {
    const plan::Contraction product = plan::as_contraction(stage).value_or(plan::Contraction());
    const Scalar& left = plan::without_widening(product.left);
    const Scalar& load = load_in(left);
    Scalar byte = plan::make_load(kByte, load->buffer, load->indices, load->tensor);
    if (left->kind == ScalarKind::choice)
      byte = plan::make_choice(left->indices, byte, integer(kByte, zero->literal.as_integer()));
    stage.reduction->term = apply(
        Operation::multiply, plan::make_operation(Operation::cast, kWide, {byte}), product.right);
    if (zero->kind == ScalarKind::literal && zero->literal.bits == 0) return;
    const Scalar sum =
        apply(Operation::subtract, plan::make_reduced(kWide),
              apply(Operation::multiply, zero, sum_weights(kernel, stage, product.right)));
    rewrite(stage, {},
            [&](const Scalar& node) { return node->kind == ScalarKind::reduced ? sum : node; });
  }

  plan::Plan& plan_;
  std::vector<int> writers_;
  std::vector<bool> is_dense_;
  std::map<BufferId, std::vector<Reader>> readers_;
  std::map<BufferId, Scalar> values_;
  /// Written by kernels that run their stages many times.
  std::set<BufferId> written_in_parts_;
};

}  // namespace

void narrow_to_bytes(plan::Plan& plan) {
  ByteNarrower narrower(plan);
  for (Stage* stage : stages_of(plan)) {
    for (plan::Store& store : stage->stores) narrower.narrow(store);
  }
}

}  // namespace sessile::cpu
