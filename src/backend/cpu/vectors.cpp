#include "backend/cpu/vectors.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace sessile::cpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;

/// Swaps the blocks of `width` lanes that lie off the diagonal of two rows.
std::pair<Value, Value> exchange(KernelBuilder& builder, Value first, Value second, int width) {
  const int lanes = builder.type_of(first).lanes;
  std::vector<int> low(lanes);
  std::vector<int> high(lanes);
  for (int lane = 0; lane < lanes; ++lane) {
    const bool is_upper = (lane & width) != 0;
    low[lane] = is_upper ? lanes + lane - width : lane;
    high[lane] = is_upper ? lanes + lane : lane + width;
  }
  return {builder.shuffle(first, second, low), builder.shuffle(first, second, high)};
}

}  // namespace

plan::Hardware hardware_of(const CpuTarget& target) {
  // A core's share of the last level is rarely more than this, and cannot be asked for reliably.
  constexpr int64_t kLevel2Multiple = 24;
  return {.lanes = target.vector_bytes / 4,
          .registers = target.vector_registers,
          .nearest_bytes = target.level1_bytes,
          .local_bytes = target.level2_bytes / 2,
          .shared_bytes = kLevel2Multiple * target.level2_bytes};
}

int lanes_for(const plan::Stage& stage, const CpuTarget& target) {
  // Wider values beside 32-bit ones, such as indices, take two vectors each.
  int narrowest = 8;
  plan::visit(roots_of(stage), [&](const Scalar& node) {
    if (node->type != ElementType::boolean) narrowest = std::min(narrowest, size_of(node->type));
  });
  return target.vector_bytes / std::max(narrowest, 4);
}

int narrowed(int lanes, const Expr& variable) {
  const int64_t extent = std::clamp<int64_t>(extent_of(variable).interval().upper, 1, lanes);
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(extent)));
}

bool exceeds_caches(const plan::Buffer& buffer, const CpuTarget& target) {
  const bool is_of_one_run =
      buffer.storage != plan::Storage::local && buffer.storage != plan::Storage::prepared;
  return is_of_one_run && element_count(buffer.shape).interval().lower * size_of(buffer.type) >
                              hardware_of(target).shared_bytes;
}

std::vector<Scalar> stored_values(const plan::Stage& stage) {
  std::vector<Scalar> values;
  values.reserve(stage.stores.size());
  for (const plan::Store& store : stage.stores) values.push_back(store.value);
  return values;
}

std::vector<Scalar> unguarded_leaves(const std::vector<Scalar>& roots) {
  std::vector<Scalar> leaves;
  std::set<const plan::ScalarNode*> seen;
  std::vector<Scalar> pending = roots;
  while (!pending.empty()) {
    const Scalar node = std::move(pending.back());
    pending.pop_back();
    if (!seen.insert(node.get()).second) continue;
    if (node->kind == ScalarKind::load || node->kind == ScalarKind::choice) {
      leaves.push_back(node);
    } else {
      pending.insert(pending.end(), node->operands.begin(), node->operands.end());
    }
  }
  return leaves;
}

bool is_contiguous(const Expr& position, const Expr& variable) {
  const auto stride = stride_of(position, variable);
  return stride == 0 || stride == 1;
}

bool is_contiguous(const Scalar& scalar, const Expr& variable) {
  return std::ranges::all_of(plan::loads_of({scalar}), [&](const Scalar& load) {
    return is_contiguous(load->indices[0], variable);
  });
}

void vector_loop(KernelBuilder& builder, const Expr& variable, int lanes, bool compact,
                 const std::function<void(const Lanes&)>& body, Value first) {
  const Expr extent = extent_of(variable);
  const auto run = [&](Value vector, bool is_masked) {
    const Value start = builder.multiply(vector, builder.integer(lanes));
    builder.bind(variable, start);
    body({variable, lanes,
          is_masked ? builder.first_lanes(builder.subtract(builder.index(extent), start), lanes)
                    : kNoValue});
  };
  if (first == kNoValue) first = builder.integer(0);
  const bool has_tail = extent % lanes != 0;
  if (compact && has_tail) {
    builder.loop(first, builder.index(ceiling_divide(extent, lanes)),
                 [&](Value vector) { run(vector, true); });
    return;
  }
  const Value whole = builder.index(extent / lanes);
  if (first != whole) builder.loop(first, whole, [&](Value vector) { run(vector, false); });
  if (has_tail) builder.branch(builder.holds({extent % lanes - 1}), [&] { run(whole, true); });
}

Value accumulate(KernelBuilder& builder, const plan::Reduction& reduction, Value accumulator,
                 const Lanes& lanes) {
  const Scalar& term = reduction.term;
  if (reduction.operation == Operation::add && term->kind == ScalarKind::operation &&
      term->operation == Operation::multiply && is_float(term->type)) {
    const std::vector<Value> factors = builder.evaluate(term->operands, lanes);
    return builder.apply(Operation::multiply_add, {factors[0], factors[1], accumulator});
  }
  return builder.apply(reduction.operation, {accumulator, builder.evaluate({term}, lanes)[0]});
}

Value reduce_lanes(KernelBuilder& builder, Operation operation, Value vector) {
  for (int half = builder.type_of(vector).lanes / 2; half >= 1; half /= 2) {
    std::vector<int> low(half);
    std::vector<int> high(half);
    std::iota(low.begin(), low.end(), 0);
    std::iota(high.begin(), high.end(), half);
    vector = builder.apply(
        operation, {builder.shuffle(vector, vector, low), builder.shuffle(vector, vector, high)});
  }
  return vector;
}

Value reduce_each(KernelBuilder& builder, Operation operation, std::vector<Value> vectors) {
  for (int width = static_cast<int>(vectors.size()) / 2; width >= 1; width /= 2) {
    for (int row = 0; row < width; ++row) {
      const auto [low, high] = exchange(builder, vectors[row], vectors[row + width], width);
      vectors[row] = builder.apply(operation, {low, high});
    }
  }
  return vectors[0];
}

void transpose(KernelBuilder& builder, Value pointer, int lanes) {
  const auto row_at = [&](int row) {
    return builder.offset(pointer, builder.integer(int64_t{row} * lanes));
  };
  std::vector<Value> rows(lanes);
  for (int row = 0; row < lanes; ++row) rows[row] = builder.load(row_at(row), lanes);
  for (int width = lanes / 2; width >= 1; width /= 2) {
    for (int row = 0; row < lanes; ++row) {
      if ((row & width) != 0) continue;
      std::tie(rows[row], rows[row + width]) =
          exchange(builder, rows[row], rows[row + width], width);
    }
  }
  for (int row = 0; row < lanes; ++row) builder.store(row_at(row), rows[row]);
}

}  // namespace sessile::cpu
