#include "plan/cost/model.h"

namespace sessile::plan {
namespace {

/// The share of the shorter of arithmetic and transfers that the longer does not hide.
constexpr double kExposedShare = 0.3;
/// Workers that run at different speeds end this far apart.
constexpr double kStragglingPieces = 0.2;
/// A line is fetched before it is written.
constexpr double kStoreFactor = 1.5;
/// To start and end a register tile, an innermost loop, and the reduction of a vector's lanes.
constexpr double kTileInstructions = 40;
constexpr double kLoopInstructions = 6;
constexpr double kLaneReductionInstructions = 6;
/// A step of a scan waits for the one before.
constexpr double kSequentialInstructions = 8;
/// The rows that a task gives to each panel of a product.
constexpr double kFewestRows = 24;
constexpr double kMostRows = 256;

}  // namespace

class CostModel::Pricer {
 public:
  Pricer(const CostModel& model, const Load& load)
      : model_(model), hardware_(model.hardware_), load_(load) {
    if (!load.shared) return;
    pieces_ = count(*load.shared);
    Figures handed;
    Figures piece_rows = 0;
    Figures tiles = pieces_;
    for (const Load::Part& part : load.parts) {
      for (const Load::Access& access : part.accesses) {
        if (access.role == Load::Role::store && access.is_handed)
          handed = most_of(handed, bytes_of(access) / pieces_);
        if (access.role == Load::Role::right && !access.is_handed)
          reused_bytes_ += bytes_of(access) / count(part.batches);
      }
      if (!part.tile) continue;
      piece_rows = most_of(piece_rows, count(part.batches) * count(part.rows) / pieces_);
      tiles = least_of(tiles, count(part.batches) * parts_of(count(part.rows), part.tile->rows));
    }
    const Figures fitting = static_cast<double>(hardware_.local_bytes) / most_of(handed, 1);
    task_rows_ =
        most_of(piece_rows, least_of(most_of(fitting * piece_rows, kFewestRows), kMostRows));
    task_bytes_ = handed * most_of(task_rows_ / piece_rows, 1);
    pieces_ = tiles;
  }

  Figures seconds() const {
    Figures work;
    for (const Load::Part& part : load_.parts)
      work += overlapped(part.tile ? product(part) : loop_nest(part), transfers(part));
    return model_.launch(work, load_.shared ? pieces_ : pieces_alone(load_.parts[0]));
  }

 private:
  Figures count(std::span<const Expr> extents) const { return model_.sizes_.product_of(extents); }

  Figures bytes_of(const Load::Access& access) const {
    return least_of(count(access.touched), count(access.whole)) * access.element_bytes;
  }

  /// The vectors that cover the extents, along the last of them.
  Figures vectors(std::span<const Expr> extents) const {
    if (extents.empty()) return 1;
    return count(extents.first(extents.size() - 1)) *
           parts_of(count(extents.last(1)), hardware_.lanes);
  }

  Figures pieces_alone(const Load::Part& part) const {
    return count(part.batches) * count(part.rows) *
           (part.has_lanes_in_depth ? count(part.columns) : parts_of(vectors(part.columns), 2));
  }

  Figures product(const Load::Part& part) const {
    const RegisterTile tile = part.tile.value_or(RegisterTile());
    const Figures rows = count(part.rows);
    const Figures columns = count(part.columns);
    Figures longest = 1;
    for (const Expr& extent : part.depth) longest = most_of(longest, model_.sizes_.of(extent));
    const Figures pointers = count(part.depth) / longest * part.term_instructions;
    const Figures around = rows * parts_of(columns, static_cast<double>(tile.columns())) *
                           (pointers + tile.vectors * part.result_instructions);
    return count(part.batches) *
           (model_.product(tile, rows, columns, count(part.depth)) + model_.instructions(around));
  }

  Figures loop_nest(const Load::Part& part) const {
    const double each = part.term_instructions + (part.is_sequential ? kSequentialInstructions : 0);
    const Figures results = vectors(part.columns);
    Figures total = results * part.result_instructions;
    if (part.has_lanes_in_depth) {
      total += count(part.columns) *
               (vectors(part.depth) * each + kLaneReductionInstructions + kLoopInstructions);
    } else {
      total += results * count(part.depth) * each + kLoopInstructions;
    }
    return model_.instructions(count(part.batches) * total);
  }

  /// What a task keeps near costs nothing to read again.
  Figures again(const Figures& bytes, const Figures& footprint) const {
    const auto near = static_cast<double>(hardware_.local_bytes);
    return ramp(footprint, near, 3 * near) * model_.transfer(bytes, footprint);
  }

  Figures transfers(const Load::Part& part) const {
    Figures total;
    for (const Load::Access& access : part.accesses) {
      const Figures bytes =
          bytes_of(access) * (access.role == Load::Role::store ? kStoreFactor : 1);
      if (access.is_handed) {
        total += again(bytes, task_bytes_);
        continue;
      }
      total += access.is_weight
                   ? model_.weight_transfer(bytes)
                   : model_.transfer(bytes, count(access.whole) * access.element_bytes);
      if (part.tile) total += repeats(part, access, bytes);
    }
    return total;
  }

  /// Each block of a product's rows reads the right operand, and each panel the block.
  Figures repeats(const Load::Part& part, const Load::Access& access, const Figures& bytes) const {
    const Figures rows = count(part.rows);
    const Figures batches = count(part.batches);
    if (access.role == Load::Role::left) {
      const auto width = static_cast<double>(part.tile.value_or(RegisterTile()).columns());
      return again(bytes * (parts_of(count(part.columns), width) - 1),
                   bytes / batches / parts_of(rows, task_rows_));
    }
    if (access.role != Load::Role::right) return 0;
    if (!load_.shared) return again(bytes * (parts_of(rows, kMostRows) - 1), bytes / batches);
    const Figures readers = most_of(least_of(pieces_, hardware_.workers) / batches, 1);
    return model_.transfer(bytes * (readers - 1), reused_bytes_) +
           again(bytes * most_of(parts_of(rows, task_rows_) - readers, 0), reused_bytes_);
  }

  const CostModel& model_;
  const Hardware& hardware_;
  const Load& load_;
  /// Of a kernel with several stages.
  Figures pieces_;
  Figures task_rows_ = kMostRows;
  Figures task_bytes_;
  Figures reused_bytes_;
};

CostModel::CostModel(const Hardware& hardware, Sizes sizes, int64_t weight_bytes)
    : hardware_(hardware),
      sizes_(std::move(sizes)),
      weight_bytes_(static_cast<double>(weight_bytes)) {}

CostModel::CostModel(const Hardware& hardware, const Plan& plan)
    : CostModel(hardware, Sizes::likely_for(plan), weight_bytes_of(plan)) {}

Figures CostModel::seconds(const Load& load) const { return Pricer(*this, load).seconds(); }

Figures CostModel::seconds(std::span<const Kernel> kernels, const Plan& plan) const {
  Figures total;
  for (const Kernel& kernel : kernels) total += seconds(load_of(kernel, plan, hardware_));
  return total;
}

double CostModel::seconds(const BlockProduct& product) const {
  constexpr double kResultsInCycle = 8;
  const double blocks = product.batches * std::ceil(product.rows / product.tile_rows) *
                        std::ceil(product.columns / product.tile_columns);
  const double queued = std::ceil(blocks / hardware_.workers);
  const double resident = std::min(
      queued, static_cast<double>(std::min<int64_t>(product.fitting, hardware_.resident_blocks)));
  const double area = product.tile_rows * product.tile_columns;
  const double staged =
      (product.tile_rows + product.tile_columns) * product.tile_depth * product.element_bytes;
  const double step =
      std::max({area * product.tile_depth / (resident < 2 ? product.lone_rate : product.rate),
                hardware_.step_cycles / resident, staged / hardware_.staged_bytes_per_cycle});
  const double cycles = queued * (std::ceil(product.depth / product.tile_depth) * step +
                                  area / kResultsInCycle + hardware_.block_cycles / resident);
  return hardware_.launch_seconds + (cycles * hardware_.cycle_seconds);
}

Figures CostModel::instructions(const Figures& count) const {
  return count * (hardware_.cycle_seconds / 2);
}

Figures CostModel::product(const RegisterTile& tile, const Figures& rows, const Figures& columns,
                           const Figures& depth) const {
  const Figures tiles =
      parts_of(rows, tile.rows) * parts_of(columns, static_cast<double>(tile.columns()));
  return instructions(tiles * (depth * (2 * step_cycles(tile)) + kTileInstructions));
}

Figures CostModel::transfer(const Figures& bytes, const Figures& footprint) const {
  const auto shared = static_cast<double>(hardware_.shared_bytes);
  const Figures missed = ramp(footprint, shared / 2, 2 * shared);
  return bytes * (missed / hardware_.memory_bytes_per_second +
                  (1 - missed) / hardware_.cache_bytes_per_second);
}

Figures CostModel::weight_transfer(const Figures& bytes) const {
  return transfer(bytes, weight_bytes_);
}

Figures CostModel::overlapped(const Figures& arithmetic, const Figures& transfers) {
  return most_of(arithmetic, transfers) + kExposedShare * least_of(arithmetic, transfers);
}

Figures CostModel::launch(const Figures& work, const Figures& pieces) const {
  const Figures slowest = work * (parts_of(pieces, hardware_.workers) + kStragglingPieces) / pieces;
  return least_of(work + hardware_.call_seconds, slowest + hardware_.launch_seconds);
}

}  // namespace sessile::plan
