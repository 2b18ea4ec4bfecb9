#include "plan/memory/placement.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace sessile::plan {
namespace {

struct Tenant {
  runtime::SlotId slot = -1;
  int begin = -1;  ///< It lives during the steps in [begin, end).
  int end = -1;
  int64_t bytes = 0;
  int64_t offset = 0;
};

/// A set of addresses, as maximal runs.
class Runs {
 public:
  void add(int64_t begin, int64_t end) {
    auto run = begins_.lower_bound(begin);
    for (; run != begins_.end() && run->second <= end; run = begins_.erase(run)) {
      begin = std::min(begin, run->second);
      end = std::max(end, run->first);
    }
    begins_.emplace_hint(run, end, begin);
  }

  /// The end of the first run that overlaps the range, or else the range's start.
  int64_t skip(int64_t begin, int64_t end) const {
    const auto run = begins_.upper_bound(begin);
    return run != begins_.end() && run->second < end ? run->first : begin;
  }

  int64_t top() const { return begins_.empty() ? 0 : begins_.rbegin()->first; }

 private:
  std::map<int64_t, int64_t> begins_;  ///< By end.
};

/// The start of the lowest gap of that size. A search among very many scattered runs gives up and
/// answers with the top, which keeps the time linear.
int64_t first_gap(const std::vector<const Runs*>& obstacles, int64_t bytes) {
  constexpr int kLargestRoundCount = 32;
  int64_t offset = 0;
  for (int round = 0; round < kLargestRoundCount; ++round) {
    const int64_t previous = offset;
    for (const Runs* runs : obstacles) offset = runs->skip(offset, offset + bytes);
    if (offset == previous) return offset;
  }
  for (const Runs* runs : obstacles) offset = std::max(offset, runs->top());
  return offset;
}

/// Which addresses are taken during which steps: a segment tree over the steps. Neighbours merge
/// into one run, so that a search does not visit every tenant that is alive.
class Occupancy {
 public:
  explicit Occupancy(int steps) : steps_(steps), nodes_(4 * static_cast<size_t>(steps)) {}

  /// Gives the tenant a low offset that is free throughout its life.
  void admit(Tenant& tenant) {
    std::vector<const Runs*> obstacles;
    visit(tenant, [&](const Node& node, bool is_inside) {
      obstacles.push_back(is_inside ? &node.at_any_step : &node.at_every_step);
    });
    tenant.offset = first_gap(obstacles, tenant.bytes);
    visit(tenant, [&](Node& node, bool is_inside) {
      node.at_any_step.add(tenant.offset, tenant.offset + tenant.bytes);
      if (is_inside) node.at_every_step.add(tenant.offset, tenant.offset + tenant.bytes);
    });
  }

 private:
  /// Neither counts the tenants that live through all the steps of an ancestor.
  struct Node {
    Runs at_any_step;
    Runs at_every_step;
  };

  /// Visits the largest nodes inside the tenant's life, and their ancestors.
  template <typename Visitor>
  void visit(const Tenant& tenant, const Visitor& visitor) {
    const auto descend = [&](const auto& self, size_t node, int begin, int end) -> void {
      if (end <= tenant.begin || tenant.end <= begin) return;
      const bool is_inside = tenant.begin <= begin && end <= tenant.end;
      visitor(nodes_[node], is_inside);
      if (is_inside) return;
      self(self, 2 * node, begin, (begin + end) / 2);
      self(self, 2 * node + 1, (begin + end) / 2, end);
    };
    descend(descend, 1, 0, steps_);
  }

  int steps_;
  std::vector<Node> nodes_;
};

/// Records for each tenant only those right below it at some step: three on average, at most.
std::vector<runtime::Placement> stack_up(std::vector<Tenant> tenants) {
  std::ranges::stable_sort(tenants, {}, &Tenant::offset);
  std::vector<runtime::Placement> placements;
  constexpr int kGround = -1;
  std::map<int, int> skyline = {{0, kGround}};  // The top placement, from each step to the next.
  const auto split = [&](int step) {
    return skyline.emplace(step, std::prev(skyline.upper_bound(step))->second).first;
  };
  for (const Tenant& tenant : tenants) {
    const auto first = split(tenant.begin);
    const auto last = split(tenant.end);
    std::vector<int> below;
    for (auto roof = first; roof != last; ++roof) {
      if (roof->second != kGround) below.push_back(roof->second);
    }
    skyline.erase(std::next(first), last);
    first->second = static_cast<int>(placements.size());
    placements.push_back({tenant.slot, std::move(below)});
  }
  return placements;
}

std::vector<runtime::Placement> pack(std::vector<Tenant> tenants) {
  // Only the order of the steps matters, and an arena may span few of them.
  std::vector<int> steps;
  for (const Tenant& tenant : tenants) steps.insert(steps.end(), {tenant.begin, tenant.end});
  std::ranges::sort(steps);
  for (Tenant& tenant : tenants) {
    for (int* step : {&tenant.begin, &tenant.end}) {
      *step = static_cast<int>(std::ranges::lower_bound(steps, *step) - steps.begin());
    }
  }
  std::ranges::sort(tenants, [](const Tenant& left, const Tenant& right) {
    return std::tie(right.bytes, left.begin, left.slot) <
           std::tie(left.bytes, right.begin, right.slot);
  });
  Occupancy occupancy(static_cast<int>(steps.size()));
  for (Tenant& tenant : tenants) occupancy.admit(tenant);
  return stack_up(std::move(tenants));
}

int64_t typical_bytes(const runtime::Slot& slot) {
  int64_t elements = 1;
  for (const Expr& dimension : slot.shape) {
    const int64_t size = std::max<int64_t>(1, estimate(dimension));
    elements = std::min(elements, kLargestTensorElements / size + 1) * size;
  }
  return runtime::aligned_size(std::min(elements, kLargestTensorElements) * size_of(slot.type));
}

/// For each symbol that the program may define, the first step that is sure to know it.
std::map<int, int> known_from(const runtime::Program& program) {
  std::map<int, int> steps;
  const auto define = [&](const Expr& dimension, int step) {
    if (const AtomNode* symbol = runtime::as_symbol(dimension)) steps.emplace(symbol->number, step);
  };
  const auto define_by = [&](std::span<const runtime::SlotId> slots, int step) {
    for (runtime::SlotId slot : slots) {
      for (const Expr& dimension : program.slots[slot].shape) define(dimension, step);
    }
  };
  define_by(program.inputs, 0);
  for (int step = 0; step < std::ssize(program.steps); ++step) {
    if (const auto* extent = std::get_if<runtime::ReadExtent>(&program.steps[step])) {
      define(extent->symbol, step + 1);
    }
    define_by(runtime::results_of(program.steps[step]), step + 1);
  }
  return steps;
}

}  // namespace

void place(runtime::Program& program) {
  std::vector<Tenant> tenants(program.slots.size());
  for (int step = 0; step < std::ssize(program.steps); ++step) {
    for (runtime::Program* nested : runtime::nested_programs(program.steps[step])) place(*nested);
    for (runtime::SlotId slot : runtime::slots_of(program.steps[step])) {
      if (program.slots[slot].storage != runtime::Storage::workspace) continue;
      if (tenants[slot].slot < 0)
        tenants[slot] = {slot, step, 0, typical_bytes(program.slots[slot])};
      tenants[slot].end = step + 1;
    }
  }

  const std::map<int, int> definitions = known_from(program);
  std::map<int, std::vector<Tenant>> by_arena;
  for (const Tenant& tenant : tenants) {
    if (tenant.slot < 0) continue;
    int sized_at = 0;
    for (const Expr& dimension : program.slots[tenant.slot].shape) {
      visit_atoms(dimension, [&](const Atom& atom) {
        const auto found = definitions.find(atom->number);
        // A symbol that is used before its definition here comes from an enclosing program.
        if (atom->kind == AtomKind::symbol && found != definitions.end() &&
            found->second <= tenant.begin) {
          sized_at = std::max(sized_at, found->second);
        }
      });
    }
    by_arena[sized_at].push_back(tenant);
  }
  program.arenas.clear();
  for (auto& [step, members] : by_arena) program.arenas.push_back({step, pack(std::move(members))});
}

}  // namespace sessile::plan
