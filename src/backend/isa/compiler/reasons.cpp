#include "backend/isa/compiler/reasons.h"

#include <algorithm>

#include "base/error.h"

namespace sessile::isa {
namespace {

std::string unused_instructions(const Repertoire& repertoire) {
  std::string text;
  for (const auto& [name, cause] : repertoire.unused())
    text += fmt::format("; '{}' is not used, as {}", name, cause);
  return text;
}

/// An instruction that the compiler passes over might do it.
std::string lack(const Repertoire& repertoire, const std::string& what) {
  const std::string unused = unused_instructions(repertoire);
  return (unused.empty() ? "no instruction " : "none of the usable instructions ") + what + unused;
}

}  // namespace

std::string objection_to(const Market& market, NodeId id) {
  const graph::Node& node = market.terms.graph()[id];
  const auto* map = node.as<graph::Map>();
  const auto* reduce = node.as<graph::Reduce>();
  if (element_count(node.type.shape) == 0) return "it is empty";
  if (map == nullptr && reduce == nullptr)
    return "only elementwise operations and reductions are matched with instructions";
  const Repertoire& repertoire = market.repertoire;
  if (!repertoire.gives(node.type.element))
    return lack(repertoire, fmt::format("gives {}", name_of(node.type.element)));
  Element element{id, axis_variables(node.type.shape)};
  const Operation operation = map != nullptr ? map->operation : reduce->operation;
  const auto is_known = [&](const Form& form) {
    return repertoire.has(form.operation) ||
           (form.kind == Form::Kind::clamp &&
            (repertoire.has(Operation::maximum) || repertoire.has(Operation::minimum)));
  };
  if (!repertoire.has(operation) && !market.terms.skip(element) &&
      std::ranges::none_of(market.terms.open(element, kFirstReducedVariable), is_known))
    return lack(repertoire, fmt::format("has the operation {}", name_of(operation)));
  return "";
}

std::string reason_for(Found::Obstacle obstacle, const Repertoire& repertoire, int64_t budget) {
  if (obstacle == Found::Obstacle::out_of_budget) {
    return fmt::format(
        "the search ran out of its budget of {} goals, so a larger one may find code", budget);
  }
  if (obstacle == Found::Obstacle::no_room)
    return "instructions compute it, but no order was found in which their tiles fit the buffers";
  if (obstacle == Found::Obstacle::no_gain)
    return "the instructions that compute it would leave the host more work";
  return "no sequence of instructions was found that computes it from main memory and stores it" +
         unused_instructions(repertoire);
}

}  // namespace sessile::isa
