#include "frontend/tile/syntax.h"

#include <algorithm>
#include <map>

namespace sessile::tile {
namespace {

using Kind = Expression::Kind;
using Precedences = std::map<std::string_view, int>;

constexpr int kSum = 8;
constexpr int kUnary = 10;

const Precedences& precedences(Function::Language language) {
  static const Precedences kTile = {{"^", 2},  {"|", 3},    {"&", 4},    {"==", 5}, {"!=", 5},
                                    {"<", 6},  {"<=", 6},   {">", 6},    {">=", 6}, {"<<", 7},
                                    {">>", 7}, {"+", kSum}, {"-", kSum}, {"*", 9},  {"/", 9}};
  static const Precedences kComprehensions = {
      {"||", 2}, {"&&", 3},   {"==", 5},   {"!=", 5}, {"<", 5}, {"<=", 5}, {">", 5},
      {">=", 5}, {"+", kSum}, {"-", kSum}, {"*", 9},  {"/", 9}, {"%", 9}};
  return language == Function::Language::tile ? kTile : kComprehensions;
}

/// What the grammars share: tokens, lists and expressions.
class Parser {
 public:
  Parser(std::vector<Token> tokens, Function::Language language)
      : tokens_(std::move(tokens)), language_(language) {}

 protected:
  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  bool sees(std::string_view text) const { return peek().text == text; }
  const Token& advance() { return tokens_[std::min(position_++, tokens_.size() - 1)]; }
  bool accept(std::string_view text) { return sees(text) && ++position_ != 0; }

  [[noreturn]] void refuse(std::string_view expected) const {
    if (peek().kind == Token::Kind::end)
      fail_at(peek(), "expected {}, but the text ends", expected);
    fail_at(peek(), "expected {}, found \"{:.40}\"", expected, peek().text);
  }

  const Token& expect(std::string_view text) {
    if (!sees(text)) refuse(fmt::format("\"{}\"", text));
    return advance();
  }

  const Token& name() {
    if (peek().kind != Token::Kind::name) refuse("a name");
    return advance();
  }

  void expect_end() const {
    if (peek().kind != Token::Kind::end) refuse("the end of the text, which holds one function");
  }

  /// Items between commas, up to a closing sign that is left in place.
  template <typename Item>
  auto list(std::string_view closing, const Item& item) {
    std::vector<decltype(item())> items;
    for (bool goes_on = true; goes_on && !sees(closing); goes_on = accept(","))
      items.push_back(item());
    return items;
  }

  template <typename Item>
  auto enclosed(std::string_view opening, std::string_view closing, const Item& item) {
    expect(opening);
    auto items = list(closing, item);
    expect(closing);
    return items;
  }

  static Expression node(Kind kind, const Token& token, std::vector<Expression> operands = {}) {
    Expression result{kind, token, std::move(operands)};
    for (const Expression& operand : result.operands)
      result.depth = std::max(result.depth, operand.depth + 1);
    check_depth(token, result.depth);
    return result;
  }

  template <typename... Operands>
  static Expression operation(const Token& sign, Operands... operands) {
    std::vector<Expression> all;
    (all.push_back(std::move(operands)), ...);
    return node(Kind::operation, sign, std::move(all));
  }

  Expression size() {
    return peek().kind == Token::Kind::number ? node(Kind::number, advance())
                                              : node(Kind::name, name());
  }

  /// With operators that bind at least as tightly as `weakest`.
  Expression expression(int weakest = 1) {
    check_depth(peek(), ++nesting_);
    Expression left = operand();
    const Precedences& table = precedences(language_);
    for (auto found = table.find(peek().text); found != table.end() && found->second >= weakest;
         found = table.find(peek().text)) {
      const Token& sign = advance();
      left = operation(sign, std::move(left), expression(found->second + 1));
    }
    if (weakest == 1 && sees("?")) {
      const Token& sign = advance();
      Expression chosen = expression();
      expect(":");
      left = operation(sign, std::move(left), std::move(chosen), expression());
    }
    --nesting_;
    return left;
  }

 private:
  static void check_depth(const Token& token, int depth) {
    if (depth > kDeepestExpression)
      fail_at(token, "the expression is nested deeper than the limit of {}", kDeepestExpression);
  }

  Expression operand() {
    const bool is_tile = language_ == Function::Language::tile;
    if (sees("-") || sees(is_tile ? "~" : "!")) {
      const Token& sign = advance();
      return operation(sign, expression(kUnary));
    }
    if (accept("(")) {
      Expression inner = expression();
      expect(")");
      return inner;
    }
    if (peek().kind == Token::Kind::number) {
      Expression number = node(Kind::number, advance());
      // Tile writes a multiple of an index as 2i.
      if (!is_tile || peek().kind != Token::Kind::name || sees("default") || sees("no_defract"))
        return number;
      return operation(number.token, number, node(Kind::name, advance()));
    }
    if (peek().kind != Token::Kind::name) refuse("a value");
    const Token& word = advance();
    if (sees("(")) return node(Kind::call, word, enclosed("(", ")", [&] { return expression(); }));
    if (is_tile && sees("["))
      fail_at(peek(), "only a contraction takes indices, as in O[i : N] = +({}[i, j])", word.text);
    if (is_tile || !accept(".")) return node(Kind::name, word);
    if (peek().kind != Token::Kind::number) refuse("the number of an axis");
    return node(Kind::dimension, word, {node(Kind::number, advance())});
  }

  std::vector<Token> tokens_;
  Function::Language language_;
  size_t position_ = 0;
  int nesting_ = 0;
};

class TileParser : Parser {
 public:
  explicit TileParser(std::vector<Token> tokens)
      : Parser(std::move(tokens), Function::Language::tile) {}

  Function function() {
    Function result{Function::Language::tile};
    expect("function");
    result.inputs = enclosed("(", ")", [&] { return input(); });
    expect("->");
    result.outputs = enclosed("(", ")", [&] { return Declaration{tensor()}; });
    expect("{");
    while (!accept("}")) {
      while (sees("[")) skip_attribute();
      result.statements.push_back(statement());
      expect(";");
    }
    expect_end();
    return result;
  }

 private:
  const Token& tensor() {
    if (peek().kind != Token::Kind::name || peek().text[0] < 'A' || peek().text[0] > 'Z')
      refuse("a name that starts with a capital");
    return advance();
  }

  Declaration input() {
    Declaration result{tensor()};
    if (!sees("[")) return result;
    result.sizes = enclosed("[", "]", [&] {
      return peek().kind == Token::Kind::number ? size() : node(Kind::name, tensor());
    });
    return result;
  }

  void skip_attribute() {
    expect("[");
    expect("[");
    name();
    if (sees("(")) enclosed("(", ")", [&] { return size(); });
    expect("]");
    expect("]");
  }

  Expression access() {
    const Token& word = tensor();
    return node(Kind::call, word, enclosed("[", "]", [&] { return expression(kSum); }));
  }

  Expression combination() {
    Expression first = access();
    if (sees(")")) return first;
    if (!sees("*") && !sees("+") && !sees("==")) refuse(R"x("*", "+", "==" or ")")x");
    const Token& sign = advance();
    Expression pair = operation(sign, std::move(first), access());
    if (sign.text != "==" || !sees("?")) return pair;
    const Token& question = advance();
    return operation(question, std::move(pair), access());
  }

  Statement statement() {
    Statement result{tensor()};
    if (!accept("[")) {
      expect("=");
      result.value = expression();
      return result;
    }
    if (!sees("]")) result.indices = list(":", [&] { return expression(kSum); });
    if (accept(":")) result.sizes = list("]", [&] { return expression(); });
    if (sees("]") && result.sizes.size() != result.indices.size()) {
      fail_at(peek(), "expected a size for each of the {} indices, after a \":\", found {}",
              result.indices.size(), result.sizes.size());
    }
    expect("]");
    if (accept("==")) {
      result.aggregation = "=";
    } else {
      expect("=");
      if (!sees("+") && !sees("*") && !sees(">") && !sees("<") && !sees("="))
        refuse("an aggregation: +, *, >, < or =");
      result.aggregation = advance().text;
    }
    expect("(");
    result.value = combination();
    expect(")");
    while (accept(",")) {
      Clause& clause = result.clauses.emplace_back(Clause{Clause::Kind::bound, expression(kSum)});
      expect("<");
      clause.first = expression();
    }
    while (sees("no_defract") || sees("default")) {
      if (advance().text == "default") result.otherwise = node(Kind::name, tensor());
    }
    return result;
  }
};

class ComprehensionParser : Parser {
 public:
  explicit ComprehensionParser(std::vector<Token> tokens)
      : Parser(std::move(tokens), Function::Language::comprehensions) {}

  Function function() {
    Function result{Function::Language::comprehensions};
    expect("def");
    name();
    result.inputs = enclosed("(", ")", [&] { return declaration(); });
    expect("->");
    result.outputs =
        sees("(") ? enclosed("(", ")", [&] { return declaration(); }) : std::vector{declaration()};
    expect("{");
    while (!accept("}")) {
      result.statements.push_back(statement());
      accept(";");
    }
    expect_end();
    return result;
  }

 private:
  Declaration declaration() {
    Declaration result;
    result.type = type_named(peek().text);
    if (result.type) {
      advance();
      result.sizes =
          sees("(") ? enclosed("(", ")", [&] { return size(); }) : std::vector<Expression>();
    } else if (peek(1).text == "(" || peek(1).kind == Token::Kind::name) {
      refuse("a type such as float, double or int32");
    }
    result.name = name();
    return result;
  }

  Clause clause() {
    if (accept("exists")) return {Clause::Kind::existence, expression()};
    Clause result{Clause::Kind::binding, node(Kind::name, name())};
    if (!accept("=")) {
      expect("in");
      result.kind = Clause::Kind::range;
    }
    result.first = expression();
    if (result.kind == Clause::Kind::range) {
      expect(":");
      result.second = expression();
    }
    return result;
  }

  Statement statement() {
    static const std::map<std::string_view, std::string_view> kAggregations = {
        {"=", "="}, {"+=", "+"}, {"*=", "*"}, {"min", "<"}, {"max", ">"}};
    Statement result{name()};
    if (sees("(")) {
      result.indices = enclosed("(", ")", [&] {
        if (peek(1).text != "," && peek(1).text != ")" && peek(1).kind != Token::Kind::end)
          fail_at(peek(1), "the left side takes only plain indices");
        return node(Kind::name, name());
      });
    }
    if (!kAggregations.contains(peek().text)) refuse("=, +=, *=, min= or max=");
    const Token* sign = &advance();
    result.aggregation = kAggregations.at(sign->text);
    if (sign->kind == Token::Kind::name) sign = &expect("=");
    // With a space before it, the "!" is a negation.
    result.starts_afresh =
        result.aggregation != "=" && peek().text.begin() == sign->text.end() && accept("!");
    result.value = expression();
    // An equivalent library call is only a hint.
    if (accept("<=>")) expression(kUnary);
    for (bool goes_on = accept("where"); goes_on; goes_on = accept(","))
      result.clauses.push_back(clause());
    return result;
  }
};

}  // namespace

Function parse(std::string_view text) {
  std::vector<Token> tokens = tokenize(text);
  if (tokens[0].text == "function") return TileParser(std::move(tokens)).function();
  if (tokens[0].text == "def") return ComprehensionParser(std::move(tokens)).function();
  fail_at(tokens[0], R"(expected "function" for Tile, or "def" for Tensor Comprehensions)");
}

std::optional<ElementType> type_named(std::string_view name) {
  using enum ElementType;
  static const std::map<std::string_view, ElementType> kOthers = {
      {"float", float32}, {"double", float64}, {"half", float16}, {"int", int32}, {"byte", uint8}};
  if (kOthers.contains(name)) return kOthers.at(name);
  for (int number = 0; number <= static_cast<int>(float64); ++number) {
    const auto type = static_cast<ElementType>(number);
    if (name_of(type) == name) return type;
  }
  return std::nullopt;
}

}  // namespace sessile::tile
