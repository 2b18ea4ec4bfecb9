#include "backend/gpu/schedule/accesses.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "backend/gpu/target.h"

namespace sessile::gpu {
namespace {

constexpr int kMostLanes = 8;

/// Divisions and bounds leave no single stride, so this looks at one step near the middle.
bool is_adjacent(const Expr& position, const Expr& variable) {
  if (!depends_on(position, variable)) return false;
  const auto at = [&](int64_t step) {
    return estimate(replace(position, [&](const AtomNode& atom) -> std::optional<Expr> {
      if (atom.kind == AtomKind::lookup) return 0;
      if (atom.kind != AtomKind::variable) return std::nullopt;
      const int64_t middle = estimate(atom.right) / 4 * 2;
      return atom.number == number_of(variable) ? middle + step : middle;
    }));
  };
  const int64_t distance = std::abs(at(1) - at(0));
  return distance == 1 || distance == 2;
}

double footprint(const Access& access) {
  std::map<int, int64_t> extents;
  visit_atoms(access.position, [&](const Atom& atom) {
    if (atom->kind == AtomKind::variable) extents[atom->number] = estimate(atom->right);
  });
  double bytes = size_of(access.type);
  for (const auto& [number, extent] : extents) bytes *= static_cast<double>(extent);
  return bytes;
}

}  // namespace

std::vector<Access> accesses_of(const std::vector<plan::Scalar>& roots) {
  std::vector<Access> accesses;
  for (const plan::Scalar& load : plan::loads_of(roots)) {
    accesses.push_back({load->buffer, load->type, load->indices[0]});
  }
  return accesses;
}

std::vector<Access> accesses_of(const plan::Stage& stage) {
  std::vector<Access> accesses = accesses_of(roots_of(stage));
  for (const plan::Store& store : stage.stores) {
    accesses.push_back({store.buffer, store.value->type, store.coordinates[0]});
  }
  return accesses;
}

double adjacent_bytes(const std::vector<Access>& accesses, const Expr& variable) {
  double bytes = 0;
  for (const Access& access : accesses) {
    if (is_adjacent(access.position, variable)) bytes += footprint(access);
  }
  return bytes;
}

void put_adjacent_last(std::vector<Expr>& variables, const std::vector<Access>& accesses) {
  if (variables.empty()) return;
  const auto best = std::ranges::max_element(
      variables.rbegin(), variables.rend(), {},
      [&](const Expr& variable) { return adjacent_bytes(accesses, variable); });
  std::rotate(best.base() - 1, best.base(), variables.end());
}

int widest_lanes(const std::vector<Access>& accesses, const Expr& variable) {
  int lanes = 1;
  for (const Access& access : accesses) {
    if (is_adjacent(access.position, variable))
      lanes = std::max(lanes, kVectorBytes / size_of(access.type));
  }
  lanes = std::min(lanes, kMostLanes);
  while (!exact_quotient(extent_of(variable), lanes)) lanes /= 2;
  return lanes;
}

plan::NodeRewrite with_uniform_guards(const Expr& lane) {
  return [lane](const plan::Scalar& node) {
    if (node->kind != plan::ScalarKind::choice) return node;
    Guard guard = node->indices;
    for (Expr& condition : guard) {
      // Dividing keeps the sign, and drops the lane if no group of lanes straddles the boundary.
      const Expr coarse = condition / extent_of(lane);
      if (depends_on(condition, lane) && !depends_on(coarse, lane)) condition = coarse;
    }
    return plan::make_choice(guard, node->operands[0], node->operands[1]);
  };
}

loop::Lanes split_lanes(plan::Stage& stage, Expr& variable, int count) {
  if (count == 1) return {};
  const Expr group = plan::fresh_variable(extent_of(variable) / count);
  const Expr lane = plan::fresh_variable(count);
  const Substitution values{{number_of(variable), group * count + lane}};
  variable = group;
  rewrite(
      stage, [&](const Expr& index) { return substitute(index, values); },
      with_uniform_guards(lane));
  return {lane, count};
}

std::vector<plan::Scalar> unguarded_loads(const std::vector<plan::Scalar>& roots) {
  std::set<const plan::ScalarNode*> seen;
  std::vector<plan::Scalar> loads;
  for (std::vector<plan::Scalar> pending = roots; !pending.empty();) {
    const plan::Scalar node = pending.back();
    pending.pop_back();
    if (node->kind == plan::ScalarKind::choice || !seen.insert(node.get()).second) continue;
    if (node->kind == plan::ScalarKind::load) loads.push_back(node);
    pending.insert(pending.end(), node->operands.begin(), node->operands.end());
  }
  return loads;
}

bool has_lookups(const Expr& position) {
  bool found = false;
  visit_atoms(position, [&](const Atom& atom) { found = found || atom->kind == AtomKind::lookup; });
  return found;
}

Substitution digits_of(const std::vector<Expr>& variables, const Expr& position) {
  const Coordinates digits = unflatten(position, extents_of(variables));
  Substitution values;
  for (size_t digit = 0; digit < digits.size(); ++digit) {
    if (!variables[digit].constant()) values[number_of(variables[digit])] = digits[digit];
  }
  return values;
}

}  // namespace sessile::gpu
