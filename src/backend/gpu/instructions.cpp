#include "backend/gpu/instructions.h"

#include <array>

namespace sessile::gpu {
namespace {

using enum ElementType;

constexpr std::array kInstructions = std::to_array<MatrixInstruction>({
    {Unit::warp, float16, float32, 16, 1, false, "f16", "f32"},
    {Unit::warp, bfloat16, float32, 16, 1, false, "bf16", "f32"},
    {Unit::warp, int8, int32, 32, 2, false, "s8", "s32"},
    {Unit::warp, float32, float32, 8, 0.5, true, "tf32", "f32"},
    {Unit::group, float16, float32, 16, 1, false, "f16", "f32"},
    {Unit::group, bfloat16, float32, 16, 1, false, "bf16", "f32"},
});

}  // namespace

std::span<const MatrixInstruction> matrix_instructions() { return kInstructions; }

const MatrixInstruction* find_instruction(Unit unit, ElementType operand) {
  for (const MatrixInstruction& each : kInstructions) {
    if (each.unit == unit && each.operand == operand) return &each;
  }
  return nullptr;
}

const MatrixInstruction* find_instruction(const Target& target, Unit unit, ElementType operand) {
  const MatrixInstruction* found = find_instruction(unit, operand);
  const bool has_unit =
      unit == Unit::group ? target.has_group_products() : target.has_tensor_cores();
  return has_unit && found != nullptr && (!found->rounds || target.allows_tf32) ? found : nullptr;
}

ElementType sum_type_of(ElementType operand) {
  const MatrixInstruction* found = find_instruction(Unit::warp, operand);
  return found != nullptr ? found->sum : operand;
}

}  // namespace sessile::gpu
