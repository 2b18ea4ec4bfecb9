#pragma once

// The matrix instructions of NVIDIA's GPUs. Schedules ask this table what they can multiply, and
// the CUDA header is written from it.

#include <span>
#include <string_view>

#include "backend/gpu/target.h"
#include "base/element_type.h"

namespace sessile::gpu {

/// What multiplies two tiles in shared memory.
enum class Unit : uint8_t {
  scalar,  ///< Ordinary multiply-adds.
  warp,    ///< `mma.sync`
  group,   ///< `wgmma`
};

struct MatrixInstruction {
  Unit unit;
  ElementType operand;
  ElementType sum;
  /// The length of the sum that one instruction adds.
  int terms;
  /// Its multiply-adds in a cycle, over those of the unit's instruction for 16-bit floats.
  double speed;
  /// Whether it rounds its operands, which the user must allow.
  bool rounds;
  /// In PTX.
  std::string_view operand_name;
  std::string_view sum_name;
};

std::span<const MatrixInstruction> matrix_instructions();

/// These give null if the unit has none for the type. The second also minds what the target allows.
const MatrixInstruction* find_instruction(Unit unit, ElementType operand);
const MatrixInstruction* find_instruction(const Target& target, Unit unit, ElementType operand);

/// What tiles of this type are summed in, by any unit.
ElementType sum_type_of(ElementType operand);

}  // namespace sessile::gpu
