#include "backend/isa/compiler/select/guesses.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "backend/isa/compiler/select/matching.h"
#include "ops/builder.h"

namespace sessile::isa {
namespace {

constexpr int kHintDepth = 14;
constexpr size_t kMostHints = 16;
constexpr size_t kMostGuesses = 2048;

/// A float may be given by its bits.
void add_constant(const Literal& value, std::set<int64_t>& settings) {
  const double number = value.as_double();
  if (number == std::floor(number) && std::abs(number) < 1e15)
    settings.insert(static_cast<int64_t>(number));
  if (!is_float(value.type)) return;
  settings.insert(static_cast<int64_t>(value.bits));
  // A division by a power of two is also a multiplication.
  if (int exponent = 0; std::frexp(number, &exponent) == 0.5)
    settings.insert(static_cast<int64_t>(Literal::from_double(value.type, 1 / number).bits));
}

}  // namespace

Guesser::Hints Guesser::hints_for(const Element& element) const {
  Hints hints{{1}, {0, 1, std::bit_cast<int32_t>(1.0F)}, {1}, {0, 1, 2, 3, 4}};
  if (element.role == Element::Role::constant) {
    add_constant(element.literal, hints.settings);
    return hints;
  }
  const graph::Graph& graph = terms_.graph();
  std::set<NodeId> level = {element.node};
  for (int depth = 0; depth < kHintDepth && hints.settings.size() < kMostHints; ++depth) {
    for (const NodeId id : std::exchange(level, {})) {
      if (const auto& value = terms_.uniform(id)) {
        add_constant(*value, hints.settings);
        continue;
      }
      if (graph[id].as<graph::Reduce>() == nullptr) {
        level.insert(graph[id].inputs.begin(), graph[id].inputs.end());
        continue;
      }
      const Shape& terms = graph[graph[id].inputs[0]].type.shape;
      const int64_t size =
          id == element.node && element.chunk_size > 0
              ? element.chunk_size
              : element_count(ops::part(terms, std::ssize(graph[id].type.shape))).offset();
      // A length may be in bytes or in groups, or count from zero.
      hints.sizes.insert({size / 4, size / 2, size - 1, size, size * 2, size * 4});
      hints.terms.insert(size);
      int64_t rest = size;
      for (size_t axis = terms.size(); axis-- > graph[id].type.shape.size();) {
        hints.axes.insert({rest, terms[axis].offset()});
        rest /= std::max<int64_t>(terms[axis].offset(), 1);
      }
    }
  }
  return hints;
}

void Guesser::branch(const Usage& usage, const std::vector<int>& variables,
                     const std::set<int64_t>& candidates, Variables unknown,
                     std::vector<Values>& all) const {
  const Description& description = repertoire_.description();
  for (const int variable : variables) {
    unknown.reset(variable);
    const bool is_register = variable < description.register_count();
    std::set<int64_t> own = candidates;
    if (is_register) own.insert(description.initial_state[variable]);
    if (std::ranges::count(usage.settings, variable) != 0)
      std::ranges::copy(flag_values(usage, variable, usage.sample), std::inserter(own, own.end()));
    for (Values& partial : std::exchange(all, {})) {
      for (const int64_t candidate : own) {
        partial[variable] = candidate;
        if (all.size() < kMostGuesses && usage.admits(partial, unknown) &&
            (!is_register || repertoire_.cost_to_set(variable, candidate)))
          all.push_back(partial);
      }
    }
  }
}

const std::vector<Values>& Guesser::guesses(const Usage& usage, const Element& element) {
  const auto [entry, is_new] =
      guesses_.try_emplace({&usage, element.node, element.role, element.chunk_size,
                            element.literal.type, element.literal.bits});
  std::vector<Values>& all = entry->second;
  if (!is_new) return all;
  Hints hints = hints_for(element);
  all = {usage.sample};
  branch(usage, usage.settings, hints.settings, ~Variables(), all);
  std::erase_if(all, [&](const Values& values) {
    const hlo::Semantics* semantics = repertoire_.semantics(usage, values);
    return semantics == nullptr || !might_match(repertoire_.pattern(*semantics), terms_, element);
  });
  if (usage.input_sizes.empty()) return all;
  // Several are a window's sizes, strides and padding.
  const bool has_window = usage.input_sizes.size() > 1;
  if (has_window) hints.sizes.merge(hints.axes);
  branch(usage, usage.input_sizes, hints.sizes, ~Variables(), all);
  std::erase_if(all, [&](const Values& values) {
    const hlo::Semantics* semantics = repertoire_.semantics(usage, values);
    if (semantics == nullptr) return has_window;
    const graph::Graph& graph = semantics->graph;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (graph[id].as<graph::Reduce>() != nullptr &&
          !hints.terms.contains((element_count(graph[graph[id].inputs[0]].type.shape) /
                                 element_count(graph[id].type.shape))
                                    .offset()))
        return true;
    }
    return !might_match(repertoire_.pattern(*semantics), terms_, element);
  });
  return all;
}

}  // namespace sessile::isa
