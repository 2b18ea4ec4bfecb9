#include "backend/gpu/cuda/printer.h"

#include <algorithm>
#include <array>
#include <map>

#include "backend/gpu/emit/kernel_printer.h"
#include "base/error.h"

namespace sessile::gpu {
namespace {

using loop::Instruction;
using loop::Opcode;

/// What it calls is defined in `cuda_headers`.
class CudaPrinter final : KernelPrinter {
 public:
  explicit CudaPrinter(const loop::Function& function) : KernelPrinter(function) {}

  runtime::cuda::Kernel run() && {
    const Body body = print_body();
    const bool may_overlap = has(Opcode::await_previous);
    std::vector<std::string> parameters;
    for (const auto& [type, is_written] : body.buffers) {
      // Threads may hand values to each other through a buffer, so only unwritten ones are
      // restricted. The assembler may move a restricted load above the wait for a kernel.
      const bool is_fixed =
          !is_written &&
          (!may_overlap || std::ranges::count(function().weights, parameters.size()) != 0);
      parameters.push_back(fmt::format("{}{}*{} buffer{}", is_written ? "" : "const ", type,
                                       is_fixed ? " __restrict__" : "", parameters.size()));
    }
    for (int number = 0; number < function().scalar_count; ++number)
      parameters.push_back(fmt::format("int64 size{}", number));
    if (body.may_fault) parameters.insert(parameters.end(), {"Fault* fault", "int64 launch"});
    if (may_overlap) parameters.emplace_back("int64 waits");
    std::string start;
    for (size_t number = 0; number < function().tile_maps.size(); ++number) {
      parameters.push_back(fmt::format("const __grid_constant__ TileMap map{}", number));
      start += fmt::format("  prefetch_map(map{});\n", number);
    }
    const std::string definition =
        fmt::format("(\n    {}) {{\n{}{}{}}}\n", fmt::join(parameters, ",\n    "), start, body.text,
                    may_overlap ? "  outlast_previous(waits);\n" : "");
    const std::string name = kernel_name(body, definition);
    const bool has_groups = has(Opcode::start_signal);
    // Left alone, the assembler spills to fit one more block. Two of these fit whatever they take.
    const bool is_unbounded = has_groups || (body.is_product && function().threads <= 128);
    return {name,
            fmt::format("#include \"sessile.cuh\"\n{}\nextern \"C\" __global__ void "
                        "__launch_bounds__({}{}) {}{}",
                        has_groups ? "#include \"sessile_groups.cuh\"\n" : "", function().threads,
                        is_unbounded ? ", 1" : "", name, definition),
            function().threads,
            function().shared_bytes,
            body.may_fault,
            may_overlap,
            function().tile_maps};
  }

 private:
  bool has(Opcode opcode) const {
    return std::ranges::count(function().instructions, opcode, &Instruction::opcode) != 0;
  }

  std::string joined(const std::vector<Value>& scalars) const {
    std::vector<std::string> texts;
    for (const Value scalar : scalars) texts.push_back(first(scalar));
    return fmt::to_string(fmt::join(texts, ", "));
  }

  void print_collective(Value value) final {
    const Instruction& instruction = at(value);
    const std::vector<Value>& operands = instruction.operands;
    const int number = instruction.number;
    switch (instruction.opcode) {
      case Opcode::task:
        define(value, [](int) { return "blockIdx.x"; });
        return;
      case Opcode::thread:
        define(value, [](int) { return "threadIdx.x"; });
        return;
      case Opcode::shared:
        define(value, [&](int) {
          return fmt::format("shared_memory<{}>({})", stored_type(instruction.type.element),
                             number);
        });
        return;
      case Opcode::barrier:
        line("{}();", number == 0 ? "__syncthreads" : "__syncwarp");
        return;
      case Opcode::exchange:
        define(value, [&](int lane) {
          return fmt::format("exchange<{}>({}, {})", type_of(value), lanes_of(operands[0])[lane],
                             number);
        });
        return;
      case Opcode::copy:
        line("start_copy<{}>({}, {}, {});", number, first(operands[0]), first(operands[1]),
             first(operands[2]));
        return;
      case Opcode::commit_copies:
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
      case Opcode::prefetch:
        line("prefetch({});", first(operands[0]));
        return;
      default:
        print_group_instruction(value);
    }
  }

  void print_group_instruction(Value value) {
    const Instruction& instruction = at(value);
    const std::vector<Value>& operands = instruction.operands;
    const int number = instruction.number;
    switch (instruction.opcode) {
      case Opcode::await_previous:
        line("await_previous(waits);");
        return;
      case Opcode::uniform:
        define(value, [&](int) { return fmt::format("uniform({})", first(operands[0])); });
        return;
      case Opcode::elect:
        define(value, [](int) { return "elect()"; });
        return;
      case Opcode::keep_registers:
        line("keep_registers<{}, {}>();", number, function().threads);
        return;
      case Opcode::start_signal:
        line("start_signal({}, {});", first(operands[0]), number);
        return;
      case Opcode::signal:
        line("signal_with<{}>({});", number, first(operands[0]));
        return;
      case Opcode::await_signal:
        line("await_signal({});", joined(operands));
        return;
      case Opcode::copy_tile:
        line("copy_tile(map{}, {});", number, joined(operands));
        return;
      case Opcode::publish:
        line("publish_to_products();");
        return;
      case Opcode::begin_products:
        line("begin_products();");
        return;
      case Opcode::pin:
        line("pin(v{});", operands[0]);
        return;
      case Opcode::group_product: {
        const std::vector<int>& form = instruction.selection;
        const auto operand = [&](int side) {
          const Value given = operands[side];
          if (!at(given).type.is_pointer)
            return fmt::format("{{{}}}", fmt::join(words_of(given), ", "));
          return fmt::format("Tile<{}, {}>{{{}}}", form[2 * side - 1], form[2 * side],
                             first(given));
        };
        line("{}_product({}(), v{}, {}, {});", form[0] != 0 ? "add" : "first",
             name_of(static_cast<ElementType>(number)), operands[0], operand(1), operand(2));
        return;
      }
      case Opcode::commit_products:
        line("commit_products();");
        return;
      case Opcode::await_products:
        line("await_products<{}>();", number);
        return;
      default:
        throw InternalError("a GPU kernel has an instruction for CPUs");
    }
  }

  bool is_packed(Value value) const {
    const loop::Type type = at(value).type;
    return is_narrow_float(type.element) && type.lanes % 2 == 0;
  }

  /// The words of 32 bits that hold a vector's lanes in pairs.
  std::vector<std::string> words_of(Value value) const {
    const std::vector<std::string>& lanes = lanes_of(value);
    std::vector<std::string> words;
    for (size_t lane = 0; lane < lanes.size(); lane += 2) {
      const auto found = words_.find({lanes[lane], lanes[lane + 1]});
      words.push_back(found != words_.end()
                          ? found->second
                          : fmt::format("pack({}, {})", lanes[lane], lanes[lane + 1]));
    }
    return words;
  }

  void define_words(Value value, const std::vector<std::string>& texts) {
    const auto [type, count, is_pointer] = at(value).type;
    line("uint32 v{}[{}] = {{{}}};", value, count / 2, fmt::join(texts, ", "));
    std::vector<std::string> lanes;
    for (int word = 0; word < count / 2; ++word) {
      const std::string text = fmt::format("v{}[{}]", value, word);
      for (const char* half : {"low", "high"})
        lanes.push_back(fmt::format("{}<{}>({})", half, name_of(type), text));
      words_[{lanes[lanes.size() - 2], lanes.back()}] = text;
    }
    set_lanes(value, std::move(lanes));
  }

  /// Narrow floats stay in pairs, since the compiler does not cancel unpacking against packing.
  bool print_packed(Value value) final {
    const Instruction& instruction = at(value);
    const std::vector<Value>& operands = instruction.operands;
    if (!is_packed(value)) return false;
    const size_t masked = instruction.opcode == Opcode::load ? 1 : 2;
    const Value mask = masked < operands.size() ? operands[masked] : loop::kNoValue;
    switch (instruction.opcode) {
      case Opcode::operation:
        return print_packed_operation(value);
      case Opcode::variable:
        define_words(value, {});
        return true;
      case Opcode::read:
        define_words(value, words_of(operands[0]));
        return true;
      case Opcode::write:
        for (int word = 0; const std::string& text : words_of(operands[1]))
          line("v{}[{}] = {};", operands[0], word++, text);
        return true;
      case Opcode::load:
        if (word_bytes(instruction, mask) == 0) return false;
        define_words(value, {});
        line("{}load<{}>(v{}, reinterpret_cast<const uint32*>({}));", condition_text(mask, 0),
             word_bytes(instruction, mask), value, first(operands[0]));
        return true;
      case Opcode::store:
        if (word_bytes(instruction, mask) == 0) return false;
        line("{}store<{}, uint32>(reinterpret_cast<uint32*>({}), {{{}}});", condition_text(mask, 0),
             word_bytes(instruction, mask), first(operands[0]),
             fmt::join(words_of(operands[1]), ", "));
        return true;
      default:
        return false;
    }
  }

  /// One instruction rounds a pair, and some compute one as well, with the same results.
  bool print_packed_operation(Value value) {
    constexpr std::array kPacked{Operation::add, Operation::subtract, Operation::multiply,
                                 Operation::minimum, Operation::maximum};
    const Operation operation = at(value).operation;
    const std::vector<Value>& operands = at(value).operands;
    const bool is_select = operation == Operation::select;
    if (operation == Operation::bit_cast || (is_select && !is_uniform(operands[0]))) return false;
    std::vector<std::string> texts;
    for (int word = 0; word < at(value).type.lanes / 2; ++word) {
      const auto of = [&](int position) { return words_of(operands[position])[word]; };
      texts.push_back(is_select ? fmt::format("{} ? {} : {}", first(operands[0]), of(1), of(2))
                      : std::ranges::count(kPacked, operation) != 0
                          ? fmt::format("{}_pairs({}(), {}, {})", name_of(operation),
                                        type_of(value), of(0), of(1))
                          : fmt::format("narrow_pair({}(), {}, {})", type_of(value),
                                        unrounded_text(value, 2 * word),
                                        unrounded_text(value, 2 * word + 1)));
    }
    define_words(value, texts);
    return true;
  }

  std::string approximation(Operation operation, const std::vector<std::string>& operands) final {
    if (operation != Operation::exponential && operation != Operation::sigmoid &&
        operation != Operation::error_function) {
      return {};
    }
    return fmt::format("rough::{}({})", name_of(operation), operands[0]);
  }

  std::string pointer_type(Value /*value*/) const final { return "auto*"; }

  std::string load_words(Value vector, Value pointer, int64_t bytes) final {
    return fmt::format("load<{}>(v{}, {});", bytes, vector, first(pointer));
  }

  std::string store_words(Value vector, Value pointer, int64_t bytes) final {
    return fmt::format("store<{}, {}>({}, {});", bytes, name_of(at(vector).type.element),
                       first(pointer), listed(vector));
  }

  std::string fill(Value variable, std::string_view text) final {
    return fmt::format("fill<{}>(v{}, {});", type_of(variable), variable, text);
  }

  std::string converted(ElementType type, std::string_view text) final {
    return fmt::format("{}({})", name_of(type), text);
  }

  std::string reinterpreted(ElementType type, ElementType from, std::string_view text) final {
    return fmt::format("bit_cast<{}, {}>({})", name_of(type), name_of(from), text);
  }

  std::string saturated(ElementType integer, std::string_view text) final {
    return fmt::format("saturate<{}>({})", name_of(integer), text);
  }

  std::string widened(ElementType /*narrow*/, std::string_view text) final {
    return fmt::format("widen({})", text);
  }

  std::string narrowed(ElementType narrow, std::string_view text) final {
    return fmt::format("narrow<{}>({})", name_of(narrow), text);
  }

  std::string call(Operation operation, ElementType type,
                   const std::vector<std::string>& operands) final {
    return fmt::format("op::{}<{}>({})", name_of(operation), name_of(type),
                       fmt::join(operands, ", "));
  }

  /// By the names of their two lanes.
  std::map<std::pair<std::string, std::string>, std::string> words_;
};

}  // namespace

runtime::cuda::Kernel print_cuda(const loop::Function& function) {
  return CudaPrinter(function).run();
}

}  // namespace sessile::gpu
