#include "loop/function.h"

#include <fmt/format.h>

namespace sessile::loop {
namespace {

struct OpcodeTraits {
  std::string_view name;
  bool has_effect = false;
};

OpcodeTraits traits_of(Opcode opcode) {
  switch (opcode) {
    case Opcode::literal:
      return {"literal"};
    case Opcode::buffer:
      return {"buffer"};
    case Opcode::scalar:
      return {"scalar"};
    case Opcode::task:
      return {"task"};
    case Opcode::scratch:
      return {"scratch"};
    case Opcode::lane_index:
      return {"lane_index"};
    case Opcode::broadcast:
      return {"broadcast"};
    case Opcode::shuffle:
      return {"shuffle"};
    case Opcode::operation:
      return {"operation"};
    case Opcode::offset:
      return {"offset"};
    case Opcode::load:
      return {"load"};
    case Opcode::store:
      return {"store", true};
    case Opcode::gather:
      return {"gather"};
    case Opcode::scatter:
      return {"scatter", true};
    case Opcode::prefetch:
      return {"prefetch", true};
    case Opcode::variable:
      return {"variable"};
    case Opcode::read:
      return {"read"};
    case Opcode::write:
      return {"write", true};
    case Opcode::loop:
      return {"loop", true};
    case Opcode::branch:
      return {"branch", true};
    case Opcode::dot_product:
      return {"dot_product"};
    case Opcode::fault:
      return {"fault", true};
    case Opcode::thread:
      return {"thread"};
    case Opcode::shared:
      return {"shared"};
    case Opcode::barrier:
      return {"barrier", true};
    case Opcode::exchange:
      return {"exchange"};
    case Opcode::copy:
      return {"copy", true};
    case Opcode::commit_copies:
      return {"commit_copies", true};
    case Opcode::await_copies:
      return {"await_copies", true};
    case Opcode::load_matrices:
      return {"load_matrices"};
    case Opcode::warp_product:
      return {"warp_product", true};
    case Opcode::await_previous:
      return {"await_previous", true};
    case Opcode::uniform:
      return {"uniform"};
    case Opcode::elect:
      return {"elect"};
    case Opcode::keep_registers:
      return {"keep_registers", true};
    case Opcode::start_signal:
      return {"start_signal", true};
    case Opcode::signal:
      return {"signal", true};
    case Opcode::await_signal:
      return {"await_signal", true};
    case Opcode::copy_tile:
      return {"copy_tile", true};
    case Opcode::publish:
      return {"publish", true};
    case Opcode::pin:
      return {"pin", true};
    case Opcode::begin_products:
      return {"begin_products", true};
    case Opcode::commit_products:
      return {"commit_products", true};
    case Opcode::group_product:
      return {"group_product", true};
    case Opcode::await_products:
      return {"await_products", true};
  }
  return {};
}

void mark_needed(const Function& function, const Block& block, std::vector<bool>& needed) {
  for (size_t position = block.size(); position-- > 0;) {
    const Value value = block[position];
    const Instruction& instruction = function.instructions[value];
    if (!needed[value] && !traits_of(instruction.opcode).has_effect) continue;
    needed[value] = true;
    mark_needed(function, instruction.body, needed);
    mark_needed(function, instruction.alternative, needed);
    for (const Value operand : instruction.operands) needed[operand] = true;
  }
}

Block copy_needed(const Function& from, const Block& block, const std::vector<bool>& needed,
                  std::vector<Value>& renamed, Function& to) {
  Block copy;
  for (const Value value : block) {
    if (!needed[value]) continue;
    const Instruction& instruction = from.instructions[value];
    const auto name = static_cast<Value>(to.instructions.size());
    renamed[value] = name;
    copy.push_back(name);
    for (Value& operand : to.instructions.emplace_back(instruction).operands)
      operand = renamed[operand];
    Block body = copy_needed(from, instruction.body, needed, renamed, to);
    Block alternative = copy_needed(from, instruction.alternative, needed, renamed, to);
    to.instructions[name].body = std::move(body);
    to.instructions[name].alternative = std::move(alternative);
  }
  return copy;
}

void print(const Function& function, const Block& block, size_t depth, std::string& text) {
  const auto out = std::back_inserter(text);
  for (const Value value : block) {
    const Instruction& instruction = function.instructions[value];
    const auto [name, has_effect] = traits_of(instruction.opcode);
    text.append(2 * depth, ' ');
    if (!has_effect || instruction.opcode == Opcode::loop) {
      fmt::format_to(out, "%{}: {}", value, name_of(instruction.type.element));
      if (instruction.type.lanes > 1) fmt::format_to(out, "x{}", instruction.type.lanes);
      text += instruction.type.is_pointer ? "* = " : " = ";
    }
    text += instruction.opcode == Opcode::operation ? name_of(instruction.operation) : name;
    if (instruction.opcode == Opcode::literal) {
      fmt::format_to(out, " {}", to_string(instruction.literal));
      if (is_float(instruction.literal.type))
        fmt::format_to(out, " ({:#x})", instruction.literal.bits);
    }
    if (instruction.number != 0) fmt::format_to(out, " #{}", instruction.number);
    for (const Value operand : instruction.operands) fmt::format_to(out, " %{}", operand);
    if (!instruction.selection.empty())
      fmt::format_to(out, " [{}]", fmt::join(instruction.selection, " "));
    text += instruction.is_index && function.bound_scalar >= 0 ? " (bounded)\n" : "\n";
    print(function, instruction.body, depth + 1, text);
    if (instruction.alternative.empty()) continue;
    text.append(2 * depth, ' ').append("else\n");
    print(function, instruction.alternative, depth + 1, text);
  }
}

}  // namespace

Function without_dead_code(const Function& function) {
  std::vector<bool> needed(function.instructions.size());
  mark_needed(function, function.body, needed);
  std::vector<Value> renamed(function.instructions.size(), kNoValue);
  Function result;
  result.buffer_count = function.buffer_count;
  result.scalar_count = function.scalar_count;
  result.threads = function.threads;
  result.shared_bytes = function.shared_bytes;
  result.tile_maps = function.tile_maps;
  result.bound_scalar = function.bound_scalar;
  result.weights = function.weights;
  result.body = copy_needed(function, function.body, needed, renamed, result);
  return result;
}

std::string to_string(const Function& function) {
  std::string text = fmt::format("function of {} buffers and {} scalars\n", function.buffer_count,
                                 function.scalar_count);
  if (function.threads > 1) {
    text += fmt::format("  on {} threads that share {} bytes\n", function.threads,
                        function.shared_bytes);
  }
  if (!function.weights.empty())
    text += fmt::format("  with weights in buffers {}\n", fmt::join(function.weights, " "));
  if (function.bound_scalar >= 0)
    text += fmt::format("  with indices up to scalar {}\n", function.bound_scalar);
  for (const auto& [buffer, first_scalar, lines] : function.tile_maps) {
    text += fmt::format("  with tiles of {} lines of buffer {}, and sizes from scalar {}\n", lines,
                        buffer, first_scalar);
  }
  print(function, function.body, 1, text);
  return text;
}

}  // namespace sessile::loop
