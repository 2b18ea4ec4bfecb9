#include "backend/gpu/emit/kernel_printer.h"

#include <algorithm>
#include <cmath>

#include "backend/gpu/target.h"
#include "base/disk_cache.h"

namespace sessile::gpu {
namespace {

using loop::Instruction;
using loop::Opcode;

/// The C operator that has the operation's meaning, as long as nothing overflows.
std::string_view operator_of(Operation operation) {
  switch (operation) {
    case Operation::add:
      return "+";
    case Operation::subtract:
      return "-";
    case Operation::multiply:
      return "*";
    case Operation::divide:
      return "/";
    case Operation::less:
      return "<";
    case Operation::less_or_equal:
      return "<=";
    case Operation::equal:
      return "==";
    case Operation::bitwise_and:
      return "&";
    case Operation::bitwise_or:
      return "|";
    case Operation::bitwise_xor:
      return "^";
    default:
      return {};
  }
}

loop::Value mask_of(const Instruction& access, size_t position) {
  return position < access.operands.size() ? access.operands[position] : loop::kNoValue;
}

}  // namespace

KernelPrinter::KernelPrinter(const loop::Function& function)
    : function_(function), facts_(find_facts(function)), lanes_(function.instructions.size()) {}

KernelPrinter::Body KernelPrinter::print_body() {
  body_.buffers.resize(function_.buffer_count, {type_name(ElementType::uint8)});
  body_.is_product = std::ranges::count(function_.instructions, Opcode::commit_copies,
                                        &Instruction::opcode) != 0 ||
                     !function_.tile_maps.empty();
  print(function_.body);
  return std::move(body_);
}

std::string KernelPrinter::kernel_name(const Body& body, std::string_view definition) const {
  return fmt::format("{}_{:.16}", body.is_product ? "product" : "loops",
                     digest_of(fmt::format("{}{}", function_.threads, definition)));
}

std::string KernelPrinter::listed(Value value) const {
  return fmt::format("{{{}}}", fmt::join(lanes_[value], ", "));
}

ElementType KernelPrinter::held_type(Value value) const {
  const auto& range = facts_[value].range;
  const bool fits = range && range->lower > INT32_MIN && range->upper < INT32_MAX;
  const ElementType type = at(value).type.element;
  if (fits && type == ElementType::uint64 && at(value).is_index) return ElementType::uint32;
  return type == ElementType::int64 && fits ? ElementType::int32 : type;
}

std::string KernelPrinter::name(Value value, bool is_array) {
  const int count = at(value).type.lanes;
  for (int lane = 0; lane < count; ++lane) {
    lanes_[value].push_back(is_array ? fmt::format("v{}[{}]", value, lane)
                                     : fmt::format("v{}", value));
  }
  return is_array ? fmt::format("v{}[{}]", value, count) : fmt::format("v{}", value);
}

void KernelPrinter::define(Value value, const std::function<std::string(int)>& lane_text) {
  const loop::Type type = at(value).type;
  std::vector<std::string> texts(type.lanes);
  for (int lane = 0; lane < type.lanes; ++lane) texts[lane] = lane_text(lane);
  const std::string declarator = name(value, type.lanes > 1);
  if (type.is_pointer) {
    line("{} const {} = {};", pointer_type(value), declarator, texts[0]);
  } else if (type.lanes == 1) {
    line("const {} {} = {};", type_of(value), declarator, texts[0]);
  } else {
    line("const {} {} = {{{}}};", type_of(value), declarator, fmt::join(texts, ", "));
  }
}

void KernelPrinter::print(const loop::Block& block) {
  ++depth_;
  for (const Value value : block) {
    if (!print_packed(value)) print(value);
  }
  --depth_;
}

void KernelPrinter::print(Value value) {
  const Instruction& instruction = at(value);
  const std::vector<Value>& operands = instruction.operands;
  const loop::Type type = instruction.type;
  std::vector<std::string>& lanes = lanes_[value];
  switch (instruction.opcode) {
    case Opcode::literal:
      lanes.assign(type.lanes,
                   literal_text(type.element == ElementType::uint64
                                    ? Literal{held_type(value), instruction.literal.bits}
                                    : instruction.literal));
      return;
    case Opcode::broadcast:
      lanes.assign(type.lanes, first(operands[0]));
      return;
    case Opcode::lane_index:
      for (int lane = 0; lane < type.lanes; ++lane)
        lanes.push_back(literal_text(Literal::from_integer(type.element, lane)));
      return;
    case Opcode::shuffle:
      for (const int lane : instruction.selection) {
        const int count = at(operands[0]).type.lanes;
        lanes.push_back(lane < count ? lanes_[operands[0]][lane]
                                     : lanes_[operands[1]][lane - count]);
      }
      return;
    case Opcode::buffer:
      lanes = {fmt::format("buffer{}", instruction.number)};
      body_.buffers[instruction.number] = {stored_type(type.element), facts_[value].is_written};
      return;
    case Opcode::scalar:
      define(value, [&](int) { return fmt::format("size{}", instruction.number); });
      return;
    case Opcode::offset:
      define(value, [&](int) { return first(operands[0]) + " + " + first(operands[1]); });
      return;
    case Opcode::operation:
      define(value, [&](int lane) { return operation_text(value, lane); });
      return;
    case Opcode::load:
    case Opcode::gather:
      print_load(value);
      return;
    case Opcode::store:
    case Opcode::scatter:
      print_store(value);
      return;
    case Opcode::variable:
      line("{} {};", type_of(value), name(value, type.lanes > 1));
      return;
    case Opcode::read:
      define(value, [&](int lane) { return lanes_[operands[0]][lane]; });
      return;
    case Opcode::write:
      print_write(operands[0], operands[1]);
      return;
    case Opcode::loop:
      if (instruction.number != 0) line("#pragma unroll {}", instruction.number);
      line("for ({0} {1} = {2}; {1} < {3}; ++{1}) {{", type_of(value), name(value, false),
           first(operands[0]), first(operands[1]));
      print(instruction.body);
      line("}}");
      return;
    case Opcode::branch:
      if (instruction.body.empty() && instruction.alternative.empty()) return;
      line("if ({}) {{", first(operands[0]));
      print(instruction.body);
      if (!instruction.alternative.empty()) line("}} else {{");
      print(instruction.alternative);
      line("}}");
      return;
    case Opcode::fault:
      body_.may_fault = true;
      line("report_fault(fault, launch, {}, {});", first(operands[0]), first(operands[1]));
      return;
    default:
      print_collective(value);
  }
}

std::string_view KernelPrinter::stored_type(ElementType type) const {
  return type_name(type == ElementType::boolean ? ElementType::uint8 : type);
}

void KernelPrinter::print_write(Value variable, Value source) {
  const std::vector<std::string>& lanes = lanes_[source];
  if (lanes.size() > 1 && is_uniform(source)) {
    line("{}", fill(variable, lanes[0]));
    return;
  }
  for (size_t lane = 0; lane < lanes.size(); ++lane)
    line("{} = {};", lanes_[variable][lane], lanes[lane]);
}

bool KernelPrinter::is_uniform(Value value) const {
  return std::ranges::count(lanes_[value], first(value)) == std::ssize(lanes_[value]);
}

/// How many bytes at a time a vector access can move, or zero if it must go lane by lane.
int64_t KernelPrinter::word_bytes(const Instruction& access, Value mask) const {
  const int width = size_of(access.type.element);
  const bool is_run = access.opcode == Opcode::load || access.opcode == Opcode::store;
  if (!is_run || access.type.element == ElementType::boolean ||
      (mask != loop::kNoValue && !is_uniform(mask)))
    return 0;
  const int64_t bytes = std::min<int64_t>(
      {facts_[access.operands[0]].multiple, kVectorBytes, int64_t{width} * access.type.lanes});
  return bytes > width ? bytes : 0;
}

std::string KernelPrinter::element_text(const Instruction& access, int lane) const {
  const bool is_run = access.opcode == Opcode::load || access.opcode == Opcode::store;
  return fmt::format("{}[{}]", first(access.operands[0]),
                     is_run ? std::to_string(lane) : lanes_[access.operands[1]][lane]);
}

std::string KernelPrinter::condition_text(Value mask, int lane) const {
  return mask == loop::kNoValue ? "" : fmt::format("if ({}) ", lanes_[mask][lane]);
}

void KernelPrinter::print_load(Value value) {
  const Instruction& access = at(value);
  const Value mask = mask_of(access, access.opcode == Opcode::load ? 1 : 2);
  if (const int64_t bytes = word_bytes(access, mask)) {
    line("{} {} = {{{}}};", type_of(value), name(value, true), converted(held_type(value), "0"));
    line("{}{}", condition_text(mask, 0), load_words(value, access.operands[0], bytes));
    return;
  }
  define(value, [&](int lane) {
    const std::string text =
        element_text(access, lane) + (access.type.element == ElementType::boolean ? " != 0" : "");
    return mask == loop::kNoValue ? text
                                  : fmt::format("{} ? {} : {}", lanes_[mask][lane], text,
                                                converted(held_type(value), "0"));
  });
}

void KernelPrinter::print_store(Value value) {
  const Instruction& access = at(value);
  const size_t position = access.opcode == Opcode::store ? 1 : 2;
  const Value stored = access.operands[position];
  const Value mask = mask_of(access, position + 1);
  if (const int64_t bytes = word_bytes(access, mask)) {
    line("{}{}", condition_text(mask, 0), store_words(stored, access.operands[0], bytes));
    return;
  }
  for (int lane = 0; lane < access.type.lanes; ++lane) {
    line("{}{} = {};", condition_text(mask, lane), element_text(access, lane),
         lanes_[stored][lane]);
  }
}

std::string KernelPrinter::literal_text(const Literal& literal) {
  const ElementType type = literal.type;
  if (type == ElementType::boolean) return to_string(literal);
  if (is_integer(type)) {
    const int64_t value = literal.as_integer();
    const bool is_small = value > INT32_MIN && value <= INT32_MAX;
    if (is_small && (type == ElementType::int32 || type == ElementType::int64))
      return std::to_string(value);
    return converted(type, is_small ? std::to_string(value) : fmt::format("{:#x}ul", literal.bits));
  }
  if (is_narrow_float(type)) return converted(type, fmt::format("{:#x}", literal.bits));
  if (!std::isfinite(literal.as_double())) {
    return reinterpreted(type,
                         type == ElementType::float32 ? ElementType::uint32 : ElementType::uint64,
                         fmt::format("{:#x}", literal.bits));
  }
  std::string text = to_string(literal);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return type == ElementType::float32 ? text + "f" : text;
}

std::string KernelPrinter::operation_text(Value value, int lane) {
  const Instruction& instruction = at(value);
  const Operation operation = instruction.operation;
  const ElementType source = at(instruction.operands.back()).type.element;
  const ElementType result = held_type(value);
  std::vector<std::string> texts;
  for (const Value operand : instruction.operands) texts.push_back(lanes_[operand][lane]);
  if (operation == Operation::select)
    return fmt::format("{} ? {} : {}", texts[0], texts[1], texts[2]);
  if (operation == Operation::bit_cast) return reinterpreted(result, source, texts[0]);
  const std::string text = unrounded_text(value, lane);
  return is_narrow_float(result) ? narrowed(result, text) : text;
}

std::string KernelPrinter::unrounded_text(Value value, int lane) {
  const Instruction& instruction = at(value);
  const ElementType source = at(instruction.operands.back()).type.element;
  const ElementType result = held_type(value);
  std::vector<std::string> texts;
  for (const Value operand : instruction.operands) {
    const std::string& text = lanes_[operand][lane];
    texts.push_back(is_narrow_float(source) ? widened(source, text) : text);
  }
  if (instruction.number != 0 || is_narrow_float(result)) {
    if (std::string text = approximation(instruction.operation, texts); !text.empty()) return text;
  }
  if (instruction.operation != Operation::cast) return arithmetic_text(value, texts);
  if (is_float(source) && is_integer(result)) return saturated(result, texts[0]);
  return converted(is_narrow_float(result) ? ElementType::float32 : result, texts[0]);
}

std::string KernelPrinter::arithmetic_text(Value value, const std::vector<std::string>& texts) {
  const Instruction& instruction = at(value);
  const Operation operation = instruction.operation;
  const std::vector<Value>& operands = instruction.operands;
  const ElementType source = at(operands.back()).type.element;
  const ElementType result = held_type(value);
  const auto has_result_type = [&](Value operand) { return held_type(operand) == result; };
  const bool is_alike = std::ranges::all_of(operands, has_result_type);
  const std::string_view symbol = operator_of(operation);
  const bool may_wrap =
      is_integer(source) && operation <= Operation::divide &&
      (!facts_[value].range || (operation == Operation::divide &&
                                facts_[operands[1]].range.value_or(Interval()).lower < 1));
  std::string text;
  const bool must_not_fuse = is_float(source) && operation == Operation::subtract;
  if (symbol.empty() || may_wrap || must_not_fuse) {
    text = call(operation,
                is_narrow_float(source) ? ElementType::float32
                : is_alike              ? result
                                        : source,
                texts);
  } else if (is_integer(result) && size_of(result) == 8 && !is_alike) {
    text = fmt::format("{} {} {}", converted(result, texts[0]), symbol, texts[1]);
  } else {
    text = fmt::format("{} {} {}", texts[0], symbol, texts[1]);
  }
  const bool is_promoted = !is_float(result) && !is_comparison(operation) &&
                           (size_of(result) < 4 || (size_of(result) == 4 && !is_alike));
  return is_promoted ? converted(result, text) : text;
}

}  // namespace sessile::gpu
