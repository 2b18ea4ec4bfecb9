#include "frontend/hlo/module.h"

#include <fmt/format.h>

#include <algorithm>

namespace sessile::hlo {

Attribute Attribute::of(const std::vector<int64_t>& integers) {
  Attribute list{Kind::list};
  for (const int64_t each : integers) list.items.push_back(of(each));
  return list;
}

const Attribute* Attribute::find(std::string_view wanted) const {
  const auto found = std::ranges::find(items, wanted, &Attribute::key);
  return found == items.end() ? nullptr : &*found;
}

std::string to_string(const Type& type) {
  if (type.kind == Type::Kind::token) return "token";
  if (type.kind == Type::Kind::unsupported) return type.name;
  std::vector<std::string> parts;
  for (const Type& part : type.parts) parts.push_back(to_string(part));
  if (type.kind == Type::Kind::tuple) return fmt::format("({})", fmt::join(parts, ", "));
  for (const int64_t size : type.shape)
    parts.push_back(size == Type::kOpen ? "?" : std::to_string(size));
  return fmt::format("{}{}[{}]", type.is_complex ? "complex " : "",
                     type.small != nullptr ? type.small->name : name_of(type.element),
                     fmt::join(parts, ", "));
}

}  // namespace sessile::hlo
