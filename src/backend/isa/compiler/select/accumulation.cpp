// The one rule that makes loops inside a tile: a reduction is that of its chunks, in any order.

#include <algorithm>

#include "backend/isa/compiler/select/selection.h"
#include "ops/builder.h"

namespace sessile::isa {
namespace {

using Role = Element::Role;

/// Added to an axis, it names the loop around that of its chunks.
constexpr int kGroupsOfChunks = 2 * kLargestRank;

/// A reduction of one term is skipped over, but an instruction may still need it as one.
std::optional<Element> as_reduction(const Terms& terms, const Element& given) {
  for (std::optional<Element> next = terms.tidy(given); next && next->role == Role::whole;
       next = terms.skip(*next)) {
    if (terms.graph()[next->node].as<graph::Reduce>() != nullptr) return next;
  }
  return std::nullopt;
}

}  // namespace

// Chunks come in groups that fill a row, so that one transfer can bring a whole group.
int Selector::chunk_loop_for(NodeId node, int axis, int64_t size, int64_t tile) {
  int64_t group = size;
  for (const int64_t count : divisors_of(tile > 1 && size % tile == 0 ? size / tile : 1)) {
    if (count > 1 && count * tile <= market_.repertoire.most_lanes()) group = count * tile;
  }
  const int loop = loop_for(node, axis, group, tile);
  loops_[loop].is_chunk = true;
  return loop;
}

void Selector::try_accumulating(const Goal& goal, Best& best) {
  const graph::Graph& graph = terms_.graph();
  const auto attempt = [&](const Element& sum, const Element* initial, int position) {
    if (!may_compute(sum.node, goal.restraint)) return;
    if (goal.guide != nullptr) {
      if (goal.guide->sum_position == position &&
          std::get<0>(loop_keys_[goal.guide->chunk_loop]) == sum.node)
        try_chunks(goal, sum, initial, position, goal.guide->chunk_loop, goal.guide->keeps_window,
                   best);
      return;
    }
    const Shape& shape = graph[graph[sum.node].inputs[0]].type.shape;
    if (element_count(shape) == 0) return;
    bool is_found = false;
    const auto try_tile = [&](int axis, int64_t tile) {
      const int loop = chunk_loop_for(sum.node, axis, shape[axis].offset(), tile);
      const bool works = try_chunks(goal, sum, initial, position, loop, false, best);
      is_found = is_found || works;
      return works;
    };
    const auto last = static_cast<int>(shape.size()) - 1;
    const auto first = static_cast<int>(sum.at.size());
    for (const int64_t natural : market_.repertoire.window_chunks()) {
      const int64_t size = shape[first].offset();
      const int64_t tile = std::min({natural, size, goal.restraint.largest_chunk});
      if (first < last && try_chunks(goal, sum, initial, position,
                                     chunk_loop_for(sum.node, first, size, tile), true, best))
        return;
    }
    for (int axis = first; axis <= last; ++axis) {
      const int64_t size = shape[axis].offset();
      std::map<int64_t, bool> tried;
      for (const int64_t natural : market_.repertoire.chunk_sizes()) {
        const int64_t tile = std::min(natural, goal.restraint.largest_chunk);
        const auto [exact, is_new] = tried.try_emplace(std::min(tile, size));
        if (is_new && size > 1) exact->second = try_tile(axis, exact->first);
        if (!exact->second && tile > size && market_.repertoire.is_rigid(tile) &&
            (size > 1 || (axis == last && !is_found)))
          try_tile(axis, tile);
      }
    }
    if (!is_found) try_tile(last, 1);
  };
  if (const std::optional<Element> sum = as_reduction(terms_, goal.tile.element))
    return attempt(*sum, nullptr, -1);
  const std::vector<Form> forms =
      terms_.open(terms_.resolve(goal.tile.element), kFirstReducedVariable);
  if (forms.empty() || forms[0].kind != Form::Kind::map || forms[0].operands.size() != 2 ||
      goal.tile.element.role == Role::step ||
      !may_compute(terms_.resolve(goal.tile.element).node, goal.restraint))
    return;
  for (const int position : {0, 1}) {
    const std::optional<Element> sum = as_reduction(terms_, forms[0].operands[position]);
    if (sum && graph[sum->node].as<graph::Reduce>()->operation == forms[0].operation)
      attempt(*sum, &forms[0].operands[1 - position], position);
  }
}

bool Selector::try_chunks(const Goal& goal, const Element& sum, const Element* initial,
                          int position, int chunk_loop, bool keeps_window, Best& best) {
  const graph::Node& node = terms_.graph()[sum.node];
  const Operation operation = node.as<graph::Reduce>()->operation;
  const TileLoop chunks = loops_[chunk_loop];
  if (chunks.is_padded && operation != Operation::add) return false;

  Step result{.kind = Step::Kind::accumulate,
              .place = goal.place,
              .chunk_loop = chunk_loop,
              .sum_position = position,
              .keeps_window = keeps_window,
              .computes = sum.node};
  Element chunk = sum;
  chunk.role = Role::chunk;
  chunk.chunk_size = extent_of(chunk_loop, goal.corner);
  const Shape& shape = terms_.graph()[node.inputs[0]].type.shape;
  const int chunk_axis = std::get<1>(loop_keys_[chunk_loop]);
  Shape inner_shape = {chunk.chunk_size};
  if (keeps_window) inner_shape = ops::join(inner_shape, ops::part(shape, chunk_axis + 1));
  chunk.chunk_size = element_count(inner_shape).offset();
  const Coordinates within =
      unflatten(Expr::variable(kChunkVariable, chunk.chunk_size), inner_shape);
  for (auto axis = static_cast<int>(sum.at.size()); axis < std::ssize(shape); ++axis) {
    if (axis == chunk_axis) {
      const int groups =
          loop_for(sum.node, axis + kGroupsOfChunks, shape[axis].offset() / chunks.size, 1);
      if (loops_[groups].count() > 1) result.loops.push_back(groups);
      chunk.at.push_back(loops_[groups].variable * chunks.size + chunks.variable * chunks.tile +
                         within[0]);
      if (chunks.is_padded) chunk.real.push_back(chunks.size - 1 - chunk.at.back());
      continue;
    }
    if (keeps_window) {
      chunk.at.push_back(within[axis - chunk_axis]);
      continue;
    }
    const int loop = loop_for(sum.node, axis, shape[axis].offset(), 1);
    chunk.at.push_back(loops_[loop].variable);
    if (loops_[loop].count() > 1) result.loops.push_back(loop);
  }
  if (chunks.count() > 1) result.loops.push_back(chunk_loop);

  const Goal held{goal.place,
                  merge_digits({goal.tile.digits, {sum.node, sum.at, {}, {}, Role::carry}})};
  const auto is_held = [&](Goal other) {
    other.tile.element.accumulator = -1;
    return other == held;
  };
  result.accumulator =
      static_cast<int>(std::ranges::find_if(accumulators_, is_held) - accumulators_.begin());
  if (result.accumulator == std::ssize(accumulators_))
    accumulators_.emplace_back(held).tile.element.accumulator = result.accumulator;

  const auto solve = [&](const Element& element, size_t role) -> const Step* {
    Goal inner = goal;
    inner.tile.element = element;
    inner.replaces_carry = role == Step::kNext;
    inner.moves = std::max(goal.moves, 1);
    inner.guide = goal.guide != nullptr ? goal.guide->operands[role] : nullptr;
    return goal.guide != nullptr && inner.guide == nullptr ? nullptr : select(inner);
  };
  Element step = chunk;
  step.role = Role::step;
  step.accumulator = result.accumulator;
  const Step* next = solve(step, Step::kNext);
  const bool is_single = result.loops.empty();
  const Step* first =
      initial == nullptr && (next != nullptr || is_single) ? solve(chunk, Step::kFirst) : nullptr;
  const Step* start =
      next == nullptr
          ? nullptr
          : solve(initial != nullptr ? *initial
                                     : Element::of(identity_of(operation, node.type.element)),
                  Step::kInitial);
  for (const auto& operands : {std::vector<const Step*>{nullptr, first, is_single ? nullptr : next},
                               std::vector<const Step*>{start, nullptr, next}}) {
    if (operands[Step::kInitial] == nullptr && operands[Step::kFirst] == nullptr) continue;
    result.operands = operands;
    result.depth = 0;
    for (const Step* operand : operands)
      result.depth = std::max(result.depth, operand != nullptr ? operand->depth : 0);
    offer(result, best);
  }
  return first != nullptr || start != nullptr;
}

}  // namespace sessile::isa
