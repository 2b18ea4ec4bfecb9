#include "backend/gpu/emit/multiplier.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace sessile::gpu {
namespace {

using loop::Opcode;

struct Context {
  BlockBuilder& builder;
  Tiling tiling;
  TileLayout left;
  TileLayout right;
};

class ScalarMultiplier : public Multiplier, Context {
 public:
  explicit ScalarMultiplier(const Context& context) : Context(context) {
    // A warp is a patch of threads, so that each read of shared memory serves several.
    const int down = tiling.rows / tiling.part_rows;
    const int across = tiling.columns / tiling.part_columns;
    const int wide = std::min(across, 8);
    const Expr lane = builder.thread() % kWarpSize;
    const Expr warp = builder.thread() / kWarpSize;
    rows_ = lines_of(left, warp / (across / wide) * (kWarpSize / wide) + lane / wide, down);
    columns_ = lines_of(right, warp % (across / wide) * wide + lane % wide, across);
    const Value zero = builder.literal(Literal{sum_type(), 0});
    for (size_t sum = 0; sum < rows_.size() * columns_.size(); ++sum)
      sums_.push_back(builder.variable(zero));
  }

  void multiply(Value left_tile, Value right_tile) override {
    const int rounds = tiling.depth / kRun;
    builder.loop(
        builder.integer(0), builder.integer(rounds),
        [&](Value round) {
          const Expr start = builder.variable_for(round, rounds) * kRun;
          const auto lefts = fetch(left, left_tile, rows_, start);
          const auto rights = fetch(right, right_tile, columns_, start);
          std::vector<Value> values;
          for (const Value sum : sums_) values.push_back(builder.read(sum));
          for (int term = 0; term < kRun; ++term) {
            for (size_t sum = 0; sum < sums_.size(); ++sum) {
              values[sum] = builder.apply(Operation::multiply_add,
                                          {lefts[sum / columns_.size()][term],
                                           rights[sum % columns_.size()][term], values[sum]});
            }
          }
          for (size_t sum = 0; sum < sums_.size(); ++sum) builder.write(sums_[sum], values[sum]);
        },
        rounds);
  }

  void multiply_held(const std::vector<Run>& runs, Value right_tile) override {
    const int64_t top = builder.shared_top();
    const Value tile = builder.take_shared(left.type, left.elements(), left.alignment());
    for (const Run& run : runs) {
      builder.store(builder.offset(tile, left.position(builder, run.row, run.column)),
                    builder.cast(run.values, left.type));
    }
    builder.barrier();
    multiply(tile, right_tile);
    builder.release(top);
  }

  std::vector<Run> sums() override {
    std::vector<Run> runs;
    for (size_t sum = 0; sum < sums_.size(); ++sum) {
      runs.push_back({rows_[sum / columns_.size()], columns_[sum % columns_.size()],
                      builder.read(sums_[sum])});
    }
    return runs;
  }

  void replace_sums(const std::vector<Run>& runs) override {
    for (size_t sum = 0; sum < sums_.size(); ++sum) builder.write(sums_[sum], runs[sum].values);
  }

  int row_threads() const override { return tiling.columns / tiling.part_columns; }

 private:
  /// How many elements one read of shared memory gives.
  static constexpr int kRun = 4;

  ElementType sum_type() const { return sum_type_of(left.type); }

  int run_of(const TileLayout& layout, int count) const {
    return layout.follows_depth || tiling.ignores_layouts ? 1 : std::min(count, kRun);
  }

  /// The rows or columns of one of `threads` threads, in runs that it can read at once.
  std::vector<Expr> lines_of(const TileLayout& layout, const Expr& thread, int threads) const {
    const int count = layout.side / threads;
    const int run = run_of(layout, count);
    std::vector<Expr> lines(count);
    for (int line = 0; line < count; ++line)
      lines[line] = (line / run * threads + thread) * run + line % run;
    return lines;
  }

  std::vector<std::array<Value, kRun>> fetch(const TileLayout& layout, Value tile,
                                             const std::vector<Expr>& lines, const Expr& start) {
    const int count = static_cast<int>(lines.size());
    const int across = run_of(layout, count);
    const int along = layout.follows_depth ? kRun : 1;
    std::vector<std::array<Value, kRun>> values(count);
    for (int term = 0; term < kRun; term += along) {
      for (int line = 0; line < count; line += across) {
        const Value run = builder.cast(
            builder.load(builder.offset(tile, layout.position(builder, lines[line], start + term)),
                         across * along),
            sum_type());
        for (int lane = 0; lane < across * along; ++lane) {
          values[line + lane % across][term + lane % along] = builder.shuffle(run, run, {lane});
        }
      }
    }
    return values;
  }

  std::vector<Expr> rows_;
  std::vector<Expr> columns_;
  std::vector<Value> sums_;
};

/// Adds the sums of 16 rows. Both matrix instructions deal them to a warp's threads in pairs.
void add_fragments(BlockBuilder& builder, Value variable, const Expr& row, const Expr& column,
                   std::vector<Run>& runs) {
  const Expr lane = builder.thread() % kWarpSize;
  const Value values = builder.read(variable);
  for (int pair = 0; pair < builder.type_of(values).lanes / 2; ++pair) {
    runs.push_back({row + lane / 4 + pair % 2 * 8, column + pair / 2 * 8 + lane % 4 * 2,
                    builder.shuffle(values, values, {2 * pair, 2 * pair + 1})});
  }
}

/// One instruction takes 32 bytes of terms. For TF32 it expects terms t and t + 4 of a
/// thread, which gives it terms 2t and 2t + 1 of both operands instead: sums lie that way too.
class WarpMultiplier : public Multiplier, Context {
 public:
  explicit WarpMultiplier(const Context& context)
      : Context(context),
        across_(tiling.part_columns / 8),
        terms_(find_instruction(Unit::warp, left.type)->terms),
        is_narrow_(terms_ > 8) {
    const Expr warp = builder.thread() / kWarpSize;
    row_ = warp / (tiling.columns / tiling.part_columns) * tiling.part_rows;
    column_ = warp % (tiling.columns / tiling.part_columns) * tiling.part_columns;
    const Value zero = builder.literal(Literal{sum_type_of(left.type), 0}, 4);
    for (int sum = 0; sum < tiling.part_rows / 16 * across_; ++sum)
      sums_.push_back(builder.variable(zero));
  }

  void multiply(Value left_tile, Value right_tile) override {
    add_products(right_tile, [&](int row, int start) {
      const Expr top = row_ + row;
      if (is_narrow_)
        return matrices(left, left_tile, top + quarter() % 2 * 8,
                        start + quarter() / 2 * (terms_ / 2));
      const Value upper = pair(left, left_tile, top, start);
      return builder.shuffle(upper, pair(left, left_tile, top + 8, start), {0, 2, 1, 3});
    });
  }

  void multiply_held(const std::vector<Run>& runs, Value right_tile) override {
    add_products(right_tile, [&](int row, int start) {
      const Run* first = &runs[(row / 16 * tiling.depth + start) / 4];
      if (!is_narrow_) return builder.shuffle(first[0].values, first[1].values, {0, 2, 1, 3});
      const Value low = joined(first);
      return builder.shuffle(low, joined(first + 2), {0, 1, 2, 3, 4, 5, 6, 7});
    });
  }

  std::vector<Run> sums() override {
    std::vector<Run> runs;
    for (int sum = 0; sum < std::ssize(sums_); ++sum)
      add_fragments(builder, sums_[sum], row_ + sum / across_ * 16, column_ + sum % across_ * 8,
                    runs);
    return runs;
  }

  void replace_sums(const std::vector<Run>& runs) override {
    for (size_t sum = 0; sum < sums_.size(); ++sum)
      builder.write(sums_[sum], joined(&runs[2 * sum]));
  }

  int row_threads() const override { return 4; }

 private:
  Expr quarter() const { return builder.thread() % kWarpSize / 8; }

  Value joined(const Run* two) {
    return builder.shuffle(two[0].values, two[1].values, {0, 1, 2, 3});
  }

  void add_products(Value right_tile, const std::function<Value(int row, int start)>& left_of) {
    for (int start = 0; start < tiling.depth; start += terms_) {
      std::vector<Value> lefts;
      for (int row = 0; row < tiling.part_rows; row += 16) lefts.push_back(left_of(row, start));
      for (int column = 0; column < across_; column += 2) {
        const std::array<Value, 2> rights = fetch_right(right_tile, column_ + 8 * column, start);
        for (size_t product = 0; product < 2 * lefts.size(); ++product) {
          const Value sums = sums_[product / 2 * across_ + column + product % 2];
          builder.emit(Opcode::warp_product, {sums, lefts[product / 2], rights[product % 2]},
                       static_cast<int>(left.type));
        }
      }
    }
  }

  /// The operands of two instructions, which cover 16 columns.
  std::array<Value, 2> fetch_right(Value tile, const Expr& column, int start) {
    if (!is_narrow_)
      return {pair(right, tile, column, start), pair(right, tile, column + 8, start)};
    const Value both =
        matrices(right, tile, column + quarter() / 2 * 8, start + quarter() % 2 * (terms_ / 2));
    return {builder.shuffle(both, both, {0, 1}), builder.shuffle(both, both, {2, 3})};
  }

  /// Each quarter of the warp names the corner of one 8 by 8 matrix.
  Value matrices(const TileLayout& layout, Value tile, const Expr& side, const Expr& depth) {
    const Expr line = builder.thread() % 8;
    const Value position = layout.follows_depth ? layout.position(builder, side + line, depth)
                                                : layout.position(builder, side, depth + line);
    return builder.emit(Opcode::load_matrices, {builder.offset(tile, position)},
                        layout.follows_depth ? 0 : 1, {ElementType::uint32, 4});
  }

  /// This thread's two terms of the 8 by 8 matrix with this corner.
  Value pair(const TileLayout& layout, Value tile, const Expr& side, int depth) {
    const Expr lane = builder.thread() % kWarpSize;
    const auto load = [&](int term, int lanes) {
      const Value position = layout.position(builder, side + lane / 4, depth + lane % 4 * 2 + term);
      return builder.load(builder.offset(tile, position), lanes);
    };
    if (layout.follows_depth) return load(0, 2);
    const Value first = load(0, 1);
    return builder.shuffle(first, load(1, 1), {0, 1});
  }

  int across_;
  int terms_;
  bool is_narrow_;
  Expr row_;
  Expr column_;
  std::vector<Value> sums_;
};

/// One instruction takes 64 rows, all the columns and 16 terms.
class GroupMultiplier : public Multiplier, Context {
 public:
  explicit GroupMultiplier(const Context& context) : Context(context) {
    const Value zero = builder.literal(Literal{ElementType::float32, 0}, tiling.columns / 2);
    for (int row = 0; row < tiling.part_rows; row += kRows) sums_.push_back(builder.variable(zero));
  }

  void multiply(Value left_tile, Value right_tile) override {
    add_products(right_tile, [&](int /*row*/, int /*term*/) { return left_tile; });
  }

  /// Nothing may write registers between the instructions.
  std::vector<Run> held(std::vector<Run> runs) override {
    for (Run& run : runs) {
      run.values = builder.variable(builder.cast(run.values, left.type));
      builder.emit(Opcode::pin, {run.values});
      run.values = builder.read(run.values);
    }
    pin();
    return runs;
  }

  void multiply_held(const std::vector<Run>& runs, Value right_tile) override {
    add_products(right_tile, [&](int row, int term) {
      return joined(std::span(runs).subspan((row / kRows * tiling.depth + term) / 4, 4));
    });
  }

  void await(int pending) override {
    builder.emit(Opcode::await_products, {}, pending);
    if (pending == 0) pin();
  }

  void restart() override { is_fresh_ = true; }

  std::vector<Run> sums() override {
    std::vector<Run> runs;
    for (int part = 0; part < std::ssize(sums_); ++part)
      add_fragments(builder, sums_[part], builder.thread() / kWarpSize * 16 + part * kRows, 0,
                    runs);
    return runs;
  }

  void replace_sums(const std::vector<Run>& runs) override {
    const size_t count = runs.size() / sums_.size();
    for (size_t part = 0; part < sums_.size(); ++part)
      builder.write(sums_[part], joined(std::span(runs).subspan(part * count, count)));
  }

  int row_threads() const override { return 4; }

 private:
  static constexpr int kRows = 64;

  void pin() {
    for (const Value sums : sums_) builder.emit(Opcode::pin, {sums});
  }

  Value joined(std::span<const Run> runs) {
    if (runs.size() == 1) return runs[0].values;
    std::vector<int> lanes(2 * runs.size());
    std::iota(lanes.begin(), lanes.end(), 0);
    const Value first = joined(runs.first(runs.size() / 2));
    return builder.shuffle(first, joined(runs.subspan(runs.size() / 2)), std::move(lanes));
  }

  void add_products(Value right_tile, const std::function<Value(int row, int term)>& left_of) {
    const auto offset = [](const TileLayout& layout, int side, int term) {
      return static_cast<int>(layout.unswizzled(side, term).offset()) * size_of(layout.type);
    };
    const auto panel = [&](const TileLayout& layout) {
      return layout.follows_depth ? 0 : offset(layout, TileLayout::kSwizzledLine, 0);
    };
    const int terms = find_instruction(Unit::group, left.type)->terms;
    builder.emit(Opcode::begin_products);
    for (int term = 0; term < tiling.depth - tiling.empty_terms; term += terms) {
      for (int row = 0; row < tiling.part_rows; row += kRows) {
        builder.emit(Opcode::group_product, {sums_[row / kRows], left_of(row, term), right_tile},
                     static_cast<int>(left.type), {},
                     {is_fresh_ && term == 0 ? 0 : 1, offset(left, row, term), panel(left),
                      offset(right, 0, term), panel(right)});
      }
    }
    builder.emit(Opcode::commit_products);
    is_fresh_ = false;
  }

  std::vector<Value> sums_;
  bool is_fresh_ = false;
};

}  // namespace

std::unique_ptr<Multiplier> make_multiplier(BlockBuilder& builder, const Tiling& tiling,
                                            const TileLayout& left, const TileLayout& right) {
  const Context context{builder, tiling, left, right};
  if (tiling.unit == Unit::scalar) return std::make_unique<ScalarMultiplier>(context);
  if (tiling.unit == Unit::warp) return std::make_unique<WarpMultiplier>(context);
  return std::make_unique<GroupMultiplier>(context);
}

}  // namespace sessile::gpu
