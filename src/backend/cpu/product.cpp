#include "backend/cpu/product.h"

#include <algorithm>

#include "backend/cpu/elementwise.h"
#include "backend/cpu/tiling.h"
#include "plan/access.h"

namespace sessile::cpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;
using plan::Stage;

/// A costlier epilogue runs as a loop over stored sums, rather than once for each register.
constexpr int kCostliestEpilogueInRegisters = 10;
constexpr int64_t kLongestUnrolledDepth = 4;

class ProductEmitter {
 public:
  ProductEmitter(KernelBuilder& builder, Stage stage, const Product& product, const CpuTarget& target)
      : builder_(builder), target_(target), stage_(std::move(stage)), tile_(product.tile) {
    type_ = stage_.reduction->term->type;
    const plan::Contraction whole = *plan::as_contraction(stage_);
    const std::vector<Expr> rows = flattenable_suffix({&stage_, 1}, whole.rows);
    row_ = flatten_variables(stage_, rows);
    tile_ = with_rows(tile_, extent_of(row_).constant() ? extent_of(row_) : product.rows, target);
    cut_into_panels(flatten_variables(stage_, whole.columns));
    cut_into_blocks(product);
    const auto factors = *plan::factors_of(stage_);
    const bool is_swapped = depends_on(factors[0], column_);
    left_ = factors[is_swapped ? 1 : 0];
    right_ = factors[is_swapped ? 0 : 1];
    left_stride_ = pointer_stride(left_, inner_);
    const int64_t bytes = estimate(product.columns * product.depth) * size_of(type_);
    prefetches_ = is_packed_ && bytes > target.level2_bytes / 8 && estimate(product.rows) > tile_.rows;
  }

  void emit() {
    if (left_stride_) fill_padding();
    const Expr tiles = ceiling_divide(extent_of(row_), tile_.rows);
    if (!block_.constant() || cost_of(stored_values(stage_)) > kCostliestEpilogueInRegisters ||
        !has_contiguous_epilogue()) {
      sums_ = builder_.reserve(type_, upper_bound(tiles) *
                                          (tile_.rows * tile_.columns()));
    }
    builder_.loops(outer_, [&] {
      builder_.loops(std::array{block_}, [&] {
        builder_.loop(builder_.integer(0), builder_.index(tiles), [&](Value tile) { emit_tile(tile); });
      });
      if (sums_ != kNoValue) emit_epilogue_loop();
    });
  }

 private:
  void cut_into_panels(const Expr& columns) {
    const Scalar right = plan::as_contraction(stage_)->right;
    const Expr panel = plan::fresh_variable(ceiling_divide(extent_of(columns), tile_.columns()));
    // The variable spans the padding too, and `valid_columns_` says where that starts.
    column_ = plan::fresh_variable(tile_.columns());
    valid_columns_ = minimum(tile_.columns(), extent_of(columns) - panel * tile_.columns());
    const Substitution digits = {{number_of(columns), panel * tile_.columns() + column_}};
    is_packed_ = right->kind == ScalarKind::load && builder_.plan().buffers[right->buffer].is_padded;
    substitute(stage_, digits);
    outer_ = stage_.variables;
    std::erase_if(outer_, [&](const Expr& variable) { return variable == row_ || variable == columns; });
    outer_.push_back(panel);
  }

  /// Keeps the part of a panel that the rows reuse well within the second-level cache.
  void cut_into_blocks(const Product& product) {
    std::vector<Expr>& variables = stage_.reduction->variables;
    const int64_t most = target_.level2_bytes / 4 / (tile_.columns() * size_of(type_));
    const int64_t depth = estimate(product.depth);
    if (depth > most && estimate(extent_of(row_)) > tile_.rows) {
      const Expr whole = variables.front();
      const int64_t extent = estimate(extent_of(whole));
      const Tile cut = cut_variable(whole, even_size(extent, std::max<int64_t>(most / (depth / extent), 1)));
      block_ = cut.outer;
      variables.front() = cut.inner;
      substitute(stage_, {{number_of(whole), cut.value}});
    }
    inner_ = variables.back();
  }

  bool has_contiguous_epilogue() const {
    return std::ranges::all_of(stage_.stores, [&](const plan::Store& store) {
      return is_contiguous(store.coordinates[0], column_) && is_contiguous(store.value, column_);
    });
  }

  /// A row that falls into padding points here instead.
  void fill_padding() {
    plan::visit({left_}, [&](const Scalar& node) {
      if (node->kind != ScalarKind::literal) return;
      const Value pointer = builder_.reserve(type_, upper_bound(extent_of(inner_)) * *left_stride_ + 1);
      padding_[node.get()] = pointer;
      const Expr position = plan::fresh_variable(upper_bound(extent_of(inner_)));
      if (*left_stride_ == 1 && !position.constant()) {
        vector_loop(builder_, position, tile_.lanes, false, [&](const Lanes& lanes) {
          builder_.store(builder_.offset(pointer, builder_.index(position)), builder_.literal(node->literal, lanes.count), lanes.mask);
        });
        return;
      }
      builder_.loops(std::array{position}, [&] {
        builder_.store(builder_.offset(pointer, builder_.index(position * *left_stride_)), builder_.literal(node->literal));
      });
    });
  }

  Value row_pointer(const Scalar& node) {
    if (node->kind == ScalarKind::literal) return padding_.at(node.get());
    if (node->kind == ScalarKind::load) return builder_.address(node->buffer, node->indices[0]);
    const Value condition = builder_.holds(node->indices);
    const Value inside = row_pointer(node->operands[0]);
    return builder_.select(condition, inside, row_pointer(node->operands[1]));
  }

  /// Rows past the end repeat the last one, and so store the same values to the same place.
  void bind_row(Value tile, int row) {
    Value value = builder_.add(builder_.multiply(tile, builder_.integer(tile_.rows)), builder_.integer(row));
    const auto last_rows = ((extent_of(row_) - 1) % tile_.rows).constant();
    if (!last_rows || row > *last_rows) value = builder_.apply(Operation::minimum, {value, builder_.index(extent_of(row_) - 1)});
    builder_.bind(row_, value);
  }

  Lanes bind_vector(int vector) {
    const int64_t start = int64_t{vector} * tile_.lanes;
    builder_.bind(column_, builder_.integer(start));
    if (is_nonnegative(valid_columns_ - start - tile_.lanes)) return {column_, tile_.lanes};
    return {column_, tile_.lanes, builder_.first_lanes(builder_.index(valid_columns_ - start), tile_.lanes)};
  }

  Value stored_sum(Value row, Value column) {
    return builder_.offset(builder_.offset(sums_, builder_.multiply(row, builder_.integer(tile_.columns()))), column);
  }

  void for_each_register(const std::function<void(int row, int vector, Value accumulator)>& body) {
    for (int row = 0; row < tile_.rows; ++row) {
      for (int vector = 0; vector < tile_.vectors; ++vector) body(row, vector, accumulators_[(row * tile_.vectors) + vector]);
    }
  }

  void emit_tile(Value tile) {
    accumulators_.assign(static_cast<size_t>(tile_.rows) * tile_.vectors, kNoValue);
    for (Value& accumulator : accumulators_) {
      accumulator = builder_.variable(builder_.literal(identity_of(Operation::add, type_), tile_.lanes));
    }
    const auto place_of = [&](int row, int vector) {
      const Value first = builder_.multiply(tile, builder_.integer(tile_.rows));
      return stored_sum(builder_.add(first, builder_.integer(row)), builder_.integer(int64_t{vector} * tile_.lanes));
    };
    builder_.branch(builder_.holds({block_ - 1}), [&] {
      for_each_register([&](int row, int vector, Value accumulator) {
        builder_.write(accumulator, builder_.load(place_of(row, vector), tile_.lanes));
      });
    });
    const std::vector<Expr>& variables = stage_.reduction->variables;
    builder_.loops(std::span(variables).first(variables.size() - 1), [&] { emit_inner_loop(tile); });
    if (sums_ == kNoValue) {
      emit_epilogue_in_registers(tile);
      return;
    }
    for_each_register([&](int row, int vector, Value accumulator) {
      builder_.store(place_of(row, vector), builder_.read(accumulator));
    });
  }

  void emit_inner_loop(Value tile) {
    std::vector<Value> pointers;
    builder_.bind(inner_, builder_.integer(0));
    for (int row = 0; left_stride_ && row < tile_.rows; ++row) {
      bind_row(tile, row);
      pointers.push_back(row_pointer(left_));
    }
    const auto step = [&](Value position) {
      builder_.bind(inner_, position);
      std::vector<Value> vectors;
      for (int vector = 0; vector < tile_.vectors; ++vector) {
        Lanes lanes = bind_vector(vector);
        if (is_packed_) lanes.mask = kNoValue;
        vectors.push_back(builder_.evaluate({right_}, lanes)[0]);
      }
      if (prefetches_) prefetch_next_block(tile);
      Value element = kNoValue;
      for_each_register([&](int row, int vector, Value accumulator) {
        if (vector == 0 && left_stride_) {
          element = builder_.load(builder_.offset(pointers[row], builder_.index(inner_ * *left_stride_)), 1);
        } else if (vector == 0) {
          bind_row(tile, row);
          element = builder_.evaluate({left_})[0];
        }
        const Value sum = builder_.read(accumulator);
        builder_.write(accumulator, is_float(type_)
                                        ? builder_.apply(Operation::multiply_add, {element, vectors[vector], sum})
                                        : builder_.add(builder_.multiply(element, vectors[vector]), sum));
      });
    };
    const int64_t extent = extent_of(inner_).constant().value_or(INT64_MAX);
    if (extent > kLongestUnrolledDepth) {
      builder_.loop(builder_.integer(0), builder_.index(extent_of(inner_)), step);
      return;
    }
    for (int64_t position = 0; position < extent; ++position) step(builder_.integer(position));
  }

  /// The block that follows this one in the packed operand is fetched evenly over all row tiles, so
  /// that memory works while the core multiplies.
  void prefetch_next_block(Value tile) {
    const std::vector<Expr> variables = plan::without_constants(stage_.reduction->variables);
    Substitution start = {{number_of(column_), 0}};
    for (const Expr& variable : variables) start[number_of(variable)] = 0;
    const Expr depth = element_count(extents_of(variables));
    const Value next = builder_.address(right_->buffer, substitute(right_->indices[0], start) + depth * tile_.columns());
    const int64_t tiles = std::max<int64_t>(estimate(ceiling_divide(extent_of(row_), tile_.rows)), 1);
    const int64_t pace = (tile_.columns() + tiles - 1) / tiles;
    const Value first = builder_.offset(next, builder_.multiply(tile, builder_.index(depth * pace)));
    const Value place = builder_.offset(first, builder_.index(flatten(variables, extents_of(variables)) * pace));
    builder_.prefetch(place, 2);
  }

  void emit_epilogue_in_registers(Value tile) {
    // What all rows share, such as a bias, is loaded once for each vector.
    std::vector<Scalar> shared = unguarded_leaves(stored_values(stage_));
    std::erase_if(shared, [&](const Scalar& leaf) { return leaf->kind != ScalarKind::load || depends_on(leaf, row_); });
    std::vector<KernelBuilder::Known> known(tile_.vectors);
    for_each_register([&](int row, int vector, Value accumulator) {
      bind_row(tile, row);
      const Lanes lanes = bind_vector(vector);
      if (row == 0) {
        for (const Scalar& leaf : shared) known[vector][leaf.get()] = builder_.evaluate({leaf}, lanes)[0];
      }
      builder_.run_stores(stage_.stores, lanes, builder_.read(accumulator), known[vector]);
    });
  }

  void emit_epilogue_loop() {
    Stage epilogue;
    const Expr column = plan::fresh_variable(valid_columns_);
    epilogue.variables = plan::without_constants({row_, column});
    epilogue.stores = stage_.stores;
    substitute(epilogue, {{number_of(column_), column}});
    emit_elementwise(builder_, epilogue, column, target_, [&](const Lanes& lanes) {
      const Value row = builder_.index(row_);
      return builder_.load(stored_sum(row, builder_.index(column)), lanes.count, lanes.count > tile_.lanes ? lanes.mask : kNoValue);
    });
  }

  KernelBuilder& builder_;
  const CpuTarget& target_;
  Stage stage_;
  RegisterTile tile_;
  ElementType type_;
  std::vector<Expr> outer_;  ///< Batches, then panels.
  Expr block_;
  Expr row_;
  Expr column_;
  Expr valid_columns_;
  Expr inner_;
  Scalar left_;
  Scalar right_;
  std::optional<Expr> left_stride_;
  bool is_packed_ = false;
  bool prefetches_ = false;
  std::map<const plan::ScalarNode*, Value> padding_;
  std::vector<Value> accumulators_;
  /// Where tiles leave their sums between blocks, and for an epilogue that runs as a loop.
  Value sums_ = kNoValue;
};

}  // namespace

void emit_product(KernelBuilder& builder, Stage stage, const Product& product, const CpuTarget& target) {
  ProductEmitter(builder, std::move(stage), product, target).emit();
}

}  // namespace sessile::cpu
