#include "backend/gpu/cuda/printer.h"

#include "backend/gpu/emit/kernel_printer.h"
#include "base/error.h"

namespace sessile::gpu {
namespace {

using loop::Instruction;
using loop::Opcode;

/// Waits for the previous kernel, then lets the next one's blocks start and wait in turn.
constexpr std::string_view kOverlap = R"cuda(#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
)cuda";

/// What it calls is defined in `cuda_headers`.
class CudaPrinter final : KernelPrinter {
 public:
  explicit CudaPrinter(const loop::Function& function) : KernelPrinter(function) {}

  runtime::cuda::Kernel run(bool may_overlap) && {
    const Body body = print_body();
    std::vector<std::string> parameters;
    for (const auto& [type, is_written] : body.buffers) {
      // Threads may hand values to each other through a buffer, so only unwritten ones are
      // restricted. The assembler may move a restricted load above the wait for a kernel.
      parameters.push_back(fmt::format("{}{}*{} buffer{}", is_written ? "" : "const ", type,
                                       is_written || may_overlap ? "" : " __restrict__",
                                       parameters.size()));
    }
    for (int number = 0; number < function().scalar_count; ++number)
      parameters.push_back(fmt::format("int64 size{}", number));
    if (body.may_fault) parameters.insert(parameters.end(), {"Fault* fault", "int64 launch"});
    const std::string definition =
        fmt::format("(\n    {}) {{\n{}{}}}\n", fmt::join(parameters, ",\n    "),
                    may_overlap ? kOverlap : "", body.text);
    const std::string name = kernel_name(body, definition);
    return {
        name,
        fmt::format(
            "#include \"sessile.cuh\"\n\nextern \"C\" __global__ void __launch_bounds__({}) {}{}",
            function().threads, name, definition),
        function().threads,
        function().shared_bytes,
        body.may_fault,
        may_overlap};
  }

 private:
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
        if (number != 0) line("publish_to_products();");
        line("__syncthreads();");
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
};

}  // namespace

runtime::cuda::Kernel print_cuda(const loop::Function& function, bool may_overlap) {
  return CudaPrinter(function).run(may_overlap);
}

}  // namespace sessile::gpu
