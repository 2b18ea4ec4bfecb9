#include "frontend/tile/text.h"

#include <algorithm>
#include <array>
#include <functional>

namespace sessile::tile {
namespace {

constexpr std::array<std::string_view, 12> kLongSigns = {
    "<=>", "->", "==", "!=", "<=", ">=", "<<", ">>", "&&", "||", "+=", "*="};
constexpr std::string_view kSigns = "+-*/%()[]{}<>=!?:;,.&|^~";
/// Editors and web pages leave byte order marks and no-break spaces.
constexpr std::array<std::string_view, 8> kSpaces = {" ",  "\t", "\r",     "\n",
                                                     "\f", "\v", "\uFEFF", "\u00A0"};

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_letter(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || letter == '_';
}
bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

class Lexer {
 public:
  explicit Lexer(std::string_view text) : whole_(text), rest_(text) {}

  std::vector<Token> run() && {
    while (!rest_.empty()) {
      if (const size_t length = ignored_length()) {
        skip(length);
      } else {
        tokens_.push_back(next());
        skip(tokens_.back().text.size());
      }
    }
    // The end is shown right after the last token, rather than on an empty line.
    Token end = tokens_.empty() ? token(Token::Kind::end, 0) : tokens_.back();
    tokens_.push_back({Token::Kind::end, end.text.substr(end.text.size()), whole_, end.line});
    return std::move(tokens_);
  }

 private:
  char at(size_t position) const { return position < rest_.size() ? rest_[position] : '\0'; }
  Token token(Token::Kind kind, size_t length) const {
    return {kind, rest_.substr(0, length), whole_, line_};
  }

  void skip(size_t length) {
    for (size_t position = 0; position < length; ++position)
      line_ += at(position) == '\n' || (at(position) == '\r' && at(position + 1) != '\n') ? 1 : 0;
    rest_.remove_prefix(length);
  }

  size_t ignored_length() const {
    for (const std::string_view space : kSpaces) {
      if (rest_.starts_with(space)) return space.size();
    }
    if (rest_.starts_with('#') || rest_.starts_with("//"))
      return std::min(rest_.find_first_of("\r\n"), rest_.size());
    if (!rest_.starts_with("/*")) return 0;
    const size_t end = rest_.find("*/", 2);
    if (end == std::string_view::npos)
      fail_at(token(Token::Kind::sign, 2), "this comment never ends");
    return end + 2;
  }

  size_t number_length() const {
    size_t length = 0;
    const auto digits = [&] {
      while (is_digit(at(length))) ++length;
    };
    digits();
    const size_t whole = length;
    if (at(length) == '.') ++length;
    digits();
    const size_t sign = at(length + 1) == '+' || at(length + 1) == '-' ? 1 : 0;
    if ((at(length) == 'e' || at(length) == 'E') && is_digit(at(length + 1 + sign))) {
      length += 1 + sign;
      digits();
    }
    return length + (length > whole && at(length) == 'f' && !is_letter(at(length + 1)) ? 1 : 0);
  }

  Token next() const {
    size_t length = 1;
    if (is_letter(at(0))) {
      while (is_letter(at(length)) || is_digit(at(length))) ++length;
      return token(Token::Kind::name, length + (at(length) == '\'' ? 1 : 0));
    }
    const bool follows_name = !tokens_.empty() && tokens_.back().kind == Token::Kind::name &&
                              tokens_.back().text.end() == rest_.begin();
    if (is_digit(at(0)) || (at(0) == '.' && is_digit(at(1)) && !follows_name))
      return token(Token::Kind::number, number_length());
    for (const std::string_view sign : kLongSigns) {
      if (rest_.starts_with(sign)) return token(Token::Kind::sign, sign.size());
    }
    if (kSigns.find(at(0)) != std::string_view::npos) return token(Token::Kind::sign, 1);
    fail_at(token(Token::Kind::sign, 1), "this character is not part of the language");
  }

  std::string_view whole_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

std::string show(const Token& token, std::string_view cause) {
  constexpr size_t kMostContext = 100;
  const auto position = static_cast<size_t>(token.text.data() - token.whole.data());
  std::string_view before = token.whole.substr(0, position);
  before.remove_prefix(before.find_last_of("\r\n") + 1);
  if (before.starts_with("\uFEFF")) before.remove_prefix(3);
  const auto column = 1 + std::ranges::count_if(before, std::not_fn(continues_character));
  if (before.size() > kMostContext) before.remove_prefix(before.size() - kMostContext);
  std::string_view after = token.whole.substr(position, kMostContext);
  after = after.substr(0, after.find_first_of("\r\n"));
  std::string margin;
  for (const char byte : before) {
    if (!continues_character(byte)) margin += byte == '\t' ? '\t' : ' ';
  }
  std::string line = fmt::format("{}{}", before, after);
  std::ranges::replace_if(line, [](unsigned char byte) { return byte < ' ' && byte != '\t'; }, '?');
  return fmt::format("line {}, column {}: {}\n  {}\n  {}^", token.line, column, cause, line,
                     margin);
}

}  // namespace

std::vector<Token> tokenize(std::string_view text) {
  if (text.size() > kLongestText)
    fail("the kernel has {} bytes, above the limit of {}", text.size(), kLongestText);
  return Lexer(text).run();
}

LocatedError::LocatedError(const Token& token, std::string_view cause)
    : Error(show(token, cause)) {}

}  // namespace sessile::tile
