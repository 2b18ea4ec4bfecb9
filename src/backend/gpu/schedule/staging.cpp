#include "backend/gpu/schedule/staging.h"

#include <algorithm>

#include "backend/gpu/schedule/accesses.h"
#include "plan/ir/arithmetic.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;

constexpr int kSmallestAsynchronousCopy = 4;

/// Lines that are not swizzled are a vector or two longer, which spreads them over the banks.
int pitch_of(const TileLayout& layout) {
  const int vectors =
      layout.follows_depth && layout.is_read_in_pairs && size_of(layout.type) > 1 ? 2 : 1;
  return (layout.follows_depth ? layout.depth : layout.side) +
         vectors * kVectorBytes / size_of(layout.type);
}

bool is_plain(const Scalar& value, const loop::Lanes& lanes) {
  switch (value->kind) {
    case ScalarKind::literal:
      return value->literal.bits == 0;
    case ScalarKind::load:
      return value->type != ElementType::boolean &&
             !depends_on(value->indices[0] - lanes.variable, lanes.variable) &&
             exact_quotient(value->indices[0] - lanes.variable, lanes.count);
    case ScalarKind::choice:
      return std::ranges::none_of(
                 value->indices,
                 [&](const Expr& condition) { return depends_on(condition, lanes.variable); }) &&
             is_plain(value->operands[0], lanes) && is_plain(value->operands[1], lanes);
    default:
      return false;
  }
}

bool unpacks_along(const Scalar& operand, const Expr& variable) {
  bool found = false;
  plan::visit({operand}, [&](const Scalar& node) {
    found = found || (is(node, Operation::shift_right) && depends_on(node->operands[1], variable));
  });
  return found;
}

void group_lanes(Fetch& fetch, const Scalar& operand, const std::vector<Expr>& sides,
                 const std::vector<Expr>& depths, int lanes) {
  const bool follows_depth = fetch.follows_depth;
  const Expr lane = plan::fresh_variable(lanes);
  fetch.lanes = {lane, lanes};
  fetch.side = plan::fresh_variable(fetch.side_count / (follows_depth ? 1 : lanes));
  fetch.depth = plan::fresh_variable(fetch.depth_count / (follows_depth ? lanes : 1));
  Substitution values = digits_of(sides, follows_depth ? fetch.side : fetch.side * lanes + lane);
  values.merge(digits_of(depths, follows_depth ? fetch.depth * lanes + lane : fetch.depth));
  fetch.value = plan::rewrite(
      {operand}, [&](const Expr& index) { return substitute(index, values); },
      with_uniform_guards(lane))[0];
}

}  // namespace

int64_t TileLayout::elements() const {
  if (is_narrow_float(type)) return int64_t{side} * depth;
  return int64_t{pitch_of(*this)} * (follows_depth ? side : depth);
}

Expr TileLayout::unswizzled(const Expr& at_side, const Expr& at_depth) const {
  const Expr& line = follows_depth ? at_side : at_depth;
  const Expr& within = follows_depth ? at_depth : at_side;
  // A tile narrower than a line puts several of its rows in each.
  const int width = std::min(follows_depth ? depth : side, kSwizzledLine);
  const int lines = follows_depth ? side : depth;
  return (within / width * lines + line) * width + within % width;
}

Value TileLayout::position(BlockBuilder& builder, const Expr& at_side, const Expr& at_depth) const {
  if (!is_narrow_float(type)) {
    return builder.index(follows_depth ? at_side * pitch_of(*this) + at_depth
                                       : at_depth * pitch_of(*this) + at_side);
  }
  const Expr plain = unswizzled(at_side, at_depth);
  const int piece = kVectorBytes / size_of(type);
  const Value column = builder.index(plain % kSwizzledLine);
  const Value permuted = builder.apply(Operation::bitwise_xor,
                                       {column, builder.index(plain / kSwizzledLine % 8 * piece)});
  return builder.add(permuted, builder.index(plain / kSwizzledLine * kSwizzledLine));
}

int64_t most_tile_bytes(ElementType type, int side, int depth, Unit unit) {
  const TileLayout along{type, side, depth, true, unit == Unit::warp};
  const TileLayout across{type, side, depth, false};
  return std::max(along.elements(), across.elements()) * size_of(type) + along.alignment();
}

Fetch fetch_of(const Scalar& operand, const std::vector<Expr>& sides,
               const std::vector<Expr>& depths, int most_lanes) {
  Fetch fetch{.side_count = count_of(sides), .depth_count = count_of(depths)};
  const std::vector<Access> accesses = accesses_of({operand});
  // Tensor Cores cannot transpose bytes, and the codes in a word are neighbouring terms.
  fetch.follows_depth =
      sides.empty() || operand->type == ElementType::int8 ||
      unpacks_along(operand, depths.back()) ||
      adjacent_bytes(accesses, depths.back()) >= adjacent_bytes(accesses, sides.back());
  const auto is_vector = [&](const Access& access) {
    const auto stride = stride_of(access.position, fetch.lanes.variable);
    return stride == 1 || stride == 0;
  };
  for (int lanes = std::min(kVectorBytes / size_of(operand->type), most_lanes); lanes >= 1;
       lanes /= 2) {
    if (!exact_quotient(fetch.follows_depth ? fetch.depth_count : fetch.side_count, lanes))
      continue;
    group_lanes(fetch, operand, sides, depths, lanes);
    if (std::ranges::all_of(accesses_of({fetch.value}), is_vector)) break;
  }
  fetch.is_plain = is_plain(fetch.value, fetch.lanes) && !plan::loads_of({fetch.value}).empty();
  return fetch;
}

std::optional<StridedMatrix> as_matrix(const Fetch& fetch, const plan::Plan& plan) {
  constexpr int kAlignment = runtime::TileMap::kAlignment;
  // The copy engine's coordinates have 32 bits. The launch checks those of open sizes.
  constexpr int64_t kMostElements = int64_t{INT32_MAX} / 2;
  const Scalar& value = fetch.value;
  if (!fetch.is_plain || !fetch.has_whole_vectors() || value->kind != ScalarKind::load)
    return std::nullopt;
  const auto [along, across] =
      fetch.follows_depth ? std::pair(fetch.depth, fetch.side) : std::pair(fetch.side, fetch.depth);
  const Expr width = extent_of(along) * kAlignment;
  const auto stride = across.constant() ? width : stride_of(value->indices[0], across);
  if (!stride || stride->has_variables() || !is_nonnegative(*stride) || *stride == 0 ||
      !exact_quotient(*stride, kAlignment)) {
    return std::nullopt;
  }
  const Expr rest =
      value->indices[0] - fetch.lanes.variable - along * kAlignment - across * *stride;
  const auto start = exact_quotient(rest, kAlignment);
  const Expr elements = element_count(plan.buffers[value->buffer].shape);
  if (!start || depends_on(rest, along) || depends_on(rest, across) ||
      std::max({estimate(elements) / kAlignment, estimate(width), estimate(extent_of(across))}) >
          kMostElements) {
    return std::nullopt;
  }
  const Expr starts = start->has_variables() ? elements / kAlignment : *start + 1;
  return StridedMatrix{value->buffer, {width, extent_of(across), *stride, starts}, *start};
}

Stager::Stager(BlockBuilder& builder, const Scalar& operand, const std::vector<Expr>& sides,
               const std::vector<Expr>& depths, int side, const Tiling& tiling)
    : Stager(builder, fetch_of(operand, sides, depths, std::min(side, tiling.depth)), side,
             tiling) {}

Stager::Stager(BlockBuilder& builder, Fetch fetch, int side, const Tiling& tiling)
    : builder_(builder),
      layout_{fetch.value->type, side, tiling.depth, fetch.follows_depth,
              tiling.unit != Unit::scalar},
      fetch_(std::move(fetch)),
      is_asynchronous_(builder.target().has_asynchronous_copies() && fetch_.is_plain &&
                       fetch_.lanes.count * size_of(layout_.type) >= kSmallestAsynchronousCopy) {
  builder_.bind(fetch_.lanes.variable, builder_.integer(0));
}

/// `mask` says whether the value is wanted. Lookups must not happen where it is not.
Stager::Source Stager::source_of(const Scalar& value, Value mask) {
  const loop::Lanes where{0, 1, mask, true};
  if (value->kind == ScalarKind::literal) return {};
  if (value->kind == ScalarKind::load)
    return {builder_.address(value->buffer, value->indices[0], where), mask};
  const Value holds = builder_.holds(value->indices, where);
  const Source inside = source_of(value->operands[0], builder_.both(mask, holds));
  const Source outside = source_of(
      value->operands[1], builder_.both(mask, builder_.apply(Operation::bitwise_not, {holds})));
  if (inside.pointer == kNoValue) return outside;
  if (outside.pointer == kNoValue) return inside;
  return {builder_.select(holds, inside.pointer, outside.pointer),
          builder_.apply(Operation::bitwise_or, {inside.is_present, outside.is_present})};
}

int Stager::pieces_per_thread() const {
  return std::max(1, layout_.side * layout_.depth / fetch_.lanes.count / builder_.threads());
}

std::pair<Expr, Expr> Stager::place_of(int piece) const {
  const Expr start = (builder_.thread() + piece * builder_.threads()) * fetch_.lanes.count;
  if (layout_.follows_depth) return {start / layout_.depth, start % layout_.depth};
  return {start % layout_.side, start / layout_.side};
}

void Stager::reserve_registers() {
  registers_.clear();
  if (is_asynchronous_) return;
  const Value zero = builder_.literal(Literal{layout_.type, 0}, fetch_.lanes.count);
  for (int piece = 0; piece < pieces_per_thread(); ++piece)
    registers_.push_back(builder_.variable(zero));
}

void Stager::begin(const Corner& corner, Value tile) {
  const int side_lanes = layout_.follows_depth ? 1 : fetch_.lanes.count;
  const int depth_lanes = layout_.follows_depth ? fetch_.lanes.count : 1;
  for (int piece = 0; piece < pieces_per_thread(); ++piece) {
    const auto [at_side, at_depth] = place_of(piece);
    // Past the side's end a tile repeats the last line, whose sums are dropped. Past the depth's
    // end it holds zeros.
    const Expr side = minimum((corner.side + at_side) / side_lanes, extent_of(fetch_.side) - 1);
    const Expr depth = corner.depth + at_depth;
    builder_.bind(fetch_.side, builder_.index(side));
    builder_.bind(fetch_.depth,
                  builder_.index(minimum(depth / depth_lanes, extent_of(fetch_.depth) - 1)));
    const auto guard =
        simplify({fetch_.depth_count - 1 - depth,
                  zeroes_past_side_ ? fetch_.side_count - 1 - corner.side - at_side : 0});
    const Value is_term =
        guard ? builder_.holds(*guard) : builder_.literal({ElementType::boolean, 0});
    builder_.where(
        {layout_.side * layout_.depth / fetch_.lanes.count - 1 - builder_.thread()}, [&] {
          if (is_asynchronous_) {
            const Source source = source_of(fetch_.value, is_term);
            const Value target =
                builder_.offset(tile, layout_.position(builder_, at_side, at_depth));
            builder_.emit(loop::Opcode::copy, {target, source.pointer, source.is_present},
                          fetch_.lanes.count * size_of(layout_.type));
            return;
          }
          const Value value = builder_.evaluate({fetch_.value}, fetch_.lanes)[0];
          builder_.write(registers_[piece],
                         builder_.select(is_term, value, builder_.like(value, 0)));
        });
  }
}

void Stager::end(Value tile) {
  for (int piece = 0; piece < std::ssize(registers_); ++piece) {
    const auto [at_side, at_depth] = place_of(piece);
    builder_.where(
        {layout_.side * layout_.depth / fetch_.lanes.count - 1 - builder_.thread()}, [&] {
          builder_.store(builder_.offset(tile, layout_.position(builder_, at_side, at_depth)),
                         builder_.read(registers_[piece]));
        });
  }
}

}  // namespace sessile::gpu
