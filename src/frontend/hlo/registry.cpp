#include "frontend/hlo/registry.h"

namespace sessile::hlo {

const Registry& Registry::standard() {
  static const Registry kRegistry = [] {
    Registry registry;
    for (const auto add :
         {add_complex, add_control_flow, add_elementwise, add_indexing, add_movement,
          add_normalization, add_products, add_random, add_reductions, add_sorting})
      add(registry);
    return registry;
  }();
  return kRegistry;
}

void Registry::add(const std::string& name, std::function<Value(Call&)> translation, Kind kind) {
  add_general(
      name, [one = std::move(translation)](Call& call) { return Operands{one(call)}; }, kind);
}

void Registry::add_general(const std::string& name, std::function<Operands(Call&)> translation,
                           Kind kind) {
  ensure(entries_.try_emplace(name, Entry{std::move(translation), kind}).second,
         "an operation is registered twice");
}

const Registry::Entry* Registry::find(std::string_view name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

std::string registered_name(const Instruction& instruction) {
  const auto word = [&](const char* key) {
    const auto found = instruction.attributes.find(key);
    return found == instruction.attributes.end() ? std::string() : found->second.word;
  };
  if (instruction.name == "custom_call") return "custom_call @" + word("call_target_name");
  // A composite of CHLO is better known by name than by its decomposition.
  if (instruction.name == "composite" && word("name").starts_with("chlo.")) {
    std::string own = word("name").substr(5);
    if (Registry::standard().find(own) != nullptr) return own;
  }
  return instruction.name;
}

}  // namespace sessile::hlo
