#include "frontend/tile/program.h"

#include <algorithm>
#include <set>

#include "frontend/tile/scope.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"

namespace sessile::tile {
namespace {

using namespace ops;
using Kind = Expression::Kind;
using Names = std::set<std::string_view>;

bool is_tile(const Function& function) { return function.language == Function::Language::tile; }

void add_names(const Expression& expression, Names& names) {
  walk(expression, [&](const Expression& part) {
    if (part.kind == Kind::name) names.insert(part.token.text);
  });
}

/// The names on whose values indices or shapes depend.
Names find_sizes(const Function& function) {
  static const Names kTakeSizes = {
      "as_float",           "as_int",   "as_uint", "reshape", "index", "builtin_softmax",
      "builtin_logsoftmax", "prng_step"};
  Names tensors;
  for (const Declaration& input : function.inputs) tensors.insert(input.name.text);
  for (const Statement& statement : function.statements) tensors.insert(statement.target.text);
  Names names;
  const auto note_arguments = [&](const Expression& part) {
    const bool takes_sizes = kTakeSizes.contains(part.token.text);
    if (part.kind != Kind::call || (!takes_sizes && !tensors.contains(part.token.text))) return;
    for (size_t position = takes_sizes ? 1 : 0; position < part.operands.size(); ++position)
      add_names(part.operands[position], names);
  };
  for (auto statement = function.statements.rbegin(); statement != function.statements.rend();
       ++statement) {
    walk(statement->value, note_arguments);
    if (statement->aggregation.empty() && names.contains(statement->target.text))
      add_names(statement->value, names);
    for (const auto* list : {&statement->indices, &statement->sizes}) {
      for (const Expression& expression : *list) add_names(expression, names);
    }
    for (auto clause = statement->clauses.rbegin(); clause != statement->clauses.rend(); ++clause) {
      walk(clause->first, note_arguments);
      if (clause->kind == Clause::Kind::binding && !names.contains(clause->subject.token.text))
        continue;
      for (const auto* part : {&clause->subject, &clause->first, &clause->second})
        add_names(*part, names);
    }
  }
  return names;
}

/// What can be said about names before any shape is known.
void check_names(const Function& function) {
  Names defined;
  Names assigned;
  for (const Declaration& input : function.inputs) {
    if (!defined.insert(input.name.text).second)
      fail_at(input.name, "\"{}\" is already defined", input.name.text);
  }
  for (const Declaration& input : function.inputs) {
    for (const Expression& size : input.sizes.value_or(std::vector<Expression>()))
      add_names(size, defined);
  }
  for (const Statement& statement : function.statements) {
    const auto check = [&](const Expression& part) {
      const std::string_view name = part.token.text;
      const bool is_capital = !name.empty() && name[0] >= 'A' && name[0] <= 'Z';
      if (is_tile(function) && is_capital && !defined.contains(name))
        fail_at(part.token, "\"{}\" is not defined", name);
    };
    walk(statement.value, check);
    for (const Expression& size : statement.sizes) walk(size, check);
    const Token& target = statement.target;
    if (defined.contains(target.text) && (is_tile(function) || !assigned.contains(target.text))) {
      fail_at(target, "\"{}\" is already defined, and cannot be assigned{}", target.text,
              assigned.contains(target.text) ? " again" : "");
    }
    defined.insert(target.text);
    assigned.insert(target.text);
  }
  for (const Declaration& output : function.outputs) {
    if (!defined.contains(output.name.text))
      fail_at(output.name, "the output \"{}\" is never assigned", output.name.text);
  }
}

/// Defines the size names that are new, and checks the others.
class SizeMatcher {
 public:
  explicit SizeMatcher(Scope& scope) : scope_(scope) {}

  void match(const Declaration& declared, const Value& value) {
    if (!declared.sizes) return;
    const Token& name = declared.name;
    if (value.rank() != std::ssize(*declared.sizes)) {
      fail_at(name, "expected \"{}\" to have rank {}, found {}", name.text, declared.sizes->size(),
              describe(value));
    }
    for (int axis = 0; axis < value.rank(); ++axis) {
      const Expression& size = (*declared.sizes)[axis];
      const int64_t found = value.size(axis).offset();
      if (size.kind == Kind::name && !scope_.has(size.token.text)) {
        scope_.define(size.token, weak_integer(scope_.builder(), found));
        sources_[size.token.text] = fmt::format(" in \"{}\"", name.text);
      } else if (const int64_t expected = evaluate_size(size, scope_); expected != found) {
        fail_at(size.token, "sizes disagree: {} is {}{}, but axis {} of \"{}\" has {}",
                size.kind == Kind::name ? size.token.text : "the size", expected,
                sources_[size.token.text], axis, name.text, found);
      }
    }
  }

 private:
  Scope& scope_;
  std::map<std::string_view, std::string> sources_;
};

/// Fails the run unless all the tensors are finite. It comes last, where it parts no kernels.
void require_finite(Builder& builder, const std::vector<Value>& tensors) {
  builder.set_origin("the check for infinities next to padding");
  Value total = scalar(builder, Literal::from_double(ElementType::float32, 0));
  for (const Value& tensor : tensors)
    total =
        total + cast(sum(tensor * 0.0, axis_range(0, tensor.rank()), false), ElementType::float32);
  const Value has_nan = cast(~equal(total, 0.0), ElementType::int64);
  builder.require(-builder.extent(has_nan.node(), {0, 1}), "a factor is not finite");
}

}  // namespace

struct Program::Syntax {
  explicit Syntax(std::string whole) : text(std::move(whole)), function(parse(text)) {}

  std::string text;
  Function function;
};

Program::Program(std::string text) : syntax_(std::make_shared<Syntax>(std::move(text))) {
  const Function& function = syntax_->function;
  check_names(function);
  if (function.outputs.empty()) fail("the kernel has no outputs");
  const Names sizes = find_sizes(function);
  for (const Declaration& input : function.inputs)
    inputs_.push_back({std::string(input.name.text), input.type, sizes.contains(input.name.text)});
  for (const Declaration& output : function.outputs) outputs_.emplace_back(output.name.text);
}

Lowered Program::lower(const std::vector<Argument>& arguments, bool may_pad) const {
  const Function& function = syntax_->function;
  ensure(arguments.size() == inputs_.size(), "a kernel has the wrong count of arguments");
  Builder builder;
  Scope scope(builder, may_pad);
  for (size_t position = 0; position < arguments.size(); ++position) {
    const auto& [type, size] = arguments[position];
    const Declaration& input = function.inputs[position];
    const Value value(builder, builder.graph().parameter(inputs_[position].name, type));
    if (input.type && input.type != type.element) {
      fail_at(input.name, "expected \"{}\" to be {}, found {}", input.name.text,
              name_of(*input.type), describe(value));
    }
    scope.define(input.name, size ? weak_integer(builder, *size) : Operand{value});
  }
  SizeMatcher sizes(scope);
  for (const Declaration& input : function.inputs) sizes.match(input, scope.find(input.name).value);

  Origins origins;
  for (const Statement& statement : function.statements) {
    const Token& target = statement.target;
    builder.set_origin(fmt::format("{} in line {}", target.text, target.line));
    located(target, [&] {
      if (!is_tile(function)) {
        evaluate_comprehension(statement, scope, origins);
      } else if (statement.aggregation.empty()) {
        scope.define(target, evaluate_elementwise(statement.value, scope));
      } else {
        scope.define(target, {evaluate_contraction(statement, scope)});
      }
    });
  }
  for (const Declaration& output : function.outputs) {
    const Value value = settled(scope.find(output.name));
    sizes.match(output, value);
    builder.graph().output(std::string(output.name.text),
                           cast(value, output.type.value_or(value.element())).node());
  }
  const bool assumes_finite = may_pad && !scope.assumed_finite()->empty();
  if (assumes_finite) require_finite(builder, *scope.assumed_finite());
  return {std::move(builder.graph()), assumes_finite};
}

}  // namespace sessile::tile
