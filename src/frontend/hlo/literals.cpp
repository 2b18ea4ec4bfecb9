#include "frontend/hlo/literals.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <ranges>

namespace sessile::hlo {
namespace {

template <typename Number, typename... Base>
bool convert(std::string_view text, Number& value, Base... base) {
  const auto [end, fault] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  return fault == std::errc() && end == text.data() + text.size();
}

int64_t count_of(Scanner& scanner, const Type& type) {
  int64_t count = 1;
  for (const int64_t size : type.shape) {
    if (size == Type::kOpen)
      scanner.fail("a constant cannot have the open shape {}", to_string(type));
    count *= size;
  }
  return count;
}

/// The elements are gathered first, so that memory follows the text and not the stated shape.
Attribute constant_of(const Type& type, const std::string& bytes, bool is_uniform) {
  Attribute constant{.kind = Attribute::Kind::tensor, .type = type};
  std::vector<int64_t> shape = is_uniform ? std::vector<int64_t>() : type.shape;
  if (type.is_complex) shape.push_back(2);
  constant.tensor = Tensor::zeros(type.element, shape);
  if (!bytes.empty()) std::memcpy(constant.tensor.data.get(), bytes.data(), bytes.size());
  return constant;
}

void read_number(Scanner& scanner, const Type& stated, std::string& bytes) {
  const ElementType type = stated.element;
  const std::string_view text = scanner.number();
  if (uint8_t code = 0; stated.small != nullptr && is_float(type) && text.starts_with("0x")) {
    if (!convert(text.substr(2), code, 16))
      scanner.fail("expected a byte, found '{}'", excerpt(text));
    ops::Builder builder;
    const Tensor value =
        *evaluate(decode(ops::scalar(builder, {ElementType::uint8, code}), *stated.small));
    bytes.append(reinterpret_cast<const char*>(value.data.get()), value.bytes());
    return;
  }
  const auto literal = to_literal(text, type);
  if (!literal) scanner.fail("expected an element of {}, found '{}'", name_of(type), excerpt(text));
  bytes.append(reinterpret_cast<const char*>(&literal->bits), size_of(type));
}

void read_nested(Scanner& scanner, const Type& type, std::string_view brackets, size_t axis,
                 std::string& bytes) {
  if (scanner.sees("..."))
    scanner.fail(
        "the elements of this constant are left out as {{...}}: print the module with large "
        "constants");
  if (axis == type.shape.size()) {
    if (!type.is_complex) return read_number(scanner, type, bytes);
    for (const std::string_view before : {"(", ","}) {
      scanner.expect(before);
      read_number(scanner, type, bytes);
    }
    return scanner.expect(")");
  }
  int64_t count = 0;
  scanner.expect(brackets.substr(0, 1));
  scanner.list(brackets.substr(1), [&] {
    read_nested(scanner, type, brackets, axis + 1, bytes);
    ++count;
  });
  if (count != type.shape[axis])
    scanner.fail("expected {} elements along axis {} of {}, found {}", type.shape[axis], axis,
                 to_string(type), count);
}

}  // namespace

std::optional<Literal> to_literal(std::string_view text, ElementType type) {
  if (type == ElementType::boolean && (text == "true" || text == "false"))
    return Literal{type, text == "true" ? 1U : 0U};
  const int width = type == ElementType::boolean ? 1 : 8 * size_of(type);
  const uint64_t largest = ~uint64_t{0} >> (64 - width);
  if (text.starts_with('+')) text.remove_prefix(1);
  if (is_float(type) && !text.starts_with("0x")) {
    // Long double has room for what overflows or underflows the type itself.
    long double wide = 0;
    double value = 0;
    if (convert(text, value)) return Literal::from_double(type, value);
    // For long double, libstdc++ may read on to a terminating zero.
    if (convert(std::string(text), wide))
      return Literal::from_double(type, static_cast<double>(wide));
    return std::nullopt;
  }
  const bool is_negative = text.starts_with('-');
  text.remove_prefix(is_negative ? 1 : 0);
  const bool is_hexadecimal = text.starts_with("0x");
  uint64_t size = 0;
  if (!convert(text.substr(is_hexadecimal ? 2 : 0), size, is_hexadecimal ? 16 : 10) ||
      size > (is_negative ? largest / 2 + 1 : largest)) {
    return std::nullopt;
  }
  return Literal{type, (is_negative ? 0 - size : size) & largest};
}

Type scalar_type(std::string_view name) {
  using enum ElementType;
  static const std::map<std::string_view, ElementType> kTypes = {
      {"i1", boolean},  {"pred", boolean}, {"i8", int8},     {"s8", int8},     {"si8", int8},
      {"i16", int16},   {"s16", int16},    {"si16", int16},  {"i32", int32},   {"s32", int32},
      {"si32", int32},  {"i64", int64},    {"s64", int64},   {"si64", int64},  {"index", int64},
      {"ui8", uint8},   {"u8", uint8},     {"ui16", uint16}, {"u16", uint16},  {"ui32", uint32},
      {"u32", uint32},  {"ui64", uint64},  {"u64", uint64},  {"f16", float16}, {"bf16", bfloat16},
      {"f32", float32}, {"f64", float64}};
  if (const auto found = kTypes.find(name); found != kTypes.end())
    return {.element = found->second};
  static const std::map<std::string_view, std::string_view> kSmallTypes = {
      {"s4", "int4"},
      {"i4", "int4"},
      {"u4", "uint4"},
      {"ui4", "uint4"},
      {"f8e4m3fn", "float8_e4m3fn"},
      {"f8E4M3FN", "float8_e4m3fn"},
      {"f8e4m3fnuz", "float8_e4m3fnuz"},
      {"f8E4M3FNUZ", "float8_e4m3fnuz"},
      {"f8e5m2", "float8_e5m2"},
      {"f8E5M2", "float8_e5m2"},
      {"f8e5m2fnuz", "float8_e5m2fnuz"},
      {"f8E5M2FNUZ", "float8_e5m2fnuz"}};
  if (const auto found = kSmallTypes.find(name); found != kSmallTypes.end()) {
    const ops::SmallType& small =
        *std::ranges::find(ops::small_types(), found->second, &ops::SmallType::name);
    return {.element = small.is_integer() ? (small.lowest() < 0 ? int8 : uint8) : float32,
            .small = &small};
  }
  if (name == "c64" || name == "c128")
    return {.element = name == "c64" ? float32 : float64, .is_complex = true};
  return {.kind = Type::Kind::unsupported, .name = excerpt(name)};
}

void add_dimension(Scanner& scanner, Type& type, int64_t size) {
  type.shape.push_back(size);
  if (type.shape.size() > kLargestRank)
    scanner.fail("a tensor's rank is above the limit of {}", kLargestRank);
  double count = 1;
  for (const int64_t each : type.shape) count *= static_cast<double>(std::max<int64_t>(each, 1));
  if (count > kLargestTensorElements)
    scanner.fail("a tensor is above the limit of {} elements", kLargestTensorElements);
}

Attribute read_elements(Scanner& scanner, const Type& type, std::string_view brackets) {
  std::string bytes;
  if (count_of(scanner, type) == 0 && (scanner.sees(">") || scanner.sees(")")))
    return constant_of(type, bytes, false);
  const bool is_uniform = scanner.peek() != brackets[0];
  read_nested(scanner, type, brackets, is_uniform ? type.shape.size() : 0, bytes);
  return constant_of(type, bytes, is_uniform);
}

Attribute read_bytes(Scanner& scanner, const Type& stated) {
  Type type = stated;
  type.element = stated.stored_element();
  const std::string_view digits = scanner.string();
  bool is_valid = digits.starts_with("0x") && digits.size() % 2 == 0;
  std::string bytes;
  for (size_t position = 2; is_valid && position < digits.size(); position += 2) {
    uint8_t byte = 0;
    is_valid = convert(digits.substr(position, 2), byte, 16);
    bytes.push_back(static_cast<char>(byte));
  }
  if (!is_valid) scanner.fail("expected \"0x\" and pairs of hexadecimal digits");
  const int64_t count = count_of(scanner, type);
  // Older writers pack eight booleans into a byte.
  if (type.element == ElementType::boolean && std::ssize(bytes) == (count + 7) / 8 && count > 1) {
    std::string flags(count, 0);
    for (int64_t bit = 0; bit < count; ++bit)
      flags[bit] = static_cast<char>(bytes[bit / 8] >> bit % 8 & 1);
    bytes = std::move(flags);
  }
  const int64_t width = int64_t{type.is_complex ? 2 : 1} * size_of(type.element);
  const bool is_uniform = std::ssize(bytes) == width;
  if (!is_uniform && std::ssize(bytes) != count * width)
    scanner.fail("expected {} bytes for {}, found {}", count * width, to_string(type),
                 bytes.size());
  return constant_of(type, bytes, is_uniform);
}

std::vector<ValueId> Names::close() {
  std::vector<ValueId> captures = std::move(scopes_.back().captures);
  scopes_.pop_back();
  std::ranges::sort(captures);
  captures.erase(std::unique(captures.begin(), captures.end()), captures.end());
  for (const ValueId value : captures) {
    if (value < scopes_.back().first) scopes_.back().captures.push_back(value);
  }
  return captures;
}

ValueId Names::define(Scanner& scanner, std::string_view name, int count) {
  if (next_ > 16 * kMostInstructions)
    scanner.fail("the program has more than the limit of {} values", 16 * kMostInstructions);
  if (!scopes_.back().values.try_emplace(name, next_, count).second)
    scanner.fail("'{}' is defined twice", excerpt(name));
  return std::exchange(next_, next_ + count);
}

ValueId Names::use(Scanner& scanner, std::string_view name, int64_t position) {
  for (const Scope& scope : std::views::reverse(scopes_)) {
    const auto found = scope.values.find(name);
    if (found == scope.values.end()) continue;
    const auto [first, count] = found->second;
    if (position < 0 || position >= count)
      scanner.fail("'{}' has {} results, and none at position {}", excerpt(name), count, position);
    const ValueId value = first + static_cast<int>(position);
    if (&scope != &scopes_.back()) scopes_.back().captures.push_back(value);
    return value;
  }
  scanner.fail("'{}' is not defined", excerpt(name));
}

}  // namespace sessile::hlo
