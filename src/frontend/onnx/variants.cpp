// Ranks and axes are fixed in a graph. Where one depends on an open size or on an input, the rest
// of the model becomes a branch, with a variant on each side. Where there are too many for that,
// each is a graph of its own, which a route of answers leads to.

#include <algorithm>
#include <array>
#include <set>

#include "frontend/onnx/scope.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"

namespace sessile::onnx {
namespace {

std::set<std::string_view> names_read_from(const GraphMessage& graph, size_t first) {
  std::set<std::string_view> names;
  for (const NodeMessage& node : std::span(graph.nodes).subspan(first)) {
    names.insert(node.inputs.begin(), node.inputs.end());
    names.insert(node.captures.begin(), node.captures.end());
  }
  for (const ValueInfo& output : graph.outputs) names.insert(output.name);
  return names;
}

bool has_stated_ranks(const std::vector<Value>& outputs, const GraphMessage& graph) {
  return std::ranges::equal(outputs, graph.outputs, [](const Value& value, const ValueInfo& port) {
    return port.shape && std::ssize(*port.shape) == value.rank();
  });
}

/// Makes the route's next answer the usual one, if it has any.
bool follow(Route& route, Question& question) {
  if (route.is_extended && route.asked == route.answers.size())
    route.answers.push_back(question.usual == true);
  ++route.asked;
  if (route.ends_in_question()) return false;
  question.usual = route.answers[route.asked - 1];
  question.refusal = fmt::format(
      "the model has more than {} variants, and only a run on NumPy arrays compiles those that it "
      "lacks",
      kMostVariants);
  return true;
}

}  // namespace

bool Scope::ask(Question question) {
  if (const auto known = question.flag.constant()) return *known != 0;
  // A node asks the same in each variant, though its symbols may be new ones.
  if (!is_nested_) {
    const bool is_answered = import_.asked < import_.answers.size();
    for (const auto& [flag, answer] : import_.settled) {
      if (!is_answered && flag == question.flag) import_.answers.push_back(answer);
      if (import_.asked < import_.answers.size()) break;
    }
    if (import_.asked == import_.answers.size()) throw std::move(question);
    return import_.answers[import_.asked++];
  }
  if (!question.usual) fail("{}", question.refusal);
  assume(question);
  return question.usual == true;
}

void Scope::assume(const Question& question) {
  builder_.require(question.usual == true ? question.flag - 1 : -question.flag, question.refusal);
}

Operands Scope::translate_model(const GraphMessage& graph) {
  for (const TensorMessage& tensor : graph.initializers) initializers_[tensor.name] = &tensor;
  return translate_rest(graph, 0, {});
}

Operands Scope::translate_rest(const GraphMessage& graph, size_t first, std::vector<bool> answers) {
  for (size_t position = first; position < graph.nodes.size();) {
    import_.answers = std::move(answers);
    import_.asked = 0;
    try {
      translate_named(graph.nodes[position]);
      answers = {};
      ++position;
    } catch (Question& question) {
      answers = import_.answers;
      const std::string origin = builder_.origin();
      if (import_.route != nullptr) {
        if (!follow(*import_.route, question)) return {index_scalar(builder_, question.flag)};
      } else if (auto outputs = try_both_answers(graph, position, question, answers)) {
        return *outputs;
      }
      builder_.set_origin(origin);
      assume(question);
      answers.push_back(question.usual == true);
      import_.settled.emplace_back(question.flag, answers.back());
    }
  }
  return outputs_of(graph);
}

/// If only one answer can be had, this makes it the question's usual one, and gives nothing.
std::optional<Operands> Scope::try_both_answers(const GraphMessage& graph, size_t first,
                                                Question& question,
                                                const std::vector<bool>& answers) {
  const std::string refusal = fmt::format("{}: {}", builder_.origin(), question.refusal);
  if (++import_.variants > kMostVariants) {
    if (question.usual) return std::nullopt;
    throw TooManyVariants();
  }
  std::vector<std::pair<std::string_view, Operand>> live;
  std::vector<Value> arguments;
  for (const std::string_view name : names_read_from(graph, first)) {
    if (const auto found = values_.find(name); found != values_.end()) {
      const Operand& operand = live.emplace_back(*found).second;
      if (operand.tensor) arguments.push_back(operand.tensor);
      if (operand.sequence) std::ranges::copy(*operand.sequence, std::back_inserter(arguments));
    }
  }

  // The unusual answer goes first, because it mostly fails, and soon.
  const bool unusual = question.usual == false;
  const size_t settled = import_.settled.size();
  std::optional<bool> failing;
  std::array<bool, 2> is_as_stated{};
  const auto variant = [&](bool answer) {
    return [&, answer](ops::Builder& builder, const std::vector<Value>& received) {
      Scope rest(*this, builder);
      rest.is_nested_ = false;
      auto next = received.begin();
      for (auto [name, operand] : live) {
        if (operand.tensor) operand.tensor = *next++;
        if (operand.sequence) {
          const auto begin = std::exchange(next, next + std::ssize(*operand.sequence));
          operand = Operand::of_sequence({begin, next});
        }
        rest.define(name, operand);
      }
      import_.settled.resize(settled);
      import_.settled.emplace_back(question.flag, answer);
      std::vector<bool> more = answers;
      more.push_back(answer);
      failing = answer;
      const Operands results = rest.translate_rest(graph, first, more);
      failing.reset();
      std::vector<Value> outputs = tensors_of(results);
      is_as_stated.at(answer ? 1 : 0) = has_stated_ranks(outputs, graph);
      return outputs;
    };
  };
  try {
    const Value flag = index_scalar(builder_, unusual ? question.flag : 1 - question.flag);
    const std::vector<Value> outputs = ops::branch(cast(flag, ElementType::boolean), arguments,
                                                   variant(unusual), variant(!unusual));
    return Operands(outputs.begin(), outputs.end());
  } catch (const Error& error) {
    import_.settled.resize(settled);
    if (failing) {
      question = {question.flag, !*failing, error.what()};
    } else if (!question.usual && is_as_stated[0] != is_as_stated[1]) {
      question = {question.flag, is_as_stated[1], error.what()};
    } else if (!question.usual) {
      throw Error(refusal);
    }
    return std::nullopt;
  }
}

}  // namespace sessile::onnx
