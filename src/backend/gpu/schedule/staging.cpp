#include "backend/gpu/schedule/staging.h"

#include <algorithm>

#include "backend/gpu/schedule/accesses.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;

constexpr int kSmallestAsynchronousCopy = 4;

/// Lines that are not swizzled are a vector or two longer, which spreads them over the banks.
int pitch_of(const TileLayout& layout) {
  const int vectors = layout.follows_depth && layout.is_read_in_pairs ? 2 : 1;
  return (layout.follows_depth ? layout.depth : layout.side) +
         vectors * kVectorBytes / size_of(layout.type);
}

}  // namespace

int64_t TileLayout::elements() const {
  if (is_narrow_float(type)) return int64_t{side} * depth;
  return int64_t{pitch_of(*this)} * (follows_depth ? side : depth);
}

Value TileLayout::position(BlockBuilder& builder, const Expr& at_side, const Expr& at_depth) const {
  const Expr& line = follows_depth ? at_side : at_depth;
  const Expr& within = follows_depth ? at_depth : at_side;
  if (!is_narrow_float(type)) return builder.index(line * pitch_of(*this) + within);
  // A tile narrower than a line puts several of its rows in each.
  const int width = std::min(follows_depth ? depth : side, kSwizzledLine);
  const int lines = follows_depth ? side : depth;
  const Expr plain = (within / width * lines + line) * width + within % width;
  const int piece = kVectorBytes / size_of(type);
  const Value column = builder.index(plain % kSwizzledLine);
  const Value permuted = builder.apply(Operation::bitwise_xor,
                                       {column, builder.index(plain / kSwizzledLine % 8 * piece)});
  return builder.add(permuted, builder.index(plain / kSwizzledLine * kSwizzledLine));
}

Stager::Stager(BlockBuilder& builder, const Scalar& operand, const std::vector<Expr>& sides,
               const std::vector<Expr>& depths, int side, const Tiling& tiling)
    : builder_(builder),
      layout_{operand->type, side, tiling.depth, true, tiling.unit != Unit::scalar},
      side_count_(count_of(sides)),
      depth_count_(count_of(depths)) {
  const std::vector<Access> accesses = accesses_of({operand});
  layout_.follows_depth = sides.empty() || adjacent_bytes(accesses, depths.back()) >=
                                               adjacent_bytes(accesses, sides.back());
  const Expr& contiguous = layout_.follows_depth ? depth_count_ : side_count_;
  const auto is_vector = [&](const Access& access) {
    const auto stride = stride_of(access.position, lanes_.variable);
    return stride == 1 || stride == 0;
  };
  const int width = size_of(operand->type);
  for (int lanes = std::min(kVectorBytes / width, layout_.follows_depth ? tiling.depth : side);
       lanes >= 1; lanes /= 2) {
    if (!exact_quotient(contiguous, lanes)) continue;
    value_ = in_groups(operand, sides, depths, lanes);
    if (std::ranges::all_of(accesses_of({value_}), is_vector)) break;
  }
  is_asynchronous_ = builder.target().has_asynchronous_copies() &&
                     lanes_.count * width >= kSmallestAsynchronousCopy && is_plain(value_) &&
                     !plan::loads_of({value_}).empty();
  builder_.bind(lanes_.variable, builder_.integer(0));
}

Scalar Stager::in_groups(const Scalar& operand, const std::vector<Expr>& sides,
                         const std::vector<Expr>& depths, int lanes) {
  const bool follows_depth = layout_.follows_depth;
  lanes_ = {plan::fresh_variable(lanes), lanes};
  side_ = plan::fresh_variable(follows_depth ? side_count_ : side_count_ / lanes);
  depth_ = plan::fresh_variable(follows_depth ? depth_count_ / lanes : depth_count_);
  Substitution values = digits_of(sides, follows_depth ? side_ : side_ * lanes + lanes_.variable);
  values.merge(digits_of(depths, follows_depth ? depth_ * lanes + lanes_.variable : depth_));
  return plan::rewrite(
      {operand}, [&](const Expr& index) { return substitute(index, values); },
      with_uniform_guards(lanes_.variable))[0];
}

/// Whether all the lanes are one aligned run of global memory, or are all zero.
bool Stager::is_plain(const Scalar& value) const {
  switch (value->kind) {
    case ScalarKind::literal:
      return value->literal.bits == 0;
    case ScalarKind::load:
      return builder_.plan().buffers[value->buffer].storage != plan::Storage::local &&
             value->type != ElementType::boolean &&
             !depends_on(value->indices[0] - lanes_.variable, lanes_.variable) &&
             exact_quotient(value->indices[0] - lanes_.variable, lanes_.count);
    case ScalarKind::choice:
      return std::ranges::none_of(
                 value->indices,
                 [&](const Expr& condition) { return depends_on(condition, lanes_.variable); }) &&
             is_plain(value->operands[0]) && is_plain(value->operands[1]);
    default:
      return false;
  }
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
  return std::max(1, layout_.side * layout_.depth / lanes_.count / builder_.threads());
}

std::pair<Expr, Expr> Stager::place_of(int piece) const {
  const Expr start = (builder_.thread() + piece * builder_.threads()) * lanes_.count;
  if (layout_.follows_depth) return {start / layout_.depth, start % layout_.depth};
  return {start % layout_.side, start / layout_.side};
}

void Stager::reserve_registers() {
  registers_.clear();
  if (is_asynchronous_) return;
  const Value zero = builder_.literal(Literal{layout_.type, 0}, lanes_.count);
  for (int piece = 0; piece < pieces_per_thread(); ++piece)
    registers_.push_back(builder_.variable(zero));
}

void Stager::begin(const Corner& corner, Value tile) {
  const int side_lanes = layout_.follows_depth ? 1 : lanes_.count;
  const int depth_lanes = layout_.follows_depth ? lanes_.count : 1;
  for (int piece = 0; piece < pieces_per_thread(); ++piece) {
    const auto [at_side, at_depth] = place_of(piece);
    // Past the side's end a tile repeats the last line, whose sums are dropped. Past the depth's
    // end it holds zeros.
    const Expr side = minimum((corner.side + at_side) / side_lanes, extent_of(side_) - 1);
    const Expr depth = corner.depth + at_depth;
    builder_.bind(side_, builder_.index(side));
    builder_.bind(depth_, builder_.index(minimum(depth / depth_lanes, extent_of(depth_) - 1)));
    const auto guard = simplify({depth_count_ - 1 - depth});
    const Value is_term =
        guard ? builder_.holds(*guard) : builder_.literal({ElementType::boolean, 0});
    builder_.where({layout_.side * layout_.depth / lanes_.count - 1 - builder_.thread()}, [&] {
      if (is_asynchronous_) {
        const Source source = source_of(value_, is_term);
        const Value target = builder_.offset(tile, layout_.position(builder_, at_side, at_depth));
        builder_.emit(loop::Opcode::copy, {target, source.pointer, source.is_present},
                      lanes_.count * size_of(layout_.type));
        return;
      }
      const Value value = builder_.evaluate({value_}, lanes_)[0];
      builder_.write(registers_[piece], builder_.select(is_term, value, builder_.like(value, 0)));
    });
  }
}

void Stager::end(Value tile) {
  for (int piece = 0; piece < std::ssize(registers_); ++piece) {
    const auto [at_side, at_depth] = place_of(piece);
    builder_.where({layout_.side * layout_.depth / lanes_.count - 1 - builder_.thread()}, [&] {
      builder_.store(builder_.offset(tile, layout_.position(builder_, at_side, at_depth)),
                     builder_.read(registers_[piece]));
    });
  }
}

}  // namespace sessile::gpu
