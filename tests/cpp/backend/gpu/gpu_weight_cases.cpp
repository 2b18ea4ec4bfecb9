#include "backend/gpu/case_builder.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"

namespace sessile::testing {
namespace {

using enum ElementType;
using ops::Value;

Case byte_product(ElementType type, std::array<int64_t, 3> sizes, const gpu::Target& target) {
  const auto [rows, columns, depth] = sizes;
  CaseBuilder made(fmt::format("{} product of depth {}", name_of(type), depth), target);
  const Value left =
      cast(made.input({rows, depth}, type, 127), int32) - (type == uint8 ? 100.0 : 0.0);
  return made.finish(matrix_product(left, cast(made.constant({depth, columns}, int8, 127), int32)));
}

Case open_layer(ElementType type, const gpu::Target& target) {
  CaseBuilder made(fmt::format("{} layer of open rows", name_of(type)), target,
                   {1, 0, 2, 64, 65, 770});
  const Value x = made.input({made.builder.new_symbol("rows"), 264}, type);
  return made.finish(cast(matrix_product(x, made.constant({264, 24}, type, 1.9)), type));
}

/// Its heads share keys, and its batch is open if its queries are not.
Case open_attention(bool has_open_queries) {
  CaseBuilder made(fmt::format("attention with open queries {}", has_open_queries), {90, 4},
                   {1, 0, 3});
  const Expr open = made.builder.new_symbol("count");
  const Expr batch = has_open_queries ? 1 : open;
  const Value queries = made.input({batch, 2, has_open_queries ? open : 1, 16}, float32);
  const Value keys = made.input({batch, 1, 530, 16}, float32);
  return made.finish(matrix_product(softmax(times_transposed(queries, keys), {3}),
                                    made.input(keys.shape(), float32)));
}

}  // namespace

Case encoded_case(ElementType type, int bits, int64_t block, const gpu::Target& target) {
  constexpr int64_t kColumns = 256;
  constexpr int64_t kDepth = 192;
  CaseBuilder made(fmt::format("{} weights of {} bits in blocks of {}", name_of(type), bits, block),
                   target, {1, 0, 5, 70});
  const Value x = made.input({made.builder.new_symbol("rows", {0, 700}), kDepth}, type);
  const Value bytes = made.constant({kColumns, kDepth / block, block}, uint8, 255);
  const auto by_block = [&](ElementType stored, double bound) {
    return broadcast_to(cast(made.constant({kColumns, kDepth / block, 1}, stored, bound), type),
                        bytes.shape());
  };
  const Value steps =
      cast(bytes & scalar_like(bytes, (1 << bits) - 1), type) - by_block(uint8, 3.9);
  const Value weights = reshape(steps * by_block(type, 2.9), {kColumns, kDepth});
  return made.finish(cast(times_transposed(x, weights), type));
}

std::vector<Case> encoded_cases() {
  return {encoded_case(float32, 4, 32, {}), encoded_case(float16, 4, 64, {90, 1}),
          encoded_case(float16, 8, 192, {86, 1, 99 << 10}), encoded_case(float32, 2, 8, {90, 1})};
}

std::vector<Case> byte_cases() {
  return {byte_product(int8, {130, 72, 400}, {90, 1}),
          byte_product(uint8, {37, 40, 100}, {86, 1, 99 << 10}),
          byte_product(uint8, {5, 24, 12}, {})};
}

std::vector<Case> alternative_cases() {
  return {open_layer(bfloat16, {90, 4}), open_layer(float32, {86, 4, 99 << 10}),
          open_attention(true), open_attention(false)};
}

}  // namespace sessile::testing
