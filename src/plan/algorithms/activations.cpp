#include "plan/algorithms/activations.h"

#include <algorithm>
#include <cmath>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/analysis/padded_load.h"
#include "plan/ir/arithmetic.h"

namespace sessile::plan {
namespace {

constexpr ElementType kWide = ElementType::int32;
constexpr int kSignBit = 128;

/// Flipping the sign bit adds or subtracts 128.
Scalar as_byte(const Scalar& byte, ElementType type) {
  if (byte->type == type) return byte;
  return apply(Operation::bitwise_xor,
               {make_operation(Operation::bit_cast, type, {byte}), make_literal({type, kSignBit})});
}

/// The largest of some dequantised codes is the largest code, dequantised.
std::optional<PaddedLoad> as_pool(const Stage& stage, BufferId wide, const Quantized& value) {
  if (!stage.reduction || !stage.reduction->term || stage.is_sequential ||
      stage.reduction->operation != Operation::maximum ||
      value.scale->kind != ScalarKind::literal || !(value.scale->literal.as_double() > 0) ||
      std::isinf(value.scale->literal.as_double()))
    return std::nullopt;
  const auto term = as_padded_load(stage.reduction->term);
  return term && term->load->buffer == wide && (term->guard.empty() || term->fill == -INFINITY)
             ? term
             : std::nullopt;
}

}  // namespace

Scalar steps_of(const Quantized& value) {
  const Scalar code = cast(value.code, kWide);
  return value.zero ? apply(Operation::subtract, {code, cast(value.zero, kWide)}) : code;
}

Range range_of_steps(const Quantized& value, const Definitions& definitions) {
  const Range zero = value.zero ? definitions.range_of(value.zero) : Range();
  return {std::max<int64_t>(value.range.lowest - zero.highest, INT32_MIN),
          std::min<int64_t>(value.range.highest - zero.lowest, INT32_MAX)};
}

bool Activations::is_same_everywhere(const Scalar& value) const {
  bool is_same = true;
  plan::visit({value}, [&](const Scalar& node) {
    is_same = is_same && node->kind != ScalarKind::reduced &&
              std::ranges::none_of(node->indices, &Expr::has_variables);
    if (node->kind != ScalarKind::load || definitions_.store_of(node) != nullptr) return;
    // Anything else may be updated in place.
    const Storage storage = plan_.buffers[node->buffer].storage;
    is_same = is_same && (storage == Storage::constant || storage == Storage::input);
  });
  return is_same;
}

std::optional<Quantized> Activations::find(const Scalar& load) const {
  const Store* source = definitions_.store_of(load);
  if (source == nullptr || is_known_before_running(load, plan_)) return std::nullopt;
  auto found = as_quantized(source->value, definitions_);
  if (!found || found->meaning || (found->scale && !is_same_everywhere(found->scale)) ||
      !range_of_steps(*found, definitions_).fits<int16_t>())
    return std::nullopt;
  return found;
}

Scalar Activations::zero_of_bytes(const Quantized& value) const {
  const ElementType type = without_widening(value.code)->type;
  if (size_of(type) != 1 || !is_integer(type) || (value.zero && !is_same_everywhere(value.zero)) ||
      (is_signed_integer(type) && !is_signed_integer(value.code->type)))
    return nullptr;
  const int shift = type == byte_ ? 0 : (is_signed_integer(type) ? kSignBit : -kSignBit);
  const Range zero = value.zero ? definitions_.range_of(value.zero) : Range();
  if (zero.lowest == zero.highest)
    return make_number(kWide, static_cast<double>(zero.lowest + shift));
  return apply(Operation::add, {cast(value.zero, kWide), make_number(kWide, shift)});
}

BufferId Activations::add_copy(BufferId wide, const Scalar& value) {
  const auto [entry, is_new] = copies_.try_emplace({wide, value->type});
  if (!is_new) return entry->second;
  entry->second = plan_.add(
      {value->type, plan_.buffers[wide].shape, Storage::workspace, plan_.buffers[wide].name});
  std::vector<Store>& stores = definitions_.writer_of(wide).stores;
  stores.push_back(
      {entry->second, std::ranges::find(stores, wide, &Store::buffer)->coordinates, value});
  return entry->second;
}

BufferId Activations::bytes_of(BufferId wide, const Quantized& value) {
  return add_copy(wide, as_byte(without_widening(value.code), byte_));
}

BufferId Activations::steps_of(BufferId wide, const Quantized& value) {
  return add_copy(wide, cast(plan::steps_of(value), ElementType::int16));
}

bool Activations::takes_bytes(const Stage& reader, BufferId wide, const Quantized& value) const {
  if (!reader.reduction || !reader.reduction->term || as_pool(reader, wide, value)) return true;
  // A product would dequantise each element many times.
  const bool repeats = factors_of(reader) && typical_count(all_variables(reader)) >
                                                 estimate(element_count(plan_.buffers[wide].shape));
  return !repeats ||
         std::ranges::count(loads_of({reader.reduction->term}), wide, &ScalarNode::buffer) == 0;
}

void Activations::read_bytes(Stage& reader, const Store& source, const Quantized& value) {
  const ElementType type = source.value->type;
  const BufferId bytes = bytes_of(source.buffer, value);
  const auto dequantized = [&](const Scalar& byte) {
    return apply(Operation::multiply,
                 {cast(apply(Operation::subtract, {cast(byte, kWide), zero_of_bytes(value)}), type),
                  value.scale});
  };
  if (const auto pool = as_pool(reader, source.buffer, value)) {
    const Scalar nothing = make_number(kWide, INT32_MIN);
    const Scalar largest = make_reduced(kWide);
    const Scalar result =
        apply(Operation::select, {apply(Operation::equal, {largest, nothing}),
                                  make_number(type, -INFINITY), dequantized(largest)});
    rewrite(reader, {},
            [&](const Scalar& node) { return node->kind == ScalarKind::reduced ? result : node; });
    reader.reduction->term = make_choice(
        pool->guard, cast(make_load(byte_, bytes, pool->load->indices), kWide), nothing);
  }
  rewrite(reader, {}, [&](const Scalar& node) {
    const bool is_source = node->kind == ScalarKind::load && node->buffer == source.buffer;
    return is_source ? dequantized(make_load(byte_, bytes, node->indices)) : node;
  });
}

void Activations::replace_floats() {
  const std::vector<bool> is_dense = find_dense_buffers(plan_);
  std::map<BufferId, std::vector<Stage*>> readers;
  for (Stage* stage : stages_of(plan_)) {
    for (const BufferId buffer : reads_of(*stage)) readers[buffer].push_back(stage);
  }
  for (const auto& [wide, stages] : readers) {
    if (plan_.buffers[wide].type != ElementType::float32 ||
        plan_.buffers[wide].storage != Storage::workspace || is_dense[wide])
      continue;
    const Scalar any = make_load(ElementType::float32, wide, {});
    const auto value = find(any);
    if (!value || !zero_of_bytes(*value)) continue;
    // The copy's store may move this one.
    const Store source = *definitions_.store_of(any);
    const bool is_exact =
        is(source.value, Operation::multiply) && value->scale->type == source.value->type;
    if (is_exact && std::ranges::all_of(stages, [&, id = wide](const Stage* each) {
          return takes_bytes(*each, id, *value);
        })) {
      for (Stage* reader : stages) read_bytes(*reader, source, *value);
    }
  }
}

}  // namespace sessile::plan
