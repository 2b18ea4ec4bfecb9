#include "backend/isa/compiler/select/memory_ports.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ops/builder.h"

namespace sessile::isa {
namespace {

using Role = Element::Role;

/// For codes of which a byte holds two.
std::optional<Whereabouts> halved(Whereabouts found) {
  const std::optional<Expr> offset = exact_quotient(found.offset, 2);
  if (!offset || found.runs.empty() || found.runs.back().stride != 1) return std::nullopt;
  int64_t odd = found.advance;
  Whereabouts result{*offset, {}, found.advance / 2};
  for (Run& run : found.runs) {
    int64_t& measure = &run == &found.runs.back() ? run.count : run.stride;
    odd |= std::exchange(measure, measure / 2);
    append(result.runs, run);
  }
  return odd % 2 == 0 ? std::optional(result) : std::nullopt;
}

}  // namespace

bool MemoryPorts::is_aligned(size_t port, const Whereabouts& whereabouts, Values values,
                             const Variables& known) const {
  const auto at = [&](int moved, int64_t trips) {
    return replace(whereabouts.offset,
                   [&](const AtomNode& atom) {
                     return std::optional(Expr(atom.number == moved ? trips : 0));
                   })
        .offset();
  };
  std::set<int64_t> samples = {at(-1, 0), at(-1, 0) + whereabouts.advance};
  visit_atoms(whereabouts.offset, [&](const Atom& atom) {
    if (atom->kind == AtomKind::variable)
      samples.insert({at(atom->number, 1), at(atom->number, atom->interval.upper)});
  });
  Variables unknown = usage_.addresses | (usage_.strides & ~known);
  unknown.reset(usage_.address_of[port]);
  return std::ranges::all_of(samples, [&](int64_t offset) {
    return usage_.point(port, kTensorAlignment + offset, values) && usage_.admits(values, unknown);
  });
}

bool MemoryPorts::adopt(size_t port, const Whereabouts& whereabouts) {
  const Region& region = usage_.instruction->port(port);
  Values values = variant_.values;
  Variables settled = settled_;
  Runs runs = whereabouts.runs;
  int64_t dense = 1;
  for (size_t axis = region.lengths.size(); axis-- > 0;) {
    const int64_t length = region.lengths[axis](values.data());
    const Formula stride = region.strides.empty() ? 1 : region.strides[axis];
    const Variables open = stride.variables() & usage_.strides & ~settled;
    const auto variable = static_cast<int>(open._Find_first());
    if (length == 1) {
      // Any stride would do. One that is there already saves setting a register.
      if (open.any() && values[variable] == 0)
        values[variable] = solve(stride, variable, dense, values).value_or(0);
      continue;
    }
    if (runs.empty() || runs.back().count % length != 0) return false;
    const int64_t wanted = runs.back().stride;
    if (open.any()) values[variable] = solve(stride, variable, wanted, values).value_or(0);
    if (stride(values.data()) != wanted) return false;
    settled |= open;
    dense *= length;
    runs.back() = {runs.back().count / length, wanted * length};
    if (runs.back().count == 1) runs.pop_back();
  }
  const auto can_be_set = [&](int target) {
    return !settled[target] || market_.repertoire.cost_to_set(target, values[target]);
  };
  if (!runs.empty() || !std::ranges::all_of(usage_.registers, can_be_set) ||
      !is_aligned(port, whereabouts, values, settled))
    return false;
  variant_.values = std::move(values);
  variant_.advances[port] = whereabouts.advance;
  settled_ = settled;
  return true;
}

std::optional<Access> MemoryPorts::attempt(size_t port, const Tile& tile, const Element& element,
                                           Access access, const Access* guide) {
  std::optional<Whereabouts> whereabouts = find_in(
      access.stored.layout, market_.terms.graph()[element.node], element, piece_, tile.variables());
  if (whereabouts && usage_.is_packed[port]) {
    const std::vector<int64_t> sizes = Stored{.layout = access.stored.layout}.shape();
    whereabouts = std::ranges::all_of(sizes, [](int64_t size) { return size % 2 != 0; })
                      ? std::nullopt
                      : halved(*whereabouts);
    access.stored.is_packed = true;
  }
  if (!whereabouts || (guide != nullptr && whereabouts->offset != guide->offset)) return {};
  const bool is_output = port == usage_.instruction->inputs.size();
  if (is_output && (std::ranges::count(whereabouts->runs, 0, &Run::stride) != 0 ||
                    (piece_ != 0 && whereabouts->advance == 0)))
    return std::nullopt;
  access.offset = whereabouts->offset;
  return adopt(port, *whereabouts) ? std::optional(access) : std::nullopt;
}

std::optional<Access> MemoryPorts::read_constant(size_t port, const Tile& tile,
                                                 const Access* guide) {
  Literal literal = market_.terms.resolve(tile.element).literal;
  if (usage_.is_packed[port]) literal.bits = (literal.bits & 15) * 0x11;
  Whereabouts dense;
  append(dense.runs, {tile.size() * size_of(literal.type) / (usage_.is_packed[port] ? 2 : 1), 1});
  if (!adopt(port, dense)) return std::nullopt;
  if (guide == nullptr) return Access{{-1, {{Split::kRepeats, 1, tile.size()}}, literal}};
  const bool is_same = guide->stored.node < 0 && guide->stored.literal == literal &&
                       guide->stored.layout[0].extent >= tile.size();
  return is_same ? std::optional(*guide) : std::nullopt;
}

std::optional<Access> MemoryPorts::read(size_t port, const Tile& tile, const Access* guide) {
  const Terms& terms = market_.terms;
  std::vector<Element> chain = {terms.tidy(tile.element)};
  while (std::optional<Element> next = terms.skip(chain.back())) chain.push_back(std::move(*next));
  const Element source = chain.back();
  if (source.role == Role::constant) return read_constant(port, tile, guide);
  if (source.role != Role::whole || !market_.supplies[source.node].can_be_stored) return {};
  std::erase_if(chain, [](const Element& element) { return element.role != Role::whole; });
  if (guide != nullptr) {
    const auto found = std::ranges::find(chain, guide->stored.node, &Element::node);
    if (found == chain.end() || guide->stored.needs_zeros != !found->real.empty()) return {};
    return attempt(port, tile, *found, *guide, guide);
  }

  const graph::Node& node = terms.graph()[source.node];
  const Supply& supply = market_.supplies[source.node];
  const bool is_constant = terms.is_constant(source.node);
  if (source.real.empty()) {
    const Stored as_made{source.node, supply.layout.value_or(natural_layout(node))};
    if (auto access = attempt(port, tile, source, {as_made}, nullptr)) return access;
  }
  // What the host computes anyway, it writes in any order for free.
  const bool is_free = is_constant || (!supply.layout && node.as<graph::Parameter>() == nullptr);
  const int64_t size = element_count(node.type.shape).offset();
  const Coordinates variables = ops::join({piece_}, tile.variables());
  for (const Element& element : std::views::reverse(chain)) {
    const graph::Node& packed = terms.graph()[element.node];
    if (element.node != source.node && !market_.supplies[element.node].can_be_stored) continue;
    for (Layout& layout : layouts_for(packed, element, variables)) {
      const bool repeats = !is_constant && element.node != source.node &&
                           element_count(packed.type.shape).offset() > size;
      const Access access{{element.node, std::move(layout), {}, !element.real.empty()},
                          0,
                          repeats ? 2 : (is_free ? 0 : 1)};
      if (auto found = attempt(port, tile, element, access, nullptr)) return found;
    }
  }
  return std::nullopt;
}

std::optional<Access> MemoryPorts::write_within(size_t port, const Tile& tile, NodeId whole,
                                                const Coordinates& origin, const Access* guide) {
  // A padded tile would reach into its neighbours.
  if (!tile.element.wanted.empty() || usage_.is_packed[port]) return std::nullopt;
  Element element{whole, tile.element.at};
  for (size_t axis = 0; axis < origin.size(); ++axis)
    element.at[axis] = element.at[axis] + origin[axis];
  return attempt(port, tile, element, {{whole, natural_layout(market_.terms.graph()[whole])}},
                 guide);
}

std::optional<Access> MemoryPorts::write(size_t port, const Tile& tile, const Access* guide) {
  const Element& element = tile.element;
  if (guide != nullptr) return attempt(port, tile, element, *guide, guide);
  const graph::Node& node = market_.terms.graph()[element.node];
  if (auto access = attempt(port, tile, element, {{element.node, natural_layout(node)}}, nullptr))
    return access;
  const int copies = market_.supplies[element.node].is_output ? 1 : 0;
  for (Layout& layout : layouts_for(node, element, ops::join({piece_}, tile.variables()))) {
    if (auto access = attempt(port, tile, element, {{element.node, layout}, 0, copies}, nullptr))
      return access;
  }
  return std::nullopt;
}

}  // namespace sessile::isa
