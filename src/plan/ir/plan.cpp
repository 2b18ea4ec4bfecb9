#include "plan/ir/plan.h"

#include <fmt/format.h>

#include <array>
#include <unordered_map>

namespace sessile::plan {
namespace {

template <typename StageType, typename PlanType>
std::vector<StageType*> collect_stages(PlanType& plan) {
  std::vector<StageType*> stages;
  for (auto& step : plan.steps) {
    if (auto* kernel = std::get_if<Kernel>(&step)) {
      for (StageType& stage : kernel->stages) stages.push_back(&stage);
    }
  }
  return stages;
}

class Printer {
 public:
  explicit Printer(const Plan& plan) : plan_(plan) {}

  std::string print() && {
    for (const Kernel& kernel : plan_.preparation) print_kernel("prepare", kernel);
    for (const Step& step : plan_.steps) print_step(step);
    constexpr std::array kStorage = {"input",     "output", "constant", "prepared",
                                     "workspace", "result", "local"};
    std::string header;
    for (const BufferId id : mentioned_) {
      const Buffer& buffer = plan_.buffers[id];
      header +=
          fmt::format("b{}: {} {}{}  # {}\n", id, kStorage.at(static_cast<size_t>(buffer.storage)),
                      name_of(buffer.type), to_string(buffer.shape), buffer.name);
    }
    return header + text_;
  }

 private:
  std::string name(BufferId buffer) {
    mentioned_.insert(buffer);
    return fmt::format("b{}", buffer);
  }

  std::string names(const std::vector<BufferId>& buffers) {
    std::string list;
    for (const BufferId buffer : buffers) list += " " + name(buffer);
    return list;
  }

  /// Numbers variables from zero in each kernel, so that the text is the same on every compile.
  std::string declare(const std::vector<Expr>& variables) {
    std::string list;
    for (const Expr& variable : variables) {
      const Expr extent = substitute(extent_of(variable), renaming_);
      const Expr renamed = Expr::variable(next_variable_++, extent);
      renaming_[number_of(variable)] = renamed;
      list += fmt::format(" {}<{}", to_string(renamed), to_string(extent));
    }
    return list;
  }

  std::string indices(const std::vector<Expr>& expressions) const {
    return to_string(substitute(expressions, renaming_));
  }

  std::string scalar(const Scalar& root) {
    plan::visit({root}, [&](const Scalar& node) {
      if (values_.contains(node.get())) return;
      std::string operands;
      for (const Scalar& operand : node->operands) operands += " " + values_[operand.get()];
      std::string value;
      switch (node->kind) {
        case ScalarKind::literal:
          value = to_string(node->literal);
          break;
        case ScalarKind::index:
          value = indices(node->indices);
          break;
        case ScalarKind::load:
          value = name(node->buffer) + indices(node->indices);
          break;
        case ScalarKind::reduced:
          value = "reduced";
          break;
        default:
          value = fmt::format("%{}", next_value_++);
          text_ +=
              fmt::format("    {} = {}{}\n", value,
                          node->kind == ScalarKind::choice ? "choice " + indices(node->indices)
                                                           : std::string(name_of(node->operation)),
                          operands);
      }
      values_[node.get()] = value;
    });
    return values_[root.get()];
  }

  void print_kernel(std::string_view kind, const Kernel& kernel) {
    renaming_.clear();
    next_variable_ = 0;
    const Condition& condition = kernel.condition;
    text_ += fmt::format("{}{}{}\n", kind, declare(kernel.shared),
                         condition.holds == 1 ? "" : " when " + condition.words);
    for (const Stage& stage : kernel.stages) {
      values_.clear();
      next_value_ = 0;
      const auto position = static_cast<size_t>(&stage - kernel.stages.data());
      if (kernel.stream.end != 0 && position == kernel.stream.begin)
        text_ += "  stream" + declare(without_constants({kernel.stream.block})) + "\n";
      if (kernel.stream.end != 0 && position == kernel.stream.end) text_ += "  after the stream\n";
      text_ += "  for" + declare(stage.variables);
      if (stage.reduction)
        text_ +=
            (stage.is_sequential ? " in order" : " over") + declare(stage.reduction->variables);
      text_ += fmt::format("  # {}\n", fmt::join(stage.origins, ", "));
      if (stage.reduction && stage.reduction->term) {
        const std::string term = scalar(stage.reduction->term);
        text_ += fmt::format("    reduced = {} of {}\n", name_of(stage.reduction->operation), term);
      }
      for (const Store& store : stage.stores) {
        const std::string value = scalar(store.value);
        text_ +=
            fmt::format("    {}{} = {}\n", name(store.buffer), indices(store.coordinates), value);
      }
    }
  }

  void print_step(const Step& step) {
    if (const auto* kernel = std::get_if<Kernel>(&step)) {
      print_kernel("kernel", *kernel);
    } else if (const auto* extent = std::get_if<ReadExtent>(&step)) {
      text_ += fmt::format("{} = {}\n", to_string(extent->symbol), name(extent->buffer));
    } else if (const auto* branch = std::get_if<Branch>(&step)) {
      text_ += fmt::format("branch{} giving{}\n", names(branch->inputs), names(branch->results));
    } else {
      const auto& repeat = std::get<Repeat>(step);
      text_ += fmt::format("repeat{} giving{}\n", names(repeat.inputs), names(repeat.results));
    }
    for (const Plan* nested : nested_plans(step)) text_ += "{\n" + to_string(*nested) + "}\n";
  }

  const Plan& plan_;
  std::string text_;
  std::set<BufferId> mentioned_;
  Substitution renaming_;
  std::unordered_map<const ScalarNode*, std::string> values_;
  int next_value_ = 0;
  int next_variable_ = 0;
};

}  // namespace

std::vector<Stage*> stages_of(Plan& plan) { return collect_stages<Stage>(plan); }
std::vector<const Stage*> stages_of(const Plan& plan) { return collect_stages<const Stage>(plan); }

std::vector<Plan*> nested_plans(const Step& step) {
  if (const auto* branch = std::get_if<Branch>(&step))
    return {branch->then_plan.get(), branch->else_plan.get()};
  if (const auto* repeat = std::get_if<Repeat>(&step)) return {repeat->body.get()};
  return {};
}

std::string to_string(const Plan& plan) { return Printer(plan).print(); }

bool would_overfill(const Kernel& kernel, const Stage& stage) {
  constexpr int kMostFunctions = 32;
  int count = 0;
  const auto add = [&](const Scalar& node) {
    count += node->kind == ScalarKind::operation && is_transcendental(node->operation) ? 1 : 0;
  };
  plan::visit(roots_of(stage), add);
  if (count == 0) return false;
  for (const Stage& present : kernel.stages) plan::visit(roots_of(present), add);
  return count > kMostFunctions;
}

}  // namespace sessile::plan
