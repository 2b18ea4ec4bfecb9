#pragma once

#include <map>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include "frontend/onnx/call.h"
#include "frontend/onnx/storage.h"

namespace sessile::onnx {

/// Counts nodes after functions are inlined and loops over sequences unrolled.
inline constexpr int64_t kMostNodes = 1'000'000;

inline constexpr int kMostVariants = 64;

/// What a translation must know, though only a run does.
struct Question {
  /// One or zero.
  Expr flag;
  /// What to assume where there cannot be variants for both answers.
  std::optional<bool> usual;
  /// The error of a run that breaks that assumption, or of the import if there is none.
  std::string refusal;
};

/// Unlike an `Error`, it does not count against one variant.
struct TooManyVariants {};

/// The answers that lead to one variant, in the order of their questions.
struct Route {
  std::vector<bool> answers;
  /// Whether further questions get their usual answer. If not, the first one ends the graph.
  bool is_extended = false;
  size_t asked = 0;

  bool ends_in_question() const { return asked > answers.size(); }
};

/// What all scopes of one import share.
struct Import {
  Import(const Model& parsed, Storage& bytes);
  /// The model's own function that the node calls, if any.
  const Function* callee(const NodeMessage& node) const;

  const Model& model;
  Storage& storage;
  std::map<std::tuple<std::string_view, std::string_view, std::string_view>, const Function*>
      functions;
  int64_t translated_nodes = 0;
  /// The nodes that have drawn random numbers.
  int64_t draws = 0;
  /// The answers to the current node's questions, in order, and how many it has asked.
  std::vector<bool> answers;
  size_t asked = 0;
  /// The flags that the current variant has answers for.
  std::vector<std::pair<Expr, bool>> settled;
  int variants = 1;
  /// If set, only this variant is translated.
  Route* route = nullptr;
};

/// The names of one graph or function body, and the translation of its nodes.
class Scope {
 public:
  Scope(Import& import, ops::Builder& builder);
  /// For a graph in an attribute. With another builder, it sees only the known values of `outer`.
  Scope(Scope& outer, ops::Builder& builder);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  ops::Builder& builder() const { return builder_; }
  Storage& storage() const { return import_.storage; }
  int64_t opset() const { return opset_; }
  /// Gives each node that draws random numbers a number of its own.
  int64_t next_draw() const { return import_.draws++; }
  /// Whether the node, or one in its graphs or its function, draws any.
  bool draws(const NodeMessage& node) const;
  /// A nested graph's gradient computes it again, and must see the same random numbers. So it is
  /// passed keys for them, one without a seed and one with. Elsewhere there are none.
  std::vector<Value>& random_keys() { return random_keys_; }

  void define(std::string_view name, Operand operand) { values_[name] = std::move(operand); }
  Operand constant(const TensorMessage& message);
  /// The empty name gives nothing.
  Operand find(std::string_view name);
  /// Follows a reference to an attribute of the enclosing function, which may be absent.
  const Attribute* resolve(const Attribute& attribute) const;

  /// The outputs of a graph whose inputs have been defined.
  Operands translate(const GraphMessage& graph);
  /// The same for the model's own graph. Where a node asks a question, the rest of the graph is
  /// translated once for each answer, and the run chooses. A route that ends in a question gives
  /// that question's flag instead.
  Operands translate_model(const GraphMessage& graph);
  /// The answer in the current variant.
  bool ask(Question question);

 private:
  Operands translate_rest(const GraphMessage& graph, size_t first, std::vector<bool> answers);
  std::optional<Operands> try_both_answers(const GraphMessage& graph, size_t first,
                                           Question& question, const std::vector<bool>& answers);
  void assume(const Question& question);
  Operands outputs_of(const GraphMessage& graph);
  void translate_named(const NodeMessage& node);
  void translate(const NodeMessage& node);
  Operands call_function(const Function& function, Call& call);

  Import& import_;
  ops::Builder& builder_;
  Scope* outer_ = nullptr;
  int depth_ = 0;
  /// Whether it is part of a loop or of a branch that a run decides.
  bool is_nested_ = false;
  int64_t opset_;
  Attributes function_attributes_;
  std::vector<Value> random_keys_;
  std::unordered_map<std::string_view, Operand> values_;
  /// Read when they are first used, so that an unused one can be of any type.
  std::unordered_map<std::string_view, const TensorMessage*> initializers_;
};

}  // namespace sessile::onnx
