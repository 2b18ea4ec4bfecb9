#include "backend/gpu/opencl/printer.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <set>

#include "backend/gpu/emit/kernel_printer.h"
#include "base/error.h"

namespace sessile::gpu {
namespace {

using loop::Instruction;
using loop::Opcode;

/// What it calls is defined in `opencl_prelude`.
class OpenclPrinter final : KernelPrinter {
 public:
  explicit OpenclPrinter(const loop::Function& function) : KernelPrinter(function) {}

  runtime::opencl::Kernel run() && {
    find_global_barriers();
    const Body body = print_body();
    std::vector<std::string> parameters;
    std::string declarations;
    if (function().shared_bytes > 0) {
      declarations = fmt::format("  __local uint4 memory[{}];\n",
                                 (function().shared_bytes + kVectorBytes - 1) / kVectorBytes);
    }
    const size_t buffers = body.buffers.size();
    const size_t numbers = buffers + function().scalar_count;
    const bool has_table = buffers + numbers + 2 > runtime::opencl::kMostParameters;
    const size_t objects =
        has_table ? std::min(buffers, runtime::opencl::kMostObjectsBesideTable) : buffers;
    for (size_t number = 0; number < objects; ++number) {
      parameters.push_back(fmt::format("{}__global char* object{}",
                                       body.buffers[number].is_written ? "" : "const ", number));
    }
    if (has_table) parameters.emplace_back("__global char* table");
    for (size_t number = 0; number < numbers; ++number) {
      const std::string named = number < buffers ? fmt::format("ulong offset{}", number)
                                                 : fmt::format("long size{}", number - buffers);
      if (has_table) {
        declarations += fmt::format("  const {} = ((__global long*)table)[{}];\n", named, number);
      } else {
        parameters.push_back(named);
      }
    }
    // Buffers are often parts of one memory object, so only the parts can be restricted.
    std::vector<bool> written;
    for (const auto& [type, is_written] : body.buffers) {
      const size_t number = written.size();
      declarations += fmt::format(
          "  {0}__global {1}* {2}const buffer{3} = ({0}__global {1}*)({4} + offset{3});\n",
          is_written ? "" : "const ", type, is_written ? "" : "restrict ", number,
          number < objects ? fmt::format("object{}", number) : "table");
      written.push_back(is_written);
    }
    if (body.may_fault)
      parameters.insert(parameters.end(), {"__global long* fault", "long launch"});
    const std::string definition = fmt::format(
        "(\n    {}) {{\n{}{}}}\n", fmt::join(parameters, ",\n    "), declarations, body.text);
    const std::string name = kernel_name(body, definition);
    return {name,
            fmt::format("__kernel __attribute__((reqd_work_group_size({}, 1, 1)))\nvoid {}{}",
                        function().threads, name, definition),
            function().threads,
            function().shared_bytes,
            body.may_fault,
            has_table,
            std::move(written)};
  }

 private:
  /// Whether the value, or a pointer that it is made from, passes the test.
  template <typename Test>
  bool comes_from(Value value, const Test& test) const {
    return test(value) || std::ranges::any_of(at(value).operands, [&](Value operand) {
             return at(operand).type.is_pointer && comes_from(operand, test);
           });
  }

  /// Ordering global memory is slow. A barrier needs to only between uses of written buffers.
  void find_global_barriers() {
    const loop::Block& statements = function().body;
    std::vector<std::vector<Value>> barriers(statements.size());
    std::vector<size_t> uses;
    const auto is_written = [&](Value value) {
      return at(value).opcode == Opcode::buffer && fact(value).is_written;
    };
    const std::function<void(Value, size_t)> visit = [&](Value value, size_t statement) {
      if (at(value).opcode == Opcode::barrier) barriers[statement].push_back(value);
      if (!at(value).type.is_pointer && comes_from(value, is_written)) uses.push_back(statement);
      for (const Value inner : at(value).body) visit(inner, statement);
      for (const Value inner : at(value).alternative) visit(inner, statement);
    };
    for (size_t statement = 0; statement < statements.size(); ++statement)
      visit(statements[statement], statement);
    if (uses.empty()) return;
    for (size_t statement = uses.front(); statement <= uses.back(); ++statement)
      global_barriers_.insert(barriers[statement].begin(), barriers[statement].end());
  }

  void print_collective(Value value) final {
    switch (at(value).opcode) {
      case Opcode::task:
        define(value, [](int) { return "get_group_id(0)"; });
        return;
      case Opcode::thread:
        define(value, [](int) { return "get_local_id(0)"; });
        return;
      case Opcode::shared:
        define(value, [&](int) {
          return fmt::format("({})((__local char*)memory + {})", pointer_type(value),
                             at(value).number);
        });
        return;
      case Opcode::barrier:
        line("barrier(CLK_LOCAL_MEM_FENCE{});",
             global_barriers_.contains(value) ? " | CLK_GLOBAL_MEM_FENCE" : "");
        return;
      case Opcode::commit_copies:
      case Opcode::await_copies:
        return;  // There are no asynchronous copies to wait for.
      default:
        throw InternalError("a kernel has an instruction that OpenCL lacks");
    }
  }

  /// OpenCL's own `int8` and `float16` are vectors.
  std::string_view type_name(ElementType type) const final {
    constexpr std::array kNames{"bool", "char",  "short",  "int",    "long",  "uchar", "ushort",
                                "uint", "ulong", "ushort", "ushort", "float", "double"};
    return kNames.at(static_cast<size_t>(type));
  }

  std::string_view qualifiers(Value pointer) const {
    if (comes_from(pointer, [&](Value value) { return at(value).opcode == Opcode::shared; }))
      return "__local";
    const auto is_constant = [&](Value value) {
      return at(value).opcode == Opcode::buffer && !fact(value).is_written;
    };
    return comes_from(pointer, is_constant) ? "const __global" : "__global";
  }

  std::string pointer_type(Value value) const final {
    return fmt::format("{} {}*", qualifiers(value), stored_type(at(value).type.element));
  }

  std::string word_text(Value pointer, int lanes, int word) const {
    return fmt::format("(({} {}{}*){})[{}]", qualifiers(pointer), type_of(pointer), lanes,
                       first(pointer), word);
  }

  std::string load_words(Value vector, Value pointer, int64_t bytes) final {
    const int lanes = static_cast<int>(bytes / size_of(at(vector).type.element));
    std::string text = fmt::format("{{ {}{} word;", type_of(pointer), lanes);
    for (int lane = 0; lane < at(vector).type.lanes; ++lane) {
      if (lane % lanes == 0)
        text += fmt::format(" word = {};", word_text(pointer, lanes, lane / lanes));
      text += fmt::format(" {} = word.s{:x};", lanes_of(vector)[lane], lane % lanes);
    }
    return text + " }";
  }

  std::string store_words(Value vector, Value pointer, int64_t bytes) final {
    const int lanes = static_cast<int>(bytes / size_of(at(vector).type.element));
    std::vector<std::string> stores;
    for (int lane = 0; lane < at(vector).type.lanes; lane += lanes) {
      const auto start = lanes_of(vector).begin() + lane;
      stores.push_back(fmt::format("{} = ({}{})({});", word_text(pointer, lanes, lane / lanes),
                                   type_of(pointer), lanes, fmt::join(start, start + lanes, ", ")));
    }
    return stores.size() == 1 ? stores[0] : fmt::format("{{ {} }}", fmt::join(stores, " "));
  }

  std::string fill(Value variable, std::string_view text) final {
    return fmt::format("{} = {};", fmt::join(lanes_of(variable), " = "), text);
  }

  std::string converted(ElementType type, std::string_view text) final {
    return fmt::format("({})({})", type_name(type), text);
  }

  std::string reinterpreted(ElementType type, ElementType from, std::string_view text) final {
    if (size_of(type) == 1) return converted(type, text);
    return fmt::format("as_{}({})", type_name(type), converted(from, text));
  }

  std::string saturated(ElementType integer, std::string_view text) final {
    std::string capitals(type_name(integer));
    for (char& letter : capitals) letter = static_cast<char>(std::toupper(letter));
    return fmt::format("saturate_to({}, {}, {}_MAX, {})", type_name(integer),
                       is_signed_integer(integer) ? capitals + "_MIN" : "0", capitals, text);
  }

  std::string widened(ElementType narrow, std::string_view text) final {
    return fmt::format("widen_{}({})", name_of(narrow), text);
  }

  std::string narrowed(ElementType narrow, std::string_view text) final {
    return fmt::format("narrow_{}({})", name_of(narrow), text);
  }

  std::string call(Operation operation, ElementType type,
                   const std::vector<std::string>& operands) final {
    return fmt::format("{}_{}({})", name_of(operation), type_name(type), fmt::join(operands, ", "));
  }

  std::set<Value> global_barriers_;
};

}  // namespace

runtime::opencl::Kernel print_opencl(const loop::Function& function, const Target& target) {
  const auto is_float64 = [](const Instruction& instruction) {
    return instruction.type.element == ElementType::float64;
  };
  if (!target.has_float64 && std::ranges::any_of(function.instructions, is_float64)) {
    fail("opencl: the model computes in float64, which is not supported by this device");
  }
  return OpenclPrinter(function).run();
}

}  // namespace sessile::gpu
