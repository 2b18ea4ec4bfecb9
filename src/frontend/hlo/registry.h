#pragma once

#include <functional>
#include <map>
#include <string>

#include "frontend/hlo/call.h"

namespace sessile::hlo {

/// The translation of each operation of StableHLO, CHLO and HLO, by name.
class Registry {
 public:
  enum class Kind : uint8_t {
    plain,
    elementwise,  ///< It may be applied to tensors in the place of scalars.
    movement,
  };
  struct Entry {
    std::function<Operands(Call&)> translate;
    Kind kind = Kind::plain;
  };

  static const Registry& standard();

  void add(const std::string& name, std::function<Value(Call&)> translation,
           Kind kind = Kind::plain);
  void add_general(const std::string& name, std::function<Operands(Call&)> translation,
                   Kind kind = Kind::plain);
  const Entry* find(std::string_view name) const;
  const std::map<std::string, Entry, std::less<>>& entries() const { return entries_; }

 private:
  std::map<std::string, Entry, std::less<>> entries_;
};

/// The name in the registry. That of a custom call is "custom_call @target".
std::string registered_name(const Instruction& instruction);

/// An instruction with a complex operand or result, mostly in terms of its `entry` for real ones.
Operands translate_complex(const std::string& name, const Registry::Entry& entry, Call& call);

// One for each file in operations/.
void add_complex(Registry& registry);
void add_control_flow(Registry& registry);
void add_elementwise(Registry& registry);
void add_indexing(Registry& registry);
void add_movement(Registry& registry);
void add_normalization(Registry& registry);
void add_products(Registry& registry);
void add_random(Registry& registry);
void add_reductions(Registry& registry);
void add_sorting(Registry& registry);

}  // namespace sessile::hlo
