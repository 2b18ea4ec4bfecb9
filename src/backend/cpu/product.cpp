#include "backend/cpu/product.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/elementwise.h"
#include "backend/cpu/left_operand.h"
#include "backend/cpu/tiling.h"
#include "loop/long_sums.h"
#include "plan/analysis/access.h"

namespace sessile::cpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;
using plan::Stage;

/// A costlier epilogue runs as a loop over stored sums, rather than once for each register.
constexpr int kCostliestEpilogueInRegisters = 10;
constexpr int64_t kLongestUnrolledDepth = 4;
constexpr int kCacheLine = 64;
/// With fewer multiply-adds than this for each row's pointer, finding the pointers shows.
constexpr int64_t kShortInnerLoop = 48;

/// How many terms an accumulator takes in a row. Pauses would show in the depths that layers have.
int64_t most_terms(const Expr& depth) { return depth.interval().upper <= 16384 ? 2048 : 512; }

class ProductEmitter {
 public:
  ProductEmitter(KernelBuilder& builder, Stage stage, const Product& product,
                 const CpuTarget& target)
      : builder_(builder),
        target_(target),
        product_(product),
        stage_(std::move(stage)),
        tile_(product.tile),
        type_(stage_.reduction->term->type) {
    const plan::Contraction whole = plan::as_contraction(stage_).value_or(product.contraction);
    row_ = flatten_variables(stage_, flattenable_suffix({&stage_, 1}, whole.rows));
    tile_ = with_rows(tile_, extent_of(row_).constant() ? extent_of(row_) : product.rows,
                      stage_.schedule, hardware_of(target));
    tiles_ = ceiling_divide(extent_of(row_), tile_.rows);
    cut_into_panels(flatten_variables(stage_, whole.columns));
    if (takes_words()) count_words();
    cut_into_blocks();
    const std::vector<Scalar>& factors = stage_.reduction->term->operands;
    const bool is_swapped = depends_on(factors[0], column_);
    left_ = factors[is_swapped ? 1 : 0];
    right_ = factors[is_swapped ? 0 : 1];
    stored_right_ = plan::without_widening(right_);
    if (takes_words()) left_ = Scalar(plan::without_widening(left_));
    segments_ = segments_of(left_, reduced().back());
    if (!takes_words() && segments_.size() == 1 && reduced().size() > 1 &&
        plan::typical_count({reduced().back()}) * tile_.vectors <= kShortInnerLoop) {
      interior_ = interior_of(left_, row_, tile_.rows, reduced());
    }
  }

  void emit() {
    RowPointers pointers(builder_, segments_, tile_.lanes, elements_per_step());
    if (!has_epilogue_in_registers())
      sums_ = builder_.reserve(type_, (upper_bound(tiles_) * tile_.rows + 1) * tile_.columns());
    if (loop::is_long_sum(*stage_.reduction, most_terms(product_.depth)))
      totals_ = builder_.reserve(type_, 3 * tile_.rows * tile_.columns());
    builder_.loops(outer_, [&] {
      builder_.loops(std::array{block_}, [&] {
        if (product_.packs_in_task) pack_panel();
        emit_tiles(pointers);
      });
      if (sums_ != kNoValue) for_whole_and_last_panel([&] { emit_epilogue_loop(); });
    });
  }

 private:
  const std::vector<Expr>& reduced() const { return stage_.reduction->variables; }
  const plan::Buffer& buffer_of(const Scalar& load) const {
    return builder_.buffer_of(load->buffer);
  }
  bool is_packed() const {
    return stored_right_->kind == ScalarKind::load && buffer_of(stored_right_).panel_width != 0;
  }
  /// The inner loop then runs through the codes of one word.
  bool decodes_in_registers() const { return product_.is_encoded && !product_.packs_in_task; }

  int elements_per_step() const { return product_.elements_per_step; }
  bool takes_words() const { return elements_per_step() > 1; }

  void count_words() {
    Expr& inner = stage_.reduction->variables.back();
    const int number = number_of(inner);
    inner = plan::fresh_variable(extent_of(inner) / elements_per_step());
    substitute(stage_, {{number, inner * elements_per_step()}});
  }

  void cut_into_panels(const Expr& columns) {
    const Expr panel = plan::fresh_variable(ceiling_divide(extent_of(columns), tile_.columns()));
    // The variable spans the padding too, and `valid_columns_` says where that starts.
    column_ = plan::fresh_variable(tile_.columns());
    valid_columns_ = minimum(tile_.columns(), extent_of(columns) - panel * tile_.columns());
    substitute(stage_, {{number_of(columns), panel * tile_.columns() + column_}});
    outer_ = stage_.variables;
    std::erase_if(outer_,
                  [&](const Expr& variable) { return variable == row_ || variable == columns; });
    outer_.push_back(panel);
  }

  /// Keeps the part of a panel that the rows reuse well within the second-level cache.
  void cut_into_blocks() {
    constexpr int64_t kShallowestBlock = 64;
    const int64_t fitting = target_.level2_bytes / 4 / (tile_.columns() * size_of(type_));
    const int64_t depth = estimate(product_.depth) / elements_per_step();
    const int64_t most =
        stage_.schedule.choose("block_depth", std::min(fitting, depth), kShallowestBlock, depth);
    const Expr whole = reduced().front();
    if (depth <= most || estimate(tiles_) <= 1 ||
        segments_of(stage_.reduction->term, whole).size() > 1)
      return;
    const int64_t extent = std::max<int64_t>(estimate(extent_of(whole)), 1);
    const int64_t size = even_size(extent, std::max<int64_t>(most * extent / depth, 1));
    // An empty sum has a block too, which gives its zeros.
    block_ = plan::fresh_variable(maximum(ceiling_divide(extent_of(whole), size), 1));
    const Expr inner = plan::fresh_variable(size == 1 && extent_of(whole).constant()
                                                ? 1
                                                : minimum(size, extent_of(whole) - block_ * size));
    stage_.reduction->variables.front() = inner;
    substitute(stage_, {{number_of(whole), block_ * size + inner}});
  }

  bool has_epilogue_in_registers() const {
    // Rows past the end repeat the last one, which an update cannot bear.
    return block_.constant() &&
           plan::count_instructions(stored_values(stage_)) <= kCostliestEpilogueInRegisters &&
           std::ranges::all_of(stage_.stores, [&](const plan::Store& store) {
             return is_contiguous(store.coordinates[0], column_) &&
                    is_contiguous(store.value, column_) && !reads_of(stage_).contains(store.buffer);
           });
  }

  /// Copies the panel to scratch, where all of the task's rows then read it.
  void pack_panel() {
    Stage copy;
    copy.variables = reduced();
    copy.variables.push_back(column_);
    Shape shape;
    for (const Expr& variable : copy.variables) shape.push_back(upper_bound(extent_of(variable)));
    const Expr position = flatten(copy.variables, shape);
    copy.variables = plan::without_constants(std::move(copy.variables));
    const plan::BufferId panel = builder_.temporary(type_, element_count(shape), tile_.columns());
    copy.stores = {{panel,
                    {position},
                    plan::make_choice({valid_columns_ - 1 - column_}, right_,
                                      plan::make_literal({type_, 0}))}};
    emit_elementwise(builder_, copy, column_, target_);
    right_ = stored_right_ = plan::make_load(type_, panel, {position});
  }

  /// Rows past the end repeat the last one, and so store the same values to the same place.
  void bind_row(Value first, int row) {
    Value value = builder_.add(first, builder_.integer(row));
    const auto last_row = ((extent_of(row_) - 1) % tile_.rows).constant();
    if (!are_tiles_whole_ && row > (height_ == tile_.rows ? last_row.value_or(0) : 0))
      value = builder_.apply(Operation::minimum, {value, builder_.index(extent_of(row_) - 1)});
    builder_.bind(row_, value);
  }

  Lanes bind_vector(int vector) {
    const int64_t start = int64_t{vector} * tile_.lanes;
    builder_.bind(column_, builder_.integer(start));
    if (is_nonnegative(valid_columns_ - start - tile_.lanes)) return {column_, tile_.lanes};
    return {column_, tile_.lanes,
            builder_.first_lanes(builder_.index(valid_columns_ - start), tile_.lanes)};
  }

  Value stored_sum(Value row, Value column) {
    return builder_.offset(
        builder_.offset(sums_, builder_.multiply(row, builder_.integer(tile_.columns()))), column);
  }

  void for_each_register(const std::function<void(int row, int vector, Value accumulator)>& body) {
    for (int row = 0; row < std::ssize(accumulators_) / tile_.vectors; ++row) {
      for (int vector = 0; vector < tile_.vectors; ++vector)
        body(row, vector, accumulators_[(row * tile_.vectors) + vector]);
    }
  }

  /// Whole tiles find their rows without checking for the end, which shows in a shallow product.
  /// And an open number of rows may be one token. In both cases the rest gets tiles half as tall.
  void emit_tiles(RowPointers& pointers) {
    constexpr int64_t kShallow = 64;
    constexpr int64_t kManyTiles = 8;
    const Expr rows = extent_of(row_);
    const bool is_shallow =
        product_.depth.interval().upper <= kShallow && estimate(tiles_) >= kManyTiles;
    const bool has_short_tiles = (is_shallow || !product_.rows.constant()) && tile_.rows >= 4 &&
                                 reduced().size() == 1 && rows % tile_.rows != 0;
    const auto tiles = [&](const Expr& first, const Expr& count, int height, bool are_whole) {
      height_ = height;
      are_tiles_whole_ = are_whole;
      builder_.loop(builder_.integer(0), builder_.index(count), [&](Value tile) {
        const Value offset = builder_.multiply(tile, builder_.integer(height));
        tile_number_ = builder_.add(builder_.index(first / tile_.rows), tile);
        emit_tile(builder_.add(builder_.index(first), offset), pointers);
      });
    };
    passes_ = product_.rows.constant() ? estimate(tiles_) : upper_bound(tiles_);
    if (!has_short_tiles) return tiles(0, tiles_, tile_.rows, false);
    const int half = (tile_.rows + 1) / 2;
    const Expr most = upper_bound(rows);
    if (!product_.rows.constant())
      passes_ = most / tile_.rows + ceiling_divide(most % tile_.rows, half);
    tiles(0, rows / tile_.rows, tile_.rows, true);
    const Expr first = rows / tile_.rows * tile_.rows;
    const Expr rest = rows % tile_.rows;
    const auto halves = [&] { tiles(first, ceiling_divide(rest, half), half, false); };
    if (is_shallow) return halves();
    // One row streams its panel, as fast as memory allows only if little lies between the loads.
    builder_.branch(builder_.holds({product_.rows - 2}), halves, [&] {
      passes_ = 1;
      ways_ = count_ways();
      tiles(first, rest, 1, true);
      ways_ = 1;
    });
  }

  /// Into how many sums one row divides its terms, so that no step waits for the one before.
  int count_ways() const {
    constexpr int kSumsInFlight = 8;
    const int ways = std::clamp(kSumsInFlight / tile_.vectors, 1, 4);
    return segments_.size() == 1 && extent_of(reduced().back()) % ways == 0 ? ways : 1;
  }

  void join_ways() {
    for (size_t position = tile_.vectors; position < accumulators_.size(); ++position) {
      const Value sum = accumulators_[position % tile_.vectors];
      builder_.write(sum, builder_.add(builder_.read(sum), builder_.read(accumulators_[position])));
    }
    accumulators_.resize(tile_.vectors);
  }

  void emit_tile(Value first, RowPointers& pointers) {
    accumulators_.assign(static_cast<size_t>(height_) * ways_ * tile_.vectors, kNoValue);
    for (Value& accumulator : accumulators_) {
      accumulator =
          builder_.variable(builder_.literal(identity_of(Operation::add, type_), tile_.lanes));
    }
    const auto place_of = [&](int row, int vector) {
      return stored_sum(builder_.add(first, builder_.integer(row)),
                        builder_.integer(int64_t{vector} * tile_.lanes));
    };
    if (totals_ != kNoValue) {
      has_totals_ = builder_.variable(builder_.literal({ElementType::boolean, 0}));
      blocks_.emplace(builder_, most_terms(product_.depth), [this] { move_to_totals(); });
    }
    bind_row(first, 0);
    builder_.branch(
        builder_.holds(interior_ ? interior_->guard : Guard{-1}), [&] { sum_interior(); },
        [&] {
          // Or else the rows' coordinates would be worked out before the branch.
          const Value at_border = interior_ ? builder_.read(builder_.variable(first)) : first;
          outer_loops([&] {
            for (const Segment& segment : segments_) sum_segment(at_border, segment, pointers);
          });
        });
    const auto add_stored = [&](Value condition, const std::function<Value(int, int)>& place) {
      builder_.branch(condition, [&] {
        for_each_register([&](int row, int vector, Value accumulator) {
          const Value stored = builder_.load(place(row, vector), tile_.lanes);
          builder_.write(accumulator, builder_.add(stored, builder_.read(accumulator)));
        });
      });
    };
    if (totals_ != kNoValue) {
      add_stored(builder_.read(has_totals_), [&](int row, int vector) {
        return total_at(builder_.integer((row * tile_.vectors) + vector), kSum);
      });
    }
    if (ways_ > 1) join_ways();
    add_stored(builder_.holds({block_ - 1}), place_of);
    if (sums_ == kNoValue) {
      for_whole_and_last_panel([&] { emit_epilogue_in_registers(first); });
      return;
    }
    for_each_register([&](int row, int vector, Value accumulator) {
      builder_.store(place_of(row, vector), builder_.read(accumulator));
    });
  }

  enum TotalPart : uint8_t { kTerm, kSum, kResidual };

  Value total_at(Value accumulator, TotalPart part) {
    const Value first = builder_.multiply(accumulator, builder_.integer(int64_t{3} * tile_.lanes));
    return builder_.offset(totals_, builder_.add(first, builder_.integer(part * tile_.lanes)));
  }

  /// Through memory, so that the code is one short loop.
  void move_to_totals() {
    const Value zero = builder_.literal(identity_of(Operation::add, type_), tile_.lanes);
    for_each_register([&](int row, int vector, Value accumulator) {
      builder_.store(total_at(builder_.integer((row * tile_.vectors) + vector), kTerm),
                     builder_.read(accumulator));
      builder_.write(accumulator, zero);
    });
    const Value has_totals = builder_.read(has_totals_);
    builder_.loop(builder_.integer(0), builder_.integer(std::ssize(accumulators_)), [&](Value at) {
      const auto load = [&](TotalPart part) {
        return builder_.load(total_at(at, part), tile_.lanes);
      };
      const auto [sum, residual] =
          loop::add_compensated(builder_,
                                {builder_.select(has_totals, load(kSum), zero),
                                 builder_.select(has_totals, load(kResidual), zero)},
                                load(kTerm));
      builder_.store(total_at(at, kSum), sum);
      builder_.store(total_at(at, kResidual), residual);
    });
    builder_.write(has_totals_, builder_.literal({ElementType::boolean, 1}));
  }

  int64_t longest_inner_loop() const {
    return std::max<int64_t>(extent_of(reduced().back()).interval().upper, 1);
  }
  bool has_long_inner_loop() const { return longest_inner_loop() > most_terms(product_.depth); }

  void outer_loops(const std::function<void()>& body) {
    const auto variables = std::span(reduced()).first(reduced().size() - 1);
    if (blocks_ && !has_long_inner_loop()) {
      blocks_->loops(variables, longest_inner_loop(), body);
    } else {
      builder_.loops(variables, body);
    }
  }

  void inner_loop(const Expr& variable, bool may_unroll, const std::function<void()>& body) {
    const int64_t extent = extent_of(variable).constant().value_or(INT64_MAX);
    if (blocks_ && has_long_inner_loop()) {
      blocks_->loops({&variable, 1}, 1, body);
    } else if (!decodes_in_registers() && (extent > kLongestUnrolledDepth || !may_unroll)) {
      builder_.loops({&variable, 1}, body);
    } else {
      for (int64_t position = 0; position < extent; ++position) {
        builder_.bind(variable, builder_.integer(position));
        body();
      }
    }
  }

  void sum_interior() {
    const Interior& interior = *interior_;  // NOLINT(bugprone-unchecked-optional-access)
    // Unrolled taps that overlap would share their loads, and run out of registers holding them.
    const int64_t along = plan::typical_stride(interior.value->indices[0], reduced().back());
    const int64_t across =
        std::max<int64_t>(plan::typical_stride(interior.value->indices[0], interior.member), 1);
    const bool overlaps = along < across * tile_.rows &&
                          along * (plan::typical_count({reduced().back()}) - 1) >= across;
    outer_loops([&] {
      inner_loop(reduced().back(), !overlaps, [&] {
        step([&](int row) {
          builder_.bind(interior.member, builder_.integer(row));
          return builder_.evaluate({interior.value})[0];
        });
      });
    });
  }

  void sum_segment(Value first, const Segment& segment, RowPointers& pointers) {
    std::vector<Value> rows;
    for (int row = 0; segment.stride && row < height_; ++row) {
      bind_row(first, row);
      rows.push_back(pointers.find(segment));
    }
    const auto left_element = [&](int row) {
      if (segment.stride) {
        return builder_.load(
            builder_.offset(rows[row], builder_.index(segment.variable * *segment.stride)),
            elements_per_step());
      }
      bind_row(first, row);
      return builder_.evaluate({segment.value})[0];
    };
    const Expr group =
        ways_ == 1 ? segment.variable : plan::fresh_variable(extent_of(segment.variable) / ways_);
    inner_loop(group, true, [&] {
      for (int way = 0; way < ways_; ++way) {
        builder_.bind(segment.variable, builder_.index(group * ways_ + way));
        if (segment.variable != reduced().back())
          builder_.bind(reduced().back(), builder_.index(segment.variable + segment.begin));
        step(left_element, way);
      }
    });
  }

  /// One value of the reduction's variables, for the whole tile.
  void step(const std::function<Value(int row)>& left_element, int way = 0) {
    std::vector<Value> vectors;
    for (int vector = 0; vector < tile_.vectors; ++vector) {
      Lanes lanes = bind_vector(vector);
      if (is_packed() || product_.is_encoded) lanes.mask = kNoValue;
      vectors.push_back(takes_words() ? right_words() : builder_.evaluate({right_}, lanes)[0]);
    }
    prefetch_right(tile_number_);
    prefetch_left(tile_number_);
    Value element = kNoValue;
    for_each_register([&](int row, int vector, Value accumulator) {
      if (row / height_ != way) return;
      if (vector == 0) element = left_element(row % height_);
      builder_.write(accumulator,
                     multiply_add(element, vectors[vector], builder_.read(accumulator)));
    });
  }

  /// Weights of one byte are widened to go with a left operand of two.
  Value right_words() {
    const Value words =
        builder_.load(builder_.address(stored_right_->buffer, stored_right_->indices[0]),
                      elements_per_step() * tile_.lanes);
    return left_->type == ElementType::int16 ? builder_.cast(words, ElementType::int16) : words;
  }

  Value multiply_add(Value element, Value vector, Value sum) {
    if (!takes_words()) {
      return is_float(type_) ? builder_.apply(Operation::multiply_add, {element, vector, sum})
                             : builder_.add(builder_.multiply(element, vector), sum);
    }
    loop::Instruction instruction;
    instruction.opcode = loop::Opcode::dot_product;
    instruction.type = builder_.type_of(sum);
    instruction.operands = {sum, element, vector};
    return builder_.append(std::move(instruction));
  }

  int64_t bytes_of(const Scalar& load) const {
    return estimate(element_count(buffer_of(load).shape)) * size_of(load->type);
  }

  /// The block that follows this one in the packed operand is fetched evenly over all row tiles, so
  /// that memory works while the core multiplies.
  void prefetch_right(Value tile) {
    if (!is_packed() || product_.packs_in_task ||
        bytes_of(stored_right_) <= target_.level2_bytes / 8 || passes_ == 1 ||
        buffer_of(stored_right_).storage == plan::Storage::local)
      return;
    const std::vector<Expr> variables = plan::without_constants(reduced());
    Substitution start = {{number_of(column_), 0}};
    for (const Expr& variable : variables) start[number_of(variable)] = 0;
    const Expr depth = element_count(extents_of(variables));
    const int64_t width = tile_.columns() * elements_per_step();
    const Value next = builder_.address(
        stored_right_->buffer, substitute(stored_right_->indices[0], start) + depth * width);
    const Expr pace = ceiling_divide(width, passes_);
    const Value first =
        builder_.offset(next, builder_.multiply(tile, builder_.index(depth * pace)));
    builder_.prefetch(
        builder_.offset(first, builder_.index(flatten(variables, extents_of(variables)) * pace)),
        2);
  }

  bool is_open_input(const Scalar& load) const {
    const plan::Buffer& buffer = buffer_of(load);
    return buffer.storage == plan::Storage::input && !element_count(buffer.shape).constant();
  }

  /// Short rows from memory come in bursts that the hardware does not foresee, so each tile fetches
  /// its counterpart in the next task.
  void prefetch_left(Value tile) {
    if (left_->kind != ScalarKind::load || reduced().size() != 1 || !block_.constant() ||
        !(exceeds_caches(buffer_of(left_), target_) || is_open_input(left_)))
      return;
    const Expr& inner = reduced().back();
    const Expr& position = left_->indices[0];
    if (row_.constant() || stride_of(position, inner) != 1 ||
        stride_of(position, row_) != extent_of(inner))
      return;
    const Expr start = substitute(
        position, {{number_of(row_), upper_bound(extent_of(row_))}, {number_of(inner), 0}});
    const Value first =
        builder_.offset(builder_.address(left_->buffer, start),
                        builder_.multiply(tile, builder_.index(extent_of(inner) * tile_.rows)));
    builder_.prefetch(builder_.offset(first, builder_.index(inner * tile_.rows)), 2);
  }

  /// Where masks are slow, only the last panel has them, and they are constants if its width is.
  void for_whole_and_last_panel(const std::function<void()>& body) {
    if (target_.has_cheap_masks || valid_columns_.constant() || !has_ragged_panel()) return body();
    const Expr valid = valid_columns_;
    const Expr rest = product_.columns % tile_.columns();
    const auto with = [&](const Expr& columns) {
      valid_columns_ = columns;
      body();
    };
    builder_.branch(
        builder_.holds({valid - tile_.columns()}), [&] { with(tile_.columns()); },
        [&] { with(rest.constant() && rest != 0 ? rest : valid); });
    valid_columns_ = valid;
  }

  bool has_ragged_panel() const { return !is_nonnegative(valid_columns_ - tile_.columns()); }

  /// Stores can pass the caches only in whole lines.
  int vectors_per_store() const {
    const int vectors = kCacheLine / (tile_.lanes * size_of(type_));
    const bool is_streamed = std::ranges::any_of(stage_.stores, [&](const plan::Store& store) {
      return exceeds_caches(builder_.buffer_of(store.buffer), target_);
    });
    return is_streamed && vectors == 2 && tile_.vectors % 2 == 0 && !has_ragged_panel() ? 2 : 1;
  }

  void emit_epilogue_in_registers(Value first) {
    // What all rows share, such as a bias, is loaded once for each vector.
    std::vector<Scalar> shared = unguarded_leaves(stored_values(stage_));
    std::erase_if(shared, [&](const Scalar& leaf) {
      return leaf->kind != ScalarKind::load || depends_on(leaf, row_);
    });
    std::vector<KernelBuilder::Known> known(tile_.vectors);
    const int together = vectors_per_store();
    for_each_register([&](int row, int vector, Value accumulator) {
      if (vector % together != 0 || is_nonnegative(vector * tile_.lanes - valid_columns_)) return;
      bind_row(first, row);
      Lanes lanes = bind_vector(vector);
      Value sum = builder_.read(accumulator);
      if (together == 2) {
        std::vector<int> all(lanes.count *= 2);
        std::iota(all.begin(), all.end(), 0);
        sum = builder_.shuffle(
            sum, builder_.read(accumulators_[(row * tile_.vectors) + vector + 1]), all);
      }
      if (row == 0) {
        for (const Scalar& leaf : shared)
          known[vector][leaf.get()] = builder_.evaluate({leaf}, lanes)[0];
      }
      builder_.run_stores(stage_.stores, lanes, sum, known[vector]);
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
      return builder_.load(stored_sum(row, builder_.index(column)), lanes.count,
                           lanes.count > tile_.lanes ? lanes.mask : kNoValue);
    });
  }

  KernelBuilder& builder_;
  const CpuTarget& target_;
  const Product& product_;
  Stage stage_;
  RegisterTile tile_;
  ElementType type_;
  std::vector<Expr> outer_;  ///< Batches, then panels.
  Expr block_;
  Expr row_;
  Expr tiles_;
  // Of the tile that is being emitted.
  int height_ = 0;
  int ways_ = 1;
  bool are_tiles_whole_ = false;
  Value tile_number_ = kNoValue;
  /// How many tiles read each panel.
  Expr passes_;
  Expr column_;
  Expr valid_columns_;
  Scalar left_;
  Scalar right_;
  Scalar stored_right_;  ///< Before it is widened.
  std::vector<Segment> segments_;
  std::optional<Interior> interior_;
  std::vector<Value> accumulators_;
  /// Where tiles leave their sums between blocks, and for an epilogue that runs as a loop.
  Value sums_ = kNoValue;
  /// For a long sum: a vector of each `TotalPart` for each accumulator, and whether they are set.
  Value totals_ = kNoValue;
  Value has_totals_ = kNoValue;
  std::optional<loop::Blocks> blocks_;
};

}  // namespace

void emit_product(KernelBuilder& builder, Stage stage, const Product& product,
                  const CpuTarget& target) {
  ProductEmitter(builder, std::move(stage), product, target).emit();
}

}  // namespace sessile::cpu
