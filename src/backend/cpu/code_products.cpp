#include "backend/cpu/code_products.h"

#include "backend/cpu/codegen/dot_products.h"
#include "backend/cpu/elementwise.h"
#include "backend/cpu/tiling.h"
#include "plan/analysis/encoded.h"

namespace sessile::cpu {
namespace {

using plan::kBytesInWord;
using plan::Scalar;
using plan::Stage;

class CodeProductEmitter {
 public:
  CodeProductEmitter(KernelBuilder& builder, Stage stage, const Product& product,
                     const CpuTarget& target)
      : builder_(builder),
        target_(target),
        stage_(std::move(stage)),
        tile_(product.tile),
        sums_in_halves_(find_dot_product(target.features, ElementType::int32, ElementType::int8,
                                         ElementType::uint32) == nullptr),
        block_(stage_.reduction->variables[0]),
        within_(stage_.reduction->variables[1]),
        column_(plan::fresh_variable(tile_.columns())) {
    const plan::Contraction whole = plan::as_contraction(stage_).value_or(product.contraction);
    row_ = flatten_variables(stage_, flattenable_suffix({&stage_, 1}, whole.rows));
    const Expr columns = flatten_variables(stage_, whole.columns);
    const Expr panel = plan::fresh_variable(ceiling_divide(extent_of(columns), tile_.columns()));
    valid_columns_ = minimum(tile_.columns(), extent_of(columns) - panel * tile_.columns());
    if (!columns.constant())
      substitute(stage_, {{number_of(columns), panel * tile_.columns() + column_}});
    outer_ = stage_.variables;
    std::erase_if(outer_,
                  [&](const Expr& variable) { return variable == row_ || variable == columns; });
    outer_.push_back(panel);
    const std::vector<Scalar>& factors = stage_.reduction->term->operands;
    left_ = plan::as_rounded(factors[0], builder.plan()).value_or(plan::Rounded());
    right_ = plan::as_encoded(factors[1], builder.plan()).value_or(plan::Encoded());
    const bool takes_whole_bytes =
        find_dot_product(target.features, ElementType::int32, ElementType::int8,
                         ElementType::uint8) != nullptr;
    digit_bits_ = takes_whole_bytes ? right_.bits : std::min(right_.bits, 4);
  }

  void emit() {
    const Expr rows = extent_of(row_);
    totals_ = builder_.reserve(ElementType::float32, upper_bound(rows) * tile_.columns());
    builder_.loops(outer_, [&] {
      builder_.loop(builder_.integer(0), builder_.index(rows / tile_.rows), [&](Value tile) {
        emit_tile(builder_.multiply(tile, builder_.integer(tile_.rows)), tile_.rows);
      });
      if (rows % tile_.rows != 0) {
        builder_.loop(builder_.index(rows / tile_.rows * tile_.rows), builder_.index(rows),
                      [&](Value row) { emit_tile(row, 1); });
      }
      emit_epilogue();
    });
  }

 private:
  void bind_row(Value first, int row) {
    builder_.bind(row_, builder_.add(first, builder_.integer(row)));
  }

  Lanes bind_vector(int vector) {
    builder_.bind(column_, builder_.integer(int64_t{vector} * tile_.lanes));
    return {column_, tile_.lanes};
  }

  Value total_at(const Expr& column) {
    return builder_.offset(totals_, builder_.index(row_ * tile_.columns() + column));
  }

  Value address_of(const Scalar& load) { return builder_.address(load->buffer, load->indices[0]); }

  Value dot_product(Value sums, Value word, Value words) {
    return builder_.append({.opcode = loop::Opcode::dot_product,
                            .type = builder_.type_of(sums),
                            .operands = {sums, word, words}});
  }

  /// The totals stay in memory, which leaves the registers to the sums of one block.
  void emit_tile(Value first, int height) {
    for (int row = 0; row < height; ++row) {
      bind_row(first, row);
      builder_.store(total_at(0), builder_.literal({ElementType::float32, 0},
                                                   static_cast<int>(tile_.columns())));
    }
    builder_.loops({&block_, 1}, [&] {
      for (digit_ = 0; digit_ < right_.bits; digit_ += digit_bits_)
        add_block(first, height, sum_block(first, height));
    });
  }

  /// By row, then by vector.
  std::vector<Value> sum_block(Value first, int height) {
    const Value zero = sums_in_halves_ ? builder_.literal({ElementType::int16, 0}, 2 * tile_.lanes)
                                       : builder_.literal({ElementType::int32, 0}, tile_.lanes);
    std::vector<Value> sums(static_cast<size_t>(height) * tile_.vectors);
    for (Value& sum : sums) sum = builder_.variable(zero);
    const int fields = plan::kWordBits / right_.bits;
    const auto add_word = [&](Value start) {
      builder_.bind(within_, start);
      std::vector<Value> words;
      for (int vector = 0; vector < tile_.vectors; ++vector)
        words.push_back(builder_.evaluate({right_.word}, bind_vector(vector))[0]);
      for (int field = 0; field < fields; field += kBytesInWord) {
        std::vector<Value> codes;
        for (const Value word : words) codes.push_back(four_codes(word, field));
        builder_.bind(within_, builder_.add(start, builder_.integer(field)));
        for (int row = 0; row < height; ++row) {
          bind_row(first, row);
          const Value bytes = builder_.load(address_of(left_.code), kBytesInWord);
          for (int vector = 0; vector < tile_.vectors; ++vector) {
            const Value sum = sums[(row * tile_.vectors) + vector];
            builder_.write(sum, dot_product(builder_.read(sum), bytes, codes[vector]));
          }
        }
      }
    };
    for (int64_t start = 0; start < extent_of(within_).offset(); start += fields)
      add_word(builder_.integer(start));
    for (Value& sum : sums) sum = builder_.read(sum);
    return sums;
  }

  Value four_codes(Value word, int field) {
    constexpr uint32_t kEachByte = 0x01010101;
    const auto shift = static_cast<double>(plan::shift_of(field, right_.bits).offset() + digit_);
    const Value shifted =
        builder_.apply(Operation::shift_right, {word, builder_.like(word, shift)});
    return builder_.apply(Operation::bitwise_and,
                          {shifted, builder_.like(word, kEachByte * ((1U << digit_bits_) - 1))});
  }

  /// The zero point is taken off afterwards, times the sum of the block's activations.
  void add_block(Value first, int height, const std::vector<Value>& sums) {
    builder_.bind(within_, builder_.integer(0));
    for (int vector = 0; vector < tile_.vectors; ++vector) {
      const std::vector<Value> weights =
          builder_.evaluate({right_.zero, right_.scale}, bind_vector(vector));
      for (int row = 0; row < height; ++row) {
        bind_row(first, row);
        Value sum = sums[(row * tile_.vectors) + vector];
        if (sums_in_halves_) {
          sum = dot_product(builder_.literal({ElementType::int32, 0}, tile_.lanes),
                            builder_.literal(Literal::from_integer(ElementType::int16, 1), 2), sum);
        }
        const Value scales = address_of(left_.scale);
        const Value activations =
            builder_.load(builder_.offset(scales, builder_.index(extent_of(block_))), 1);
        sum = builder_.cast(sum, ElementType::float32);
        const Value steps =
            digit_ != 0 ? builder_.multiply(sum, builder_.like(sum, 1 << digit_))
                        : builder_.apply(
                              Operation::multiply_add,
                              {builder_.apply(Operation::negate, {weights[0]}), activations, sum});
        const Value scale = builder_.multiply(weights[1], builder_.load(scales, 1));
        const Value place = total_at(int64_t{vector} * tile_.lanes);
        builder_.store(place, builder_.apply(Operation::multiply_add,
                                             {steps, scale, builder_.load(place, tile_.lanes)}));
      }
    }
  }

  void emit_epilogue() {
    Stage epilogue;
    const Expr column = plan::fresh_variable(valid_columns_);
    epilogue.variables = plan::without_constants({row_, column});
    epilogue.stores = stage_.stores;
    substitute(epilogue, {{number_of(column_), column}});
    emit_elementwise(builder_, epilogue, column, target_, [&](const Lanes& lanes) {
      return builder_.load(total_at(column), lanes.count,
                           lanes.count > tile_.lanes ? lanes.mask : kNoValue);
    });
  }

  KernelBuilder& builder_;
  const CpuTarget& target_;
  Stage stage_;
  RegisterTile tile_;
  bool sums_in_halves_;
  Expr block_;
  Expr within_;
  Expr column_;
  Expr row_;
  Expr valid_columns_;
  std::vector<Expr> outer_;
  plan::Rounded left_;
  plan::Encoded right_;
  /// A whole byte would saturate, or count as negative, on some targets. Those take a block twice,
  /// for the digits that start at the bit `digit_`.
  int digit_bits_ = 0;
  int digit_ = 0;
  Value totals_ = kNoValue;
};

}  // namespace

void emit_code_product(KernelBuilder& builder, Stage stage, const Product& product,
                       const CpuTarget& target) {
  CodeProductEmitter(builder, std::move(stage), product, target).emit();
}

}  // namespace sessile::cpu
