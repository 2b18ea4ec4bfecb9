#include "backend/gpu/cuda_printer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "backend/gpu/facts.h"
#include "backend/gpu/target.h"
#include "base/disk_cache.h"
#include "base/error.h"

namespace sessile::gpu {
namespace {

using loop::Instruction;
using loop::Opcode;
using loop::Value;

std::string literal_text(const Literal& literal) {
  const std::string_view type = name_of(literal.type);
  if (literal.type == ElementType::boolean) return to_string(literal);
  if (is_integer(literal.type)) {
    const int64_t value = literal.as_integer();
    const bool is_small = value > INT32_MIN && value <= INT32_MAX;
    if (is_small && (literal.type == ElementType::int32 || literal.type == ElementType::int64)) {
      return fmt::format("{}", value);
    }
    return is_small ? fmt::format("{}({})", type, value)
                    : fmt::format("{}({:#x}ull)", type, literal.bits);
  }
  if (is_narrow_float(literal.type)) return fmt::format("{}({:#x})", type, literal.bits);
  if (!std::isfinite(literal.as_double())) {
    return fmt::format("bit_cast<{}>(uint{}({:#x}))", type, 8 * size_of(literal.type),
                       literal.bits);
  }
  std::string text = to_string(literal);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return literal.type == ElementType::float32 ? text + "f" : text;
}

/// The C++ operator that has the operation's meaning, as long as nothing overflows.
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

/// A vector is an array with constant subscripts, which the compiler keeps in registers. Literals,
/// broadcasts and shuffles only give names to lanes.
class Printer {
 public:
  explicit Printer(const loop::Function& function)
      : function_(function), facts_(find_facts(function)), lanes_(function_.instructions.size()) {}

  runtime::cuda::Kernel run() && {
    parameters_.assign(function_.buffer_count, "const void*");
    print(function_.body);
    for (int number = 0; number < function_.buffer_count; ++number)
      parameters_[number] += fmt::format(" buffer{}", number);
    for (int number = 0; number < function_.scalar_count; ++number)
      parameters_.push_back(fmt::format("int64 size{}", number));
    if (may_fault_) parameters_.insert(parameters_.end(), {"Fault* fault", "int64 launch"});
    const std::string definition =
        fmt::format("(\n    {}) {{\n{}}}\n", fmt::join(parameters_, ",\n    "), text_);
    const std::string name =
        fmt::format("{}_{:.16}", kind_, digest_of(std::to_string(function_.threads) + definition));
    return {
        name,
        fmt::format(
            "#include \"sessile.cuh\"\n\nextern \"C\" __global__ void __launch_bounds__({}) {}{}",
            function_.threads, name, definition),
        function_.threads, function_.shared_bytes, may_fault_};
  }

 private:
  template <typename... Arguments>
  void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    text_.append(2 * depth_, ' ');
    text_ += fmt::format(format, std::forward<Arguments>(arguments)...);
    text_ += '\n';
  }

  const Instruction& at(Value value) const { return function_.instructions[value]; }
  const std::string& first(Value value) const { return lanes_[value][0]; }
  std::string listed(Value value) const {
    return fmt::format("{{{}}}", fmt::join(lanes_[value], ", "));
  }

  /// An int64 that is known to fit is held in 32 bits.
  std::string_view type_of(Value value) const {
    const auto& range = facts_[value].range;
    const bool fits = range && range->lower > INT32_MIN && range->upper < INT32_MAX;
    return name_of(at(value).type.element == ElementType::int64 && fits ? ElementType::int32
                                                                        : at(value).type.element);
  }

  /// Gives the value's lanes their names, and returns the declarator.
  std::string name(Value value, bool is_array) {
    const int count = at(value).type.lanes;
    for (int lane = 0; lane < count; ++lane) {
      lanes_[value].push_back(is_array ? fmt::format("v{}[{}]", value, lane)
                                       : fmt::format("v{}", value));
    }
    return is_array ? fmt::format("v{}[{}]", value, count) : fmt::format("v{}", value);
  }

  void define(Value value, const std::function<std::string(int)>& lane_text) {
    const loop::Type type = at(value).type;
    std::vector<std::string> texts(type.lanes);
    for (int lane = 0; lane < type.lanes; ++lane) texts[lane] = lane_text(lane);
    const std::string declarator = name(value, type.lanes > 1);
    if (type.is_pointer) {
      line("auto* const {} = {};", declarator, texts[0]);
    } else if (type.lanes == 1) {
      line("const {} {} = {};", type_of(value), declarator, texts[0]);
    } else {
      line("const {} {} = {{{}}};", type_of(value), declarator, fmt::join(texts, ", "));
    }
  }

  void print(const loop::Block& block) {
    ++depth_;
    for (const Value value : block) print(value);
    --depth_;
  }

  void print(Value value) {
    const Instruction& instruction = at(value);
    const std::vector<Value>& operands = instruction.operands;
    const loop::Type type = instruction.type;
    std::vector<std::string>& lanes = lanes_[value];
    switch (instruction.opcode) {
      case Opcode::literal:
        lanes.assign(type.lanes, literal_text(instruction.literal));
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
        // Threads may hand values to each other through a buffer, so only unwritten ones are
        // restricted.
        parameters_[instruction.number] =
            facts_[value].is_written
                ? fmt::format("{}*", stored_type(type.element))
                : fmt::format("const {}* __restrict__", stored_type(type.element));
        return;
      case Opcode::scalar:
        define(value, [&](int) { return fmt::format("size{}", instruction.number); });
        return;
      case Opcode::task:
        define(value, [](int) { return "blockIdx.x"; });
        return;
      case Opcode::thread:
        define(value, [](int) { return "threadIdx.x"; });
        return;
      case Opcode::shared:
        define(value, [&](int) {
          return fmt::format("shared_memory<{}>({})", stored_type(type.element),
                             instruction.number);
        });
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
        may_fault_ = true;
        line("report_fault(fault, launch, {}, {});", first(operands[0]), first(operands[1]));
        return;
      default:
        print_collective(value);
    }
  }

  void print_collective(Value value) {
    const Instruction& instruction = at(value);
    const std::vector<Value>& operands = instruction.operands;
    const int number = instruction.number;
    switch (instruction.opcode) {
      case Opcode::barrier:
        if (number != 0) line("publish_to_products();");
        line("__syncthreads();");
        return;
      case Opcode::exchange:
        define(value, [&](int lane) {
          return fmt::format("exchange<{}>({}, {})", type_of(value), lanes_[operands[0]][lane],
                             number);
        });
        return;
      case Opcode::copy:
        line("start_copy<{}>({}, {}, {});", number, first(operands[0]), first(operands[1]),
             first(operands[2]));
        return;
      case Opcode::commit_copies:
        kind_ = "product";
        line("commit_copies();");
        return;
      case Opcode::await_copies:
        line("await_copies<{}>();", number);
        return;
      case Opcode::load_matrices:
        line("uint32 {};", name(value, true));
        line("load_matrices<{}>(v{}, {});", number != 0, value, first(operands[0]));
        return;
      case Opcode::warp_product:
        line("warp_product({}(), v{}, {}, {});", name_of(static_cast<ElementType>(number)),
             operands[0], listed(operands[1]), listed(operands[2]));
        return;
      case Opcode::group_product:
        line("group_product<{}, {}>(v{}, {}, {});", number % 2, number / 2, operands[0],
             first(operands[1]), first(operands[2]));
        return;
      case Opcode::await_products:
        line("await_products<{}>(v{});", number, operands[0]);
        return;
      default:
        throw InternalError("a GPU kernel has an instruction for CPUs");
    }
  }

  static std::string_view stored_type(ElementType type) {
    return name_of(type == ElementType::boolean ? ElementType::uint8 : type);
  }

  void print_write(Value variable, Value source) {
    const std::vector<std::string>& lanes = lanes_[source];
    if (lanes.size() > 1 && is_uniform(source)) {
      line("fill<{}>(v{}, {});", type_of(variable), variable, lanes[0]);
      return;
    }
    for (size_t lane = 0; lane < lanes.size(); ++lane)
      line("{} = {};", lanes_[variable][lane], lanes[lane]);
  }

  bool is_uniform(Value value) const {
    return std::ranges::count(lanes_[value], first(value)) == std::ssize(lanes_[value]);
  }

  /// How many bytes at a time a vector access can move, or zero if it must go lane by lane.
  int64_t word_bytes(const Instruction& access, Value mask) const {
    const int width = size_of(access.type.element);
    const bool is_run = access.opcode == Opcode::load || access.opcode == Opcode::store;
    if (!is_run || access.type.element == ElementType::boolean ||
        (mask != loop::kNoValue && !is_uniform(mask)))
      return 0;
    const int64_t bytes = std::min<int64_t>(
        {facts_[access.operands[0]].multiple, kVectorBytes, int64_t{width} * access.type.lanes});
    return bytes > width ? bytes : 0;
  }

  std::string element_text(const Instruction& access, int lane) const {
    const bool is_run = access.opcode == Opcode::load || access.opcode == Opcode::store;
    return fmt::format("{}[{}]", first(access.operands[0]),
                       is_run ? std::to_string(lane) : lanes_[access.operands[1]][lane]);
  }

  std::string condition_text(Value mask, int lane) const {
    return mask == loop::kNoValue ? "" : fmt::format("if ({}) ", lanes_[mask][lane]);
  }

  static Value mask_of(const Instruction& access, size_t position) {
    return position < access.operands.size() ? access.operands[position] : loop::kNoValue;
  }

  void print_load(Value value) {
    const Instruction& access = at(value);
    const Value mask = mask_of(access, access.opcode == Opcode::load ? 1 : 2);
    if (const int64_t bytes = word_bytes(access, mask)) {
      line("{} {} = {{}};", type_of(value), name(value, true));
      line("{}load<{}>(v{}, {});", condition_text(mask, 0), bytes, value,
           first(access.operands[0]));
      return;
    }
    define(value, [&](int lane) {
      const std::string text =
          element_text(access, lane) + (access.type.element == ElementType::boolean ? " != 0" : "");
      return mask == loop::kNoValue
                 ? text
                 : fmt::format("{} ? {} : {}()", lanes_[mask][lane], text, type_of(value));
    });
  }

  void print_store(Value value) {
    const Instruction& access = at(value);
    const size_t position = access.opcode == Opcode::store ? 1 : 2;
    const Value stored = access.operands[position];
    const Value mask = mask_of(access, position + 1);
    if (const int64_t bytes = word_bytes(access, mask)) {
      line("{}store<{}, {}>({}, {});", condition_text(mask, 0), bytes, name_of(access.type.element),
           first(access.operands[0]), listed(stored));
      return;
    }
    for (int lane = 0; lane < access.type.lanes; ++lane) {
      line("{}{} = {};", condition_text(mask, lane), element_text(access, lane),
           lanes_[stored][lane]);
    }
  }

  std::string operation_text(Value value, int lane) const {
    const Instruction& instruction = at(value);
    const Operation operation = instruction.operation;
    const std::vector<Value>& operands = instruction.operands;
    const ElementType source = at(operands.back()).type.element;
    const std::string_view result = type_of(value);
    std::vector<std::string> texts;
    for (const Value operand : operands) texts.push_back(lanes_[operand][lane]);
    if (operation == Operation::select)
      return fmt::format("{} ? {} : {}", texts[0], texts[1], texts[2]);
    if (operation == Operation::bit_cast)
      return fmt::format("bit_cast<{}, {}>({})", result, name_of(source), texts[0]);
    if (is_narrow_float(source)) {
      for (std::string& text : texts) text = fmt::format("widen({})", text);
    }
    std::string text;
    if (operation == Operation::cast) {
      const bool saturates = is_float(source) && is_integer(instruction.type.element);
      text = fmt::format(fmt::runtime(saturates ? "saturate<{}>({})" : "{}({})"),
                         is_narrow_float(instruction.type.element) ? "float32" : result, texts[0]);
    } else {
      text = arithmetic_text(value, texts);
    }
    return is_narrow_float(instruction.type.element) ? fmt::format("narrow<{}>({})", result, text)
                                                     : text;
  }

  std::string arithmetic_text(Value value, const std::vector<std::string>& texts) const {
    const Instruction& instruction = at(value);
    const Operation operation = instruction.operation;
    const std::vector<Value>& operands = instruction.operands;
    const ElementType source = at(operands.back()).type.element;
    const std::string_view result = type_of(value);
    const auto has_result_type = [&](Value operand) { return type_of(operand) == result; };
    const bool is_alike = std::ranges::all_of(operands, has_result_type);
    const std::string_view symbol = operator_of(operation);
    const bool may_wrap = is_integer(source) && operation <= Operation::divide &&
                          (!facts_[value].range || (operation == Operation::divide &&
                                                    facts_[operands[1]].range->lower < 1));
    std::string text;
    const bool must_not_fuse = is_float(source) && operation == Operation::subtract;
    if (symbol.empty() || may_wrap || must_not_fuse) {
      const std::string_view type = is_narrow_float(source) ? "float32"
                                    : is_alike              ? result
                                                            : name_of(source);
      text = fmt::format("op::{}<{}>({})", name_of(operation), type, fmt::join(texts, ", "));
    } else if (result == "int64" && !is_alike) {
      text = fmt::format("int64({}) {} {}", texts[0], symbol, texts[1]);
    } else {
      text = fmt::format("{} {} {}", texts[0], symbol, texts[1]);
    }
    const ElementType type = instruction.type.element;
    const bool is_promoted = !is_float(type) && !is_comparison(operation) &&
                             (size_of(type) < 4 || (result == "int32" && !is_alike));
    return is_promoted ? fmt::format("{}({})", result, text) : text;
  }

  const loop::Function& function_;
  std::vector<Fact> facts_;
  std::vector<std::vector<std::string>> lanes_;
  std::vector<std::string> parameters_;
  std::string text_;
  size_t depth_ = 0;
  std::string_view kind_ = "loops";
  bool may_fault_ = false;
};

}  // namespace

runtime::cuda::Kernel print_cuda(const loop::Function& function) { return Printer(function).run(); }

}  // namespace sessile::gpu
