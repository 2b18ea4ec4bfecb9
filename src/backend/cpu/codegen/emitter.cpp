#include "backend/cpu/codegen/emitter.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <numeric>

#include "backend/cpu/codegen/ir_writer.h"
#include "runtime/host/device.h"

namespace sessile::cpu {
namespace {

using loop::Instruction;
using loop::Opcode;

constexpr loop::Type kIndex = {ElementType::int64};
constexpr loop::Type kPointer = {ElementType::uint8, 1, true};

/// The parameters of a `runtime::HostKernel`.
enum Parameter : uint8_t { kBuffers, kScalars, kTask, kScratch, kFault };

class Emitter {
 public:
  Emitter(const loop::Function& function, const InstructionSet& instructions, LLVMModuleRef module)
      : function_(function),
        module_(module),
        writer_(module, instructions),
        builder_(writer_.builder()),
        values_(function.instructions.size()),
        has_cheap_masks_(instructions.has_cheap_masks) {}

  void emit_function(const std::string& name) {
    LLVMTypeRef pointer = writer_.type(kPointer);
    std::vector parameters = {pointer, pointer, writer_.type(kIndex), pointer, pointer};
    kernel_ = LLVMAddFunction(module_, name.c_str(),
                              LLVMFunctionType(LLVMVoidTypeInContext(writer_.context()),
                                               parameters.data(), parameters.size(), false));
    add_attribute("nounwind");
    LLVMAddTargetDependentFunctionAttr(kernel_, "tune-cpu", "generic");
    LLVMAddTargetDependentFunctionAttr(kernel_, "prefer-vector-width", "512");

    LLVMBasicBlockRef entry = new_block();
    LLVMBasicBlockRef body = new_block();
    LLVMPositionBuilderAtEnd(builder_, entry);
    end_of_variables_ = LLVMBuildBr(builder_, body);
    LLVMPositionBuilderAtEnd(builder_, body);
    emit_block(function_.body);
    LLVMBuildRetVoid(builder_);
  }

 private:
  void add_attribute(std::string_view name) {
    const unsigned kind = LLVMGetEnumAttributeKindForName(name.data(), name.size());
    LLVMAddAttributeAtIndex(kernel_, LLVMAttributeFunctionIndex,
                            LLVMCreateEnumAttribute(writer_.context(), kind, 0));
  }

  LLVMBasicBlockRef new_block() {
    return LLVMAppendBasicBlockInContext(writer_.context(), kernel_, "");
  }

  /// Keeps the blocks in the order of the source, which is what a reader of the IR expects.
  void continue_in(LLVMBasicBlockRef block) {
    LLVMMoveBasicBlockAfter(block, LLVMGetInsertBlock(builder_));
    LLVMPositionBuilderAtEnd(builder_, block);
  }

  void emit_block(const loop::Block& block) {
    for (loop::Value value : block) {
      if (values_[value] == nullptr) values_[value] = emit_instruction(value);
    }
  }

  LLVMValueRef operand(const Instruction& instruction, size_t position) const {
    return position < instruction.operands.size() ? values_[instruction.operands[position]]
                                                  : nullptr;
  }

  loop::Type operand_type(const Instruction& instruction, size_t position) const {
    return function_.instructions[instruction.operands[position]].type;
  }

  LLVMValueRef emit_instruction(loop::Value value) {
    const Instruction& instruction = function_.instructions[value];
    const loop::Type type = instruction.type;
    LLVMValueRef first = operand(instruction, 0);
    LLVMValueRef second = operand(instruction, 1);
    switch (instruction.opcode) {
      case Opcode::literal:
        return writer_.constant(instruction.literal, type.lanes);
      case Opcode::buffer:
        return argument(kBuffers, kPointer, instruction.number);
      case Opcode::scalar:
        return argument(kScalars, kIndex, instruction.number);
      case Opcode::task:
        return LLVMGetParam(kernel_, kTask);
      case Opcode::scratch:
        return offset(ElementType::uint8, LLVMGetParam(kernel_, kScratch), first);
      case Opcode::lane_index: {
        std::vector<int> lanes(type.lanes);
        std::iota(lanes.begin(), lanes.end(), 0);
        return constants(type.element, lanes);
      }
      case Opcode::broadcast:
        return shuffle(first, first, std::vector<int>(type.lanes, 0));
      case Opcode::shuffle:
        return shuffle(first, second ? second : first, instruction.selection);
      case Opcode::operation:
        return operation(instruction);
      case Opcode::offset:
        return offset(type.element, first, second);
      case Opcode::load:
        return load(type, first, second, "llvm.masked.load");
      case Opcode::gather:
        return load(type, offset(type.element, first, second), operand(instruction, 2),
                    "llvm.masked.gather");
      case Opcode::store:
        if (instruction.number == 1) return stream(first, second);
        return store(operand_type(instruction, 1), first, second, operand(instruction, 2),
                     "llvm.masked.store");
      case Opcode::scatter: {
        const loop::Type stored = operand_type(instruction, 2);
        return store(stored, offset(stored.element, first, second), operand(instruction, 2),
                     operand(instruction, 3), "llvm.masked.scatter");
      }
      case Opcode::dot_product:
        return dot_product(instruction);
      case Opcode::prefetch:
        return prefetch(first, instruction.number);
      case Opcode::variable:
        return variable(type, first);
      case Opcode::read:
        return LLVMBuildLoad2(builder_, writer_.type(type), first, "");
      case Opcode::write:
        return LLVMBuildStore(builder_, second, first);
      case Opcode::loop:
        emit_loop(value, first, second);
        return nullptr;
      case Opcode::branch:
        emit_branch(
            first, [&] { emit_block(instruction.body); },
            [&] { emit_block(instruction.alternative); });
        return nullptr;
      case Opcode::fault:
        emit_fault(first, second);
        return nullptr;
      default:
        throw InternalError("a CPU kernel has an instruction for GPUs");
    }
  }

  LLVMValueRef operation(const Instruction& instruction) {
    std::vector<LLVMValueRef> operands;
    for (loop::Value value : instruction.operands) operands.push_back(values_[value]);
    return writer_.apply(instruction.operation, instruction.type,
                         operand_type(instruction, operands.size() - 1), operands);
  }

  LLVMValueRef argument(Parameter array, loop::Type type, int number) {
    static_assert(sizeof(void*) == sizeof(int64_t));
    LLVMValueRef address = offset(ElementType::int64, LLVMGetParam(kernel_, array),
                                  writer_.integer(ElementType::int64, number));
    return LLVMBuildLoad2(builder_, writer_.type(type), address, "");
  }

  LLVMValueRef offset(ElementType element, LLVMValueRef pointer, LLVMValueRef count) {
    return LLVMBuildGEP2(builder_, writer_.stored_type({element}), pointer, &count, 1, "");
  }

  LLVMValueRef constants(ElementType element, const std::vector<int>& numbers) {
    std::vector<LLVMValueRef> elements;
    for (int number : numbers) elements.push_back(writer_.integer(element, number));
    return elements.size() == 1 ? elements[0] : LLVMConstVector(elements.data(), elements.size());
  }

  static bool is_vector(LLVMValueRef value) {
    return LLVMGetTypeKind(LLVMTypeOf(value)) == LLVMVectorTypeKind;
  }

  LLVMValueRef as_vector(LLVMValueRef value) {
    if (is_vector(value)) return value;
    return LLVMBuildInsertElement(builder_, LLVMGetPoison(LLVMVectorType(LLVMTypeOf(value), 1)),
                                  value, writer_.integer(ElementType::int32, 0), "");
  }

  LLVMValueRef shuffle(LLVMValueRef first, LLVMValueRef second, const std::vector<int>& selection) {
    LLVMValueRef left = as_vector(first);
    LLVMValueRef right = first == second ? left : as_vector(second);
    if (selection.size() > 1) {
      return LLVMBuildShuffleVector(builder_, left, right, constants(ElementType::int32, selection),
                                    "");
    }
    const auto lanes = static_cast<int>(LLVMGetVectorSize(LLVMTypeOf(left)));
    return LLVMBuildExtractElement(builder_, selection[0] < lanes ? left : right,
                                   writer_.integer(ElementType::int32, selection[0] % lanes), "");
  }

  /// Before LLVM 22, these intrinsics take an alignment ahead of the mask.
  LLVMValueRef call_masked(LLVMValueRef intrinsic, std::vector<LLVMValueRef> arguments,
                           int mask_position) {
    if (LLVMCountParams(intrinsic) > arguments.size()) {
      arguments.insert(arguments.begin() + mask_position, writer_.integer(ElementType::int32, 1));
    }
    return writer_.call(intrinsic, std::move(arguments));
  }

  LLVMValueRef every_lane(int lanes) { return writer_.integer(ElementType::boolean, 1, lanes); }

  /// `address` is one pointer, or a vector of them.
  LLVMValueRef load(loop::Type type, LLVMValueRef address, LLVMValueRef mask,
                    std::string_view intrinsic) {
    LLVMValueRef loaded = nullptr;
    LLVMTypeRef stored = writer_.stored_type(type);
    if (!mask && !is_vector(address)) {
      loaded = LLVMBuildLoad2(builder_, stored, address, "");
      LLVMSetAlignment(loaded, 1);
    } else {
      LLVMValueRef zero = as_vector(LLVMConstNull(stored));
      LLVMValueRef function = writer_.declare(type.lanes == 1 ? "llvm.masked.load" : intrinsic,
                                              {LLVMTypeOf(zero), LLVMTypeOf(address)});
      loaded = call_masked(function,
                           {address, as_vector(mask ? mask : every_lane(type.lanes)), zero}, 1);
      if (type.lanes == 1) loaded = shuffle(loaded, loaded, {0});
    }
    if (type.element != ElementType::boolean) return loaded;
    return LLVMBuildICmp(builder_, LLVMIntNE, loaded, LLVMConstNull(stored), "");
  }

  LLVMValueRef dot_product(const Instruction& instruction) {
    LLVMValueRef word =
        LLVMBuildBitCast(builder_, operand(instruction, 1), writer_.type({ElementType::int32}), "");
    const int words = instruction.type.lanes * size_of(instruction.type.element) / 4;
    return writer_.dot_product(
        operand(instruction, 0), shuffle(word, word, std::vector(words, 0)),
        operand(instruction, 2),
        {instruction.type, operand_type(instruction, 1), operand_type(instruction, 2)});
  }

  /// Such stores are weakly ordered, but the atomic update with which a thread reports its tasks
  /// waits for them.
  LLVMValueRef stream(LLVMValueRef address, LLVMValueRef value) {
    constexpr unsigned kCacheLine = 64;
    constexpr std::string_view kKind = "nontemporal";
    LLVMValueRef store = LLVMBuildStore(builder_, value, address);
    LLVMSetAlignment(store, kCacheLine);
    LLVMMetadataRef one = LLVMValueAsMetadata(writer_.integer(ElementType::int32, 1));
    LLVMSetMetadata(
        store, LLVMGetMDKindIDInContext(writer_.context(), kKind.data(), kKind.size()),
        LLVMMetadataAsValue(writer_.context(), LLVMMDNodeInContext2(writer_.context(), &one, 1)));
    return store;
  }

  /// How many lanes are on, if the mask is a constant in which they come first.
  static std::optional<int> leading_lanes(LLVMValueRef mask, int lanes) {
    if (!is_vector(mask) || !LLVMIsConstant(mask)) return std::nullopt;
    int count = 0;
    for (int lane = 0; lane < lanes; ++lane) {
      if (!LLVMIsNull(LLVMGetAggregateElement(mask, lane)) && count++ != lane) return std::nullopt;
    }
    return count;
  }

  /// A masked store takes a dozen cycles on some processors, and a few plain ones do not.
  LLVMValueRef store_first(loop::Type type, LLVMValueRef address, LLVMValueRef value, int count) {
    for (int done = 0; done < count;) {
      std::vector<int> lanes(std::bit_floor<unsigned>(count - done));
      std::iota(lanes.begin(), lanes.end(), done);
      LLVMValueRef place = offset(type.element, address, writer_.integer(ElementType::int64, done));
      LLVMSetAlignment(LLVMBuildStore(builder_, shuffle(value, value, lanes), place), 1);
      done += static_cast<int>(lanes.size());
    }
    return nullptr;
  }

  LLVMValueRef store(loop::Type type, LLVMValueRef address, LLVMValueRef value, LLVMValueRef mask,
                     std::string_view intrinsic) {
    if (type.element == ElementType::boolean) {
      value = LLVMBuildZExt(builder_, value, writer_.stored_type(type), "");
    }
    if (!mask && !is_vector(address)) {
      LLVMValueRef plain = LLVMBuildStore(builder_, value, address);
      LLVMSetAlignment(plain, 1);
      return plain;
    }
    if (const auto count =
            is_vector(address) || has_cheap_masks_ ? std::nullopt : leading_lanes(mask, type.lanes))
      return store_first(type, address, value, *count);
    value = as_vector(value);
    LLVMValueRef function = writer_.declare(type.lanes == 1 ? "llvm.masked.store" : intrinsic,
                                            {LLVMTypeOf(value), LLVMTypeOf(address)});
    return call_masked(function, {value, address, as_vector(mask ? mask : every_lane(type.lanes))},
                       2);
  }

  LLVMValueRef prefetch(LLVMValueRef address, int level) {
    const auto number = [&](int value) { return writer_.integer(ElementType::int32, value); };
    constexpr int kRead = 0;
    constexpr int kData = 1;
    const int locality = 4 - std::clamp(level, 1, 3);
    return writer_.call(writer_.declare("llvm.prefetch", {LLVMTypeOf(address)}),
                        {address, number(kRead), number(locality), number(kData)});
  }

  LLVMValueRef variable(loop::Type type, LLVMValueRef initial) {
    LLVMBasicBlockRef current = LLVMGetInsertBlock(builder_);
    LLVMPositionBuilderBefore(builder_, end_of_variables_);
    LLVMValueRef slot = LLVMBuildAlloca(builder_, writer_.type(type), "");
    LLVMPositionBuilderAtEnd(builder_, current);
    if (initial) LLVMBuildStore(builder_, initial, slot);
    return slot;
  }

  /// The products of an innermost loop's counter with what it does not change. They are counted up
  /// beside it, as LLVM would do in a third of all its time.
  std::vector<loop::Value> multiples_of(loop::Value counter) const {
    constexpr size_t kMostCounters = 4;
    const loop::Block& body = function_.instructions[counter].body;
    std::vector<loop::Value> multiples;
    for (const loop::Value value : body) {
      const Instruction& each = function_.instructions[value];
      if (each.opcode == Opcode::loop) return {};
      if (each.opcode == Opcode::operation && each.operation == Operation::multiply &&
          each.operands[0] == counter && each.operands[1] != counter &&
          std::ranges::count(body, each.operands[1]) == 0 && multiples.size() < kMostCounters)
        multiples.push_back(value);
    }
    return multiples;
  }

  void emit_loop(loop::Value value, LLVMValueRef begin, LLVMValueRef end) {
    const auto emit_trips = [&] {
      struct Counter {
        loop::Value value;
        LLVMValueRef step;
        LLVMValueRef current;
      };
      std::vector<Counter> counters = {{value, writer_.integer(ElementType::int64, 1), begin}};
      for (const loop::Value multiple : multiples_of(value)) {
        LLVMValueRef step = operand(function_.instructions[multiple], 1);
        counters.push_back({multiple, step, LLVMBuildMul(builder_, begin, step, "")});
      }
      LLVMBasicBlockRef before = LLVMGetInsertBlock(builder_);
      LLVMBasicBlockRef top = new_block();
      LLVMBuildBr(builder_, top);
      continue_in(top);
      for (Counter& each : counters) {
        values_[each.value] = LLVMBuildPhi(builder_, writer_.type(kIndex), "");
        LLVMAddIncoming(values_[each.value], &each.current, &before, 1);
      }
      emit_block(function_.instructions[value].body);
      LLVMBasicBlockRef bottom = LLVMGetInsertBlock(builder_);
      for (Counter& each : counters) {
        each.current = LLVMBuildAdd(builder_, values_[each.value], each.step, "");
        LLVMAddIncoming(values_[each.value], &each.current, &bottom, 1);
      }
      LLVMValueRef next = counters[0].current;
      LLVMBasicBlockRef after = new_block();
      LLVMBuildCondBr(builder_, LLVMBuildICmp(builder_, LLVMIntNE, next, end, ""), top, after);
      continue_in(after);
    };
    emit_branch(LLVMBuildICmp(builder_, LLVMIntSLT, begin, end, ""), emit_trips, [] {});
  }

  template <typename Body, typename Alternative>
  void emit_branch(LLVMValueRef condition, const Body& body, const Alternative& alternative) {
    if (LLVMIsAConstantInt(condition)) {
      return LLVMConstIntGetZExtValue(condition) != 0 ? body() : alternative();
    }
    LLVMBasicBlockRef inside = new_block();
    LLVMBasicBlockRef outside = new_block();
    LLVMBasicBlockRef after = new_block();
    LLVMBuildCondBr(builder_, condition, inside, outside);
    continue_in(inside);
    body();
    LLVMBuildBr(builder_, after);
    continue_in(outside);
    alternative();
    LLVMBuildBr(builder_, after);
    continue_in(after);
  }

  void emit_fault(LLVMValueRef index, LLVMValueRef extent) {
    const auto field = [&](int64_t bytes) {
      return offset(ElementType::uint8, LLVMGetParam(kernel_, kFault),
                    writer_.integer(ElementType::int64, bytes));
    };
    LLVMValueRef was_raised = LLVMBuildAtomicRMW(
        builder_, LLVMAtomicRMWBinOpXchg, field(offsetof(runtime::FaultRecord, is_raised)),
        writer_.integer(ElementType::int64, 1), LLVMAtomicOrderingMonotonic, false);
    const auto record = [&] {
      LLVMBuildStore(builder_, index, field(offsetof(runtime::FaultRecord, index)));
      LLVMBuildStore(builder_, extent, field(offsetof(runtime::FaultRecord, extent)));
    };
    emit_branch(LLVMBuildIsNull(builder_, was_raised, ""), record, [] {});
  }

  const loop::Function& function_;
  LLVMModuleRef module_;
  IrWriter writer_;
  LLVMBuilderRef builder_;
  std::vector<LLVMValueRef> values_;
  bool has_cheap_masks_;
  LLVMValueRef kernel_ = nullptr;
  LLVMValueRef end_of_variables_ = nullptr;
};

}  // namespace

void emit(const loop::Function& function, const std::string& name,
          const InstructionSet& instructions, LLVMModuleRef module) {
  Emitter(function, instructions, module).emit_function(name);
}

}  // namespace sessile::cpu
