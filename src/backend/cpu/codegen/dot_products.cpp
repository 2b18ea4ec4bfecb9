#include "backend/cpu/codegen/dot_products.h"

#include <algorithm>

namespace sessile::cpu {
namespace {

using enum ElementType;
using Names = std::array<std::string_view, 3>;

constexpr Names kVnni = {"llvm.x86.avx512.vpdpbusd.128", "llvm.x86.avx512.vpdpbusd.256",
                         "llvm.x86.avx512.vpdpbusd.512"};
/// These saturate, and so serve only codes of fewer than eight bits.
constexpr Names kBytePairs = {"llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.avx2.pmadd.ub.sw",
                              "llvm.x86.avx512.pmaddubs.w.512"};
constexpr Names kPairs = {"llvm.x86.sse2.pmadd.wd", "llvm.x86.avx2.pmadd.wd",
                          "llvm.x86.avx512.pmaddw.d.512"};
constexpr Names kBfloat16 = {"llvm.x86.avx512bf16.dpbf16ps.128", "llvm.x86.avx512bf16.dpbf16ps.256",
                             "llvm.x86.avx512bf16.dpbf16ps.512"};

constexpr std::array kDotProducts = std::to_array<DotProduct>({
    {"+avx512vnni", int32, uint8, int8, true, kVnni},
    {"+avxvnni", int32, uint8, int8, true, kVnni},
    {"+avx2", int16, uint8, int8, false, kBytePairs},
    {"+avx2", int32, int16, int16, false, kPairs},
    {"+sse2", int32, int16, int16, false, kPairs},
    {"+avx512bf16", float32, bfloat16, bfloat16, true, kBfloat16},
    {"+dotprod", int32, int8, int8, true, {"llvm.aarch64.neon.sdot"}},
});

}  // namespace

const DotProduct* find_dot_product(std::string_view features, ElementType sum, ElementType left,
                                   ElementType right) {
  for (const DotProduct& each : kDotProducts) {
    DotProduct swapped = each;
    std::swap(swapped.first, swapped.second);
    if (each.sum == sum && (each.takes(left, right) || swapped.takes(left, right)) &&
        features.find(each.feature) != std::string_view::npos)
      return &each;
  }
  return nullptr;
}

}  // namespace sessile::cpu
