#include "backend/isa/compiler/assembly.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "backend/isa/compiler/emit/emission.h"

namespace sessile::isa {
namespace {

constexpr int kNever = INT32_MAX;

void add_once(std::vector<int>& list, int slot) {
  if (std::ranges::count(list, slot) == 0) list.push_back(slot);
}

std::string_view operation_of(const graph::Node& node) {
  if (const auto* map = node.as<graph::Map>()) return name_of(map->operation);
  if (node.as<graph::Reduce>() != nullptr) return "reduce";
  if (node.as<graph::Scan>() != nullptr) return "scan";
  return node.as<graph::Scatter>() != nullptr ? "scatter" : "control flow";
}

/// Round k is a graph for the host, then a program, then control flow. Each may be empty.
class Assembler {
 public:
  Assembler(const Terms& terms, const Repertoire& repertoire, std::vector<Assignment> assignments,
            Controls controls)
      : terms_(terms),
        graph_(terms.graph()),
        repertoire_(repertoire),
        assignments_(std::move(assignments)),
        controls_(std::move(controls)),
        rounds_(graph_.size(), kNever) {}

  Offload run(int64_t first_address) && {
    result_.memory_bytes = first_address;
    for (const NodeId id : graph_.parameters()) result_.inputs.push_back(slot_of(as_made(id)));
    schedule_kernels();
    wanted_.resize(last_round_ + 1);
    std::vector<std::vector<Offload::Stage>> offloaded(last_round_ + 1);
    for (int round = 0; round < last_round_; ++round) {
      if (Offload::Stage program = program_of(round); !program.layers.empty())
        offloaded[round].push_back(std::move(program));
    }
    for (const auto& [id, control] : controls_) offloaded[rounds_[id]].push_back(control_stage(id));
    for (const auto& [name, id] : graph_.outputs()) {
      result_.outputs.push_back(want(whole(id), last_round_));
      if (graph_[id].as<graph::Parameter>() == nullptr)
        result_.slots[result_.outputs.back()].name = name;
    }
    schedule_host();
    for (int round = last_round_; round >= 0; --round) {
      std::move(offloaded[round].rbegin(), offloaded[round].rend(),
                std::back_inserter(result_.stages));
      Offload::Stage stage = host_stage(round, wanted_[round]);
      if (!stage.outputs.empty()) result_.stages.push_back(std::move(stage));
    }
    std::ranges::reverse(result_.stages);
    result_.preparation = host_stage(-1, constants_);
    list_host_operations();
    return std::move(result_);
  }

 private:
  bool has_kernel(NodeId id) const {
    return assignments_[id].is_needed && !assignments_[id].kernels.empty();
  }
  bool is_steered(NodeId id) const {
    return controls_.contains(graph_[id].as<graph::Result>() != nullptr ? graph_[id].inputs[0]
                                                                        : id);
  }
  /// Whether no graph of the host computes it.
  bool is_given(NodeId id) const {
    return has_kernel(id) || is_steered(id) || graph_[id].as<graph::Parameter>() != nullptr;
  }
  bool is_constant(NodeId id) const {
    return terms_.is_constant(id) && !assignments_[id].is_dynamic;
  }
  Stored whole(NodeId id) const { return {id, natural_layout(graph_[id])}; }
  Stored as_made(NodeId id) const {
    return has_kernel(id) ? assignments_[id].kernels[0].result() : whole(id);
  }

  /// Views and constants are rebuilt by each graph that reads them.
  bool is_inlined(NodeId id) const {
    return !has_kernel(id) && (graph_[id].as<graph::View>() != nullptr || is_constant(id));
  }

  int slot_of(const Stored& stored) {
    const auto [entry, is_new] =
        slots_.try_emplace({stored.node, stored.layout, stored.needs_zeros, stored.is_packed,
                            stored.literal.type, stored.literal.bits},
                           static_cast<int>(result_.slots.size()));
    if (!is_new) return entry->second;
    const std::vector<int64_t> shape = stored.shape();
    Offload::Slot slot{"constant", {stored.literal.type, {shape.begin(), shape.end()}}};
    if (stored.node >= 0) {
      const graph::Node& node = graph_[stored.node];
      const auto* parameter = node.as<graph::Parameter>();
      slot.name = parameter != nullptr ? parameter->name : node.origin;
      slot.type.element = node.type.element;
      slot.is_rearranged = stored != whole(stored.node);
      if (!slot.is_rearranged) slot.type = node.type;
    }
    result_.slots.push_back(std::move(slot));
    stored_.push_back(stored);
    return entry->second;
  }

  void fill(int number, const Literal& literal) {
    Offload::Slot& slot = result_.slots[number];
    if (std::exchange(slot.is_constant, true)) return;
    slot.value = Tensor::zeros(literal.type, stored_[number].shape());
    for (int64_t position = 0; position < slot.value.size(); ++position)
      slot.value.set(position, literal);
  }

  /// Asks for the tensor to exist when the host's part of the round is over.
  int want(const Stored& stored, int round) {
    const int number = slot_of(stored);
    Offload::Slot& slot = result_.slots[number];
    if (stored.node < 0) {
      fill(number, stored.literal);
    } else if (is_constant(stored.node)) {
      slot.is_constant = true;
      const auto* constant = graph_[stored.node].as<graph::Constant>();
      if (constant != nullptr && stored == whole(stored.node)) {
        slot.value = constant->value;
      } else {
        add_once(constants_, number);
      }
    } else if ((stored != as_made(stored.node) || !is_given(stored.node)) &&
               requested_.insert(number).second) {
      wanted_[round].push_back(number);
    }
    return number;
  }

  std::vector<Stored> reads_of(NodeId id) const {
    std::vector<Stored> reads;
    for (const Scheduled& kernel : assignments_[id].kernels)
      std::ranges::copy(kernel.reads(), std::back_inserter(reads));
    for (const NodeId input : has_kernel(id) ? std::vector<NodeId>() : graph_[id].inputs)
      reads.push_back(whole(input));
    return reads;
  }

  /// Each kernel runs as early as it can.
  void schedule_kernels() {
    std::vector<int> on_host(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!has_kernel(id) && !controls_.contains(id)) {
        for (const NodeId input : graph_[id].inputs)
          on_host[id] = std::max(on_host[id], on_host[input]);
        continue;
      }
      rounds_[id] = 0;
      for (const Stored& read : reads_of(id)) {
        if (read.node < 0) continue;
        const bool is_direct = has_kernel(read.node) && read == as_made(read.node);
        rounds_[id] = std::max(rounds_[id], is_direct ? rounds_[read.node] : on_host[read.node]);
      }
      on_host[id] = rounds_[id] + 1;
      last_round_ = std::max(last_round_, on_host[id]);
    }
  }

  /// Each node of the host runs as late as it can, which keeps chains of them together.
  void schedule_host() {
    const auto need = [&](NodeId id, int round) {
      if (!has_kernel(id) && !is_steered(id)) rounds_[id] = std::min(rounds_[id], round);
    };
    for (int round = 0; round <= last_round_; ++round) {
      for (const int slot : wanted_[round]) need(stored_[slot].node, round);
    }
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (has_effect(graph_[id])) need(id, last_round_);
      for (const NodeId input : graph_[id].inputs) need(input, is_given(id) ? kNever : rounds_[id]);
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].as<graph::Result>() != nullptr) rounds_[id] = rounds_[graph_[id].inputs[0]];
    }
    // An output that an earlier round computes anyway comes from there.
    for (int round = 0; round <= last_round_; ++round) {
      std::erase_if(wanted_[round], [&](int slot) {
        const NodeId id = stored_[slot].node;
        const bool is_earlier =
            rounds_[id] < round && stored_[slot] == whole(id) && !has_kernel(id) && !is_inlined(id);
        if (is_earlier) wanted_[rounds_[id]].push_back(slot);
        return is_earlier;
      });
    }
  }

  int64_t address_of(int number) {
    Offload::Slot& slot = result_.slots[number];
    if (!slot.address) {
      const int64_t bytes = element_count(slot.type.shape).offset() * size_of(slot.type.element);
      slot.address =
          (result_.memory_bytes + kTensorAlignment - 1) / kTensorAlignment * kTensorAlignment;
      result_.memory_bytes = *slot.address + bytes;
    }
    return *slot.address;
  }

  Offload::Layer layer_of(const Scheduled& scheduled) {
    const std::vector<Buffer>& buffers = repertoire_.description().buffers;
    Offload::Layer layer{.bytes = scheduled.schedule.rows_used};
    for (size_t number = 0; number < buffers.size(); ++number)
      layer.bytes[number] =
          buffers[number].real_bytes(layer.bytes[number] * buffers[number].row_bytes());
    for (const NodeId node : scheduled.nodes(graph_)) {
      const std::string& origin = graph_[node].origin;
      if (terms_.is_constant(node) || graph_[node].as<graph::View>() != nullptr) continue;
      if (std::ranges::count(layer.origins, origin) == 0) layer.origins.push_back(origin);
      if (is_product(graph_, graph_[node]))
        layer.flops += 2 * element_count(graph_[graph_[node].inputs[0]].type.shape).offset();
      offloaded_origins_.insert(origin);
    }
    if (layer.origins.empty()) layer.origins = {graph_[scheduled.job.root].origin};
    return layer;
  }

  Offload::Stage program_of(int round) {
    Offload::Stage stage;
    Drafts drafts;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!has_kernel(id) || rounds_[id] != round) continue;
      for (const Stored& read : reads_of(id)) {
        const int slot = want(read, round);
        if (std::ranges::count(stage.outputs, slot) == 0) add_once(stage.inputs, slot);
        address_of(slot);
      }
      stage.outputs.push_back(slot_of(as_made(id)));
      // Nothing else ever writes there, so the padding is written once.
      if (const std::optional<Literal>& padding = assignments_[id].fill) {
        fill(stage.outputs.back(), *padding);
        stage.inputs.push_back(stage.outputs.back());
      }
      const auto address = [&](const Stored& stored) { return address_of(slot_of(stored)); };
      for (const Scheduled& scheduled : assignments_[id].kernels) {
        std::ranges::move(draft_kernel(scheduled.kernel, scheduled.schedule, address),
                          std::back_inserter(drafts));
        drafts.push_back({Draft::Kind::probe, static_cast<int>(stage.layers.size())});
        stage.layers.push_back(layer_of(scheduled));
      }
    }
    stage.work = make_program(std::move(drafts), repertoire_);
    return stage;
  }

  Offload::Stage control_stage(NodeId id) {
    Offload::Control& control = controls_[id];
    Offload::Stage stage{.outputs = std::vector(control.results.size(), -1)};
    for (const Stored& read : reads_of(id)) stage.inputs.push_back(want(read, rounds_[id]));
    for (NodeId other = id + 1; other < graph_.size(); ++other) {
      const auto* result = graph_[other].as<graph::Result>();
      if (result != nullptr && graph_[other].inputs[0] == id)
        stage.outputs[result->position] = slot_of(whole(other));
    }
    for (const Offload& body : control.bodies)
      std::ranges::copy(body.host_operations, std::back_inserter(result_.host_operations));
    stage.work = std::move(control);
    return stage;
  }

  /// The graph that gives these slots. What it reads from earlier rounds becomes wanted there.
  Offload::Stage host_stage(int round, const std::vector<int>& outputs) {
    const auto is_local = [&](NodeId id) {
      return is_inlined(id) || (!is_given(id) && rounds_[id] == round);
    };
    std::vector<bool> is_used(graph_.size());
    for (const int slot : outputs) is_used[stored_[slot].node] = true;
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (round == last_round_ && has_effect(graph_[id])) is_used[id] = true;
      if (!is_used[id] || !is_local(id)) continue;
      for (const NodeId input : graph_[id].inputs) is_used[input] = true;
    }
    Offload::Stage stage{graph::Graph(), {}, outputs};
    ops::Builder builder;
    graph::Graph& graph = builder.graph();
    std::vector<NodeId> copies(graph_.size(), -1);
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!is_used[id]) continue;
      graph::Node node = graph_[id];
      graph.set_origin(node.origin);
      if (is_local(id)) {
        for (NodeId& input : node.inputs) input = copies[input];
        copies[id] = graph.add(std::move(node));
        continue;
      }
      const Stored stored = as_made(id);
      const int slot = stage.inputs.emplace_back(want(stored, std::min(rounds_[id], round)));
      copies[id] = graph.parameter(result_.slots[slot].name, result_.slots[slot].type);
      if (stored != whole(id)) copies[id] = unpack(builder, copies[id], stored, node.type.shape);
    }
    for (const int slot : outputs) {
      const Stored& stored = stored_[slot];
      graph.set_origin(graph_[stored.node].origin);
      const NodeId node = copies[stored.node];
      graph.output(result_.slots[slot].name,
                   stored == whole(stored.node) ? node : pack(builder, node, stored));
    }
    for (const auto& [condition, message] : graph_.requirements()) {
      if (round == last_round_) graph.require(condition, message);
    }
    stage.work = std::move(graph);
    return stage;
  }

  /// One entry for each operator of the source model. One whose product is offloaded is listed by
  /// the operations that remain.
  void list_host_operations() {
    std::vector<std::string> origins;
    std::map<std::string, std::vector<NodeId>> nodes;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const graph::Node& node = graph_[id];
      if (!assignments_[id].is_needed || is_given(id) || assignments_[id].reason.empty()) continue;
      if (!nodes.contains(node.origin)) origins.push_back(node.origin);
      nodes[node.origin].push_back(id);
    }
    for (const std::string& origin : origins) {
      std::vector<std::string_view> names;
      NodeId weightiest = nodes[origin][0];
      for (const NodeId id : nodes[origin]) {
        if (std::ranges::count(names, operation_of(graph_[id])) == 0)
          names.push_back(operation_of(graph_[id]));
        if (is_product(graph_, graph_[id]) || assignments_[id].is_out_of_budget) weightiest = id;
      }
      const bool is_whole =
          !offloaded_origins_.contains(origin) || is_product(graph_, graph_[weightiest]);
      result_.host_operations.push_back({is_whole ? origin : fmt::to_string(fmt::join(names, ", ")),
                                         is_whole ? "" : origin, assignments_[weightiest].reason});
    }
  }

  const Terms& terms_;
  const graph::Graph& graph_;
  const Repertoire& repertoire_;
  std::vector<Assignment> assignments_;
  Controls controls_;
  std::vector<int> rounds_;
  /// It has no program.
  int last_round_ = 0;
  std::map<std::tuple<NodeId, Layout, bool, bool, ElementType, uint64_t>, int> slots_;
  /// By slot.
  std::vector<Stored> stored_;
  /// The slots that the host computes in each round, and once for all runs.
  std::vector<std::vector<int>> wanted_;
  std::vector<int> constants_;
  std::set<int> requested_;
  std::set<std::string> offloaded_origins_;
  Offload result_;
};

}  // namespace

Offload assemble(const Terms& terms, const Repertoire& repertoire,
                 std::vector<Assignment> assignments, Controls controls, int64_t first_address) {
  return Assembler(terms, repertoire, std::move(assignments), std::move(controls))
      .run(first_address);
}

}  // namespace sessile::isa
