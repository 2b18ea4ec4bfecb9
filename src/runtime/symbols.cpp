#include "runtime/symbols.h"

#include <set>

#include "base/error.h"

namespace sessile::runtime {
namespace {

std::string shape_text(const Tensor& tensor) {
  return to_string(Shape(tensor.shape.begin(), tensor.shape.end()));
}

}  // namespace

bool Symbols::can_evaluate(const Expr& expression) const {
  bool known = true;
  visit_atoms(expression, [&](const Atom& atom) {
    if (atom->kind == AtomKind::symbol && !is_known(atom->number)) known = false;
  });
  return known;
}

bool Symbols::define(const AtomNode& symbol, int64_t value) {
  if (is_known(symbol.number)) return values_[symbol.number] == value;
  if (value < symbol.interval.lower || value > symbol.interval.upper) return false;
  values_[symbol.number] = value;
  trail_.push_back(symbol.number);
  return true;
}

void Symbols::match(const Program& program, std::span<const SlotId> slots,
                    std::span<const Tensor> tensors, std::string_view role) {
  for (size_t position = 0; position < slots.size(); ++position) {
    const Slot& slot = program.slots[slots[position]];
    const Tensor& tensor = tensors[position];
    if (tensor.type != slot.type) {
      fail("{} '{}': expected type {}, found {}", role, slot.name, name_of(slot.type),
           name_of(tensor.type));
    }
    if (tensor.shape.size() != slot.shape.size()) {
      fail("{} '{}': expected shape {} of rank {}, found {} of rank {}", role, slot.name,
           to_string(slot.shape), slot.shape.size(), shape_text(tensor), tensor.shape.size());
    }
    for (size_t axis = 0; axis < slot.shape.size(); ++axis) {
      const AtomNode* symbol = as_symbol(slot.shape[axis]);
      if (!symbol || is_known(symbol->number) || define(*symbol, tensor.shape[axis])) continue;
      fail("{} '{}': expected shape {} with {} from {} to {}, found {}", role, slot.name,
           to_string(slot.shape), symbol->name, symbol->interval.lower, symbol->interval.upper,
           shape_text(tensor));
    }
  }
  for (size_t position = 0; position < slots.size(); ++position) {
    const Slot& slot = program.slots[slots[position]];
    for (size_t axis = 0; axis < slot.shape.size(); ++axis) {
      if (evaluate(slot.shape[axis], values_) == tensors[position].shape[axis]) continue;
      fail("{} '{}': expected shape {}, found {}{}", role, slot.name, to_string(slot.shape),
           shape_text(tensors[position]), explain(slot.shape[axis]));
    }
  }
}

void Symbols::check(const Requirement& requirement) const {
  if (can_evaluate(requirement.condition) && evaluate(requirement.condition, values_) < 0) {
    fail("{}{}", requirement.message, explain(requirement.condition));
  }
}

void Symbols::forget_since(size_t mark) {
  for (; trail_.size() > mark; trail_.pop_back()) values_[trail_.back()] = kUnknown;
}

std::string Symbols::explain(const Expr& expression) const {
  std::string text;
  std::set<int> seen;
  visit_atoms(expression, [&](const Atom& atom) {
    if (atom->kind != AtomKind::symbol || !seen.insert(atom->number).second) return;
    text += fmt::format("{} {} is {}", text.empty() ? ", where" : " and", atom->name,
                        values_[atom->number]);
  });
  return text;
}

}  // namespace sessile::runtime
