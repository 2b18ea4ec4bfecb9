#include "plan/planner.h"

#include <algorithm>

#include "graph/copy.h"
#include "graph/typical_sizes.h"
#include "plan/analysis/dependences.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

void separate_preparation(Plan& plan) {
  std::vector<Step> steps;
  for (Step& step : plan.steps) {
    if (auto* kernel = std::get_if<Kernel>(&step); kernel && is_preparation(*kernel, plan)) {
      plan.preparation.push_back(std::move(*kernel));
    } else {
      steps.push_back(std::move(step));
    }
  }
  plan.steps = std::move(steps);
}

struct Planning {
  const graph::Graph& graph;
  const Options& options;
  Plan plan;
  std::vector<BufferId> stored;
  CostModel model;
};

struct Pass {
  std::string_view name;
  void (*run)(Planning&);
  bool (*is_wanted)(const Options&) = [](const Options&) { return true; };
};

void inline_nodes(Planning& state) {
  auto [plan, stored] = inline_graph(state.graph, state.options);
  state.model = CostModel(state.options.hardware, plan);
  state.plan = std::move(plan);
  state.plan.shares_weights = state.options.share_weights;
  state.stored = std::move(stored);
}

/// An optimiser's step reads two states that were each computed apart. It has joined one of them,
/// and that stage can now join the other.
void fuse_siblings(Planning& state) {
  if (!state.options.successors.empty()) fuse_consumers(state.plan, state.options);
}

void fuse_slices(Planning& state) {
  if (split_sliced_buffers(state.plan, state.options)) fuse_consumers(state.plan, state.options);
}

// clang-format off
const std::array kPasses = std::to_array<Pass>({
    {"inlining", inline_nodes},
    {"virtual_tensors", [](Planning& s) { choose_virtual_tensors(s.plan, s.options.hardware); },
     [](const Options& o) { return o.virtual_tensors; }},
    {"donation", [](Planning& s) { donate_inputs(s.plan, s.options); }},
    {"splitting", [](Planning& s) { split_stages(s.plan); }},
    {"epilogues", [](Planning& s) { fuse_consumers(s.plan, s.options); }},
    {"siblings", fuse_siblings},
    {"slicing", fuse_slices, [](const Options& o) { return o.virtual_tensors; }},
    {"movement", [](Planning& s) { describe_movement(s.plan, s.graph, s.stored, s.options); }},
    {"padding", [](Planning& s) { copy_padded_operands(s.plan); }},
    {"long_reductions", [](Planning& s) { split_long_reductions(s.plan, s.options.hardware); }},
    {"overlap", [](Planning& s) { overlap_windows(s.plan, s.options.hardware); },
     [](const Options& o) { return o.group_contractions && o.fuse_contractions; }},
    {"layouts", [](Planning& s) { choose_layouts(s.plan); }},
    {"quantization", [](Planning& s) { narrow_quantized_products(s.plan, s.options); },
     [](const Options& o) { return o.multiply_pairs || o.multiply_bytes; }},
    {"winograd", [](Planning& s) { apply_winograd(s.plan, s.model); },
     [](const Options& o) { return o.use_winograd; }},
    {"encoding", [](Planning& s) { encode_weights(s.plan, s.options); },
     [](const Options& o) { return o.decode_weights; }},
    {"bfloat16", [](Planning& s) { round_to_bfloat16(s.plan, s.options); },
     [](const Options& o) { return o.round_to_bfloat16; }},
    {"recomputation", [](Planning& s) { recompute_pairs(s.plan); },
     [](const Options& o) { return o.recompute_pairs && o.fuse_contractions; }},
    {"grouping", [](Planning& s) { group_stages(s.plan, s.options, s.model); }},
    {"open_reductions", [](Planning& s) { split_open_reductions(s.plan, s.model); },
     [](const Options& o) { return o.keep_alternatives; }},
    {"streaming", [](Planning& s) { stream_softmaxes(s.plan, s.options.hardware); },
     [](const Options& o) { return o.stream_softmax; }},
    {"flattening", [](Planning& s) { flatten_accesses(s.plan); }},
    {"preparation", [](Planning& s) { separate_preparation(s.plan); }},
    {"ordering", [](Planning& s) { order_for_memory(s.plan); }},
    {"overwriting", [](Planning& s) { overwrite_inputs(s.plan, s.options); }},
});
// clang-format on

Plan run_passes(const graph::Graph& graph, const Options& options) {
  Planning state{graph, options, {}, {}, CostModel(options.hardware, Plan())};
  for (const Pass& pass : kPasses) {
    if (!pass.is_wanted(options)) continue;
    pass.run(state);
    if (options.observer) options.observer(pass.name, state.plan);
  }
  return std::move(state.plan);
}

}  // namespace

std::vector<std::string_view> pass_names() {
  std::vector<std::string_view> names;
  std::ranges::transform(kPasses, std::back_inserter(names), &Pass::name);
  return names;
}

Plan make_plan(const graph::Graph& graph, const Options& options) {
  const std::map<int, Expr> symbols = graph::enlarged_symbols(graph);
  return symbols.empty() ? run_passes(graph, options)
                         : run_passes(with_sizes(graph, symbols), options);
}

}  // namespace sessile::plan
