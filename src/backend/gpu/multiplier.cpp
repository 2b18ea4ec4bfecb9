#include "backend/gpu/multiplier.h"

#include <algorithm>
#include <array>

namespace sessile::gpu {
namespace {

using loop::Opcode;

constexpr int kMatrixDepth = 16;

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

  void visit_sums(const Visitor& visitor) override {
    for (size_t sum = 0; sum < sums_.size(); ++sum) {
      visitor(rows_[sum / columns_.size()], columns_[sum % columns_.size()],
              builder.read(sums_[sum]));
    }
  }

 private:
  /// How many elements one read of shared memory gives.
  static constexpr int kRun = 4;

  ElementType sum_type() const {
    return is_narrow_float(left.type) ? ElementType::float32 : left.type;
  }

  static int run_of(const TileLayout& layout, int count) {
    return layout.follows_depth ? 1 : std::min(count, kRun);
  }

  /// The rows or columns of one of `threads` threads, in runs that it can read at once.
  static std::vector<Expr> lines_of(const TileLayout& layout, const Expr& thread, int threads) {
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

/// Visits the sums of 16 rows. Both matrix instructions deal them to a warp's threads in pairs.
void visit_fragments(BlockBuilder& builder, Value variable, const Multiplier::Visitor& visitor,
                     const Expr& row, const Expr& column) {
  const Expr lane = builder.thread() % kWarpSize;
  const Value values = builder.read(variable);
  for (int pair = 0; pair < builder.type_of(values).lanes / 2; ++pair) {
    visitor(row + lane / 4 + pair % 2 * 8, column + pair / 2 * 8 + lane % 4 * 2,
            builder.shuffle(values, values, {2 * pair, 2 * pair + 1}));
  }
}

class WarpMultiplier : public Multiplier, Context {
 public:
  explicit WarpMultiplier(const Context& context)
      : Context(context), across_(tiling.part_columns / 8) {
    const Expr warp = builder.thread() / kWarpSize;
    row_ = warp / (tiling.columns / tiling.part_columns) * tiling.part_rows;
    column_ = warp % (tiling.columns / tiling.part_columns) * tiling.part_columns;
    const Value zero = builder.literal(Literal{ElementType::float32, 0}, 4);
    for (int sum = 0; sum < tiling.part_rows / 16 * across_; ++sum)
      sums_.push_back(builder.variable(zero));
  }

  void multiply(Value left_tile, Value right_tile) override {
    const Expr quarter = builder.thread() % kWarpSize / 8;
    for (int start = 0; start < tiling.depth; start += kMatrixDepth) {
      std::vector<Value> rights;
      for (int column = 0; column < tiling.part_columns; column += 16) {
        const Value both =
            fetch(right, right_tile, column_ + column + quarter / 2 * 8, start + quarter % 2 * 8);
        rights.push_back(builder.shuffle(both, both, {0, 1}));
        rights.push_back(builder.shuffle(both, both, {2, 3}));
      }
      for (int row = 0; row < tiling.part_rows / 16; ++row) {
        const Value lefts =
            fetch(left, left_tile, row_ + row * 16 + quarter % 2 * 8, start + quarter / 2 * 8);
        for (int column = 0; column < across_; ++column) {
          builder.emit(Opcode::warp_product, {sums_[row * across_ + column], lefts, rights[column]},
                       static_cast<int>(left.type));
        }
      }
    }
  }

  void visit_sums(const Visitor& visitor) override {
    for (int sum = 0; sum < std::ssize(sums_); ++sum) {
      visit_fragments(builder, sums_[sum], visitor, row_ + sum / across_ * 16,
                      column_ + sum % across_ * 8);
    }
  }

 private:
  /// Each quarter of the warp names the corner of one 8 by 8 matrix.
  Value fetch(const TileLayout& layout, Value tile, const Expr& side, const Expr& depth) {
    const Expr line = builder.thread() % 8;
    const Value position = layout.follows_depth ? layout.position(builder, side + line, depth)
                                                : layout.position(builder, side, depth + line);
    return builder.emit(Opcode::load_matrices, {builder.offset(tile, position)},
                        layout.follows_depth ? 0 : 1, {ElementType::uint32, 4});
  }

  int across_;
  Expr row_;
  Expr column_;
  std::vector<Value> sums_;
};

class GroupMultiplier : public Multiplier, Context {
 public:
  explicit GroupMultiplier(const Context& context)
      : Context(context),
        sums_(builder.variable(
            builder.literal(Literal{ElementType::float32, 0}, tiling.columns / 2))) {}

  void multiply(Value left_tile, Value right_tile) override {
    const Expr row = builder.thread() / (4 * kWarpSize) * tiling.part_rows;
    const Value rows = builder.offset(left_tile, left.position(builder, row, 0));
    builder.emit(Opcode::group_product, {sums_, rows, right_tile},
                 (left.follows_depth ? 0 : 1) + (right.follows_depth ? 0 : 2));
  }

  void catch_up() override { builder.emit(Opcode::await_products, {sums_}, tiling.lag()); }
  void finish() override { builder.emit(Opcode::await_products, {sums_}, 0); }

  void visit_sums(const Visitor& visitor) override {
    visit_fragments(builder, sums_, visitor, builder.thread() / kWarpSize * 16, 0);
  }

 private:
  Value sums_;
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
