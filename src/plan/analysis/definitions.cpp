#include "plan/analysis/definitions.h"

#include <algorithm>

#include "plan/analysis/access.h"
#include "plan/analysis/dependences.h"
#include "plan/ir/arithmetic.h"

namespace sessile::plan {
namespace {

constexpr Range kUnknown = {INT32_MIN, INT32_MAX};

Range known(const Range& range) { return range.fits<int16_t>() ? range : kUnknown; }

Range range_of_type(ElementType type) {
  if (size_of(type) != 1) return kUnknown;
  return is_signed_integer(type) ? Range{INT8_MIN, INT8_MAX} : Range{0, UINT8_MAX};
}

Range range_of_elements(const Tensor& tensor) {
  Range range;
  for (int64_t position = 0; position < tensor.size() && range.fits<int16_t>(); ++position) {
    const int64_t element = tensor.get(position).as_integer();
    range = position == 0
                ? Range{element, element}
                : Range{std::min(range.lowest, element), std::max(range.highest, element)};
  }
  return known(range);
}

}  // namespace

Definitions::Definitions(Plan& plan) : plan_(plan) {
  const std::vector<int> counts = count_writers(plan);
  for (Stage* stage : stages_of(plan)) {
    for (const Store& store : stage->stores) {
      if (counts[store.buffer] == 1 && !stage->is_sequential) writers_[store.buffer] = stage;
    }
  }
}

const Store* Definitions::store_of(const Scalar& load) const {
  const auto writer = load->kind == ScalarKind::load ? writers_.find(load->buffer) : writers_.end();
  return writer == writers_.end()
             ? nullptr
             : &*std::ranges::find(writer->second->stores, load->buffer, &Store::buffer);
}

Scalar Definitions::definition_of(const Scalar& load) const {
  const Store* store = store_of(load);
  if (store == nullptr || writers_.at(load->buffer)->reduction ||
      !is_known_before_running(load, plan_))
    return load;
  const auto solution =
      invert(store->coordinates, plan_.buffers[load->buffer].shape, load->indices);
  return solution ? substitute(store->value, *solution) : load;
}

Scalar Definitions::stored_in(const Scalar& load) const {
  const Store* store = store_of(load);
  return store != nullptr ? store->value : nullptr;
}

const Tensor* Definitions::constant_of(const Scalar& load) const {
  const Buffer& buffer = plan_.buffers[load->buffer];
  return buffer.storage == Storage::constant ? &buffer.constant : nullptr;
}

Range Sources::range_of(const Scalar& value, int depth) const {
  constexpr int kDeepest = 8;
  if (is_float(value->type)) return kUnknown;
  if (value->kind == ScalarKind::literal && is_integer(value->type))
    return known({value->literal.as_integer(), value->literal.as_integer()});
  const Range whole = range_of_type(value->type);
  Range range = whole;
  if (depth == kDeepest) return range;
  if (value->kind == ScalarKind::operation) {
    range = range_of_operation(value, depth + 1);
  } else if (value->kind == ScalarKind::load) {
    if (const Scalar stored = stored_in(value)) {
      range = range_of(stored, depth + 1);
    } else if (const Tensor* constant = constant_of(value);
               constant != nullptr && is_signed_integer(value->type) && size_of(value->type) > 1) {
      range = range_of_elements(*constant);
    }
  }
  // What does not fit the type wraps.
  const bool fits = range.lowest >= whole.lowest && range.highest <= whole.highest &&
                    (range.lowest >= 0 || is_signed_integer(value->type));
  return fits && value->type != ElementType::boolean ? known(range) : whole;
}

Range Sources::range_of_operation(const Scalar& value, int depth) const {
  const Operation operation = value->operation;
  const auto operand = [&](size_t position) { return range_of(value->operands[position], depth); };
  if (operation == Operation::cast) return operand(0);
  if (arity(operation) != 2) return kUnknown;
  const Range left = operand(0);
  const Range right = operand(1);
  if (operation == Operation::bitwise_and && right.lowest >= 0) return {0, right.highest};
  if (!left.fits<int16_t>() || !right.fits<int16_t>()) return kUnknown;
  if (operation == Operation::add)
    return {left.lowest + right.lowest, left.highest + right.highest};
  if (operation == Operation::subtract)
    return {left.lowest - right.highest, left.highest - right.lowest};
  if (operation == Operation::shift_right && right.lowest == right.highest && right.lowest >= 0 &&
      right.lowest < 8)
    return {left.lowest >> right.lowest, left.highest >> right.lowest};
  return kUnknown;
}

}  // namespace sessile::plan
