#include "backend/isa/compiler/select/step.h"

namespace sessile::isa {

std::optional<int64_t> Place::width(const Buffer& memory) const {
  const auto is_by_rows = [&](const Run& run) { return run.stride % memory.row_bytes() == 0; };
  if (memory.dimensions.size() != 2 || runs.empty() || runs.back().stride != 1 ||
      offset + runs.back().count >= memory.row_bytes() ||
      !std::all_of(runs.begin(), runs.end() - 1, is_by_rows))
    return std::nullopt;
  return runs.back().count;
}

std::optional<Place> Place::repeated(int64_t count, bool is_across, const Buffer& memory) const {
  Place result{buffer, offset, {}, is_across ? rows : rows * count};
  Runs all = runs;
  if (is_across) {
    if (offset + width(memory).value_or(memory.row_bytes()) * count > memory.row_bytes())
      return std::nullopt;
    all.back().count *= count;
  } else {
    all.insert(all.begin(), {count, rows * memory.row_bytes()});
  }
  for (const Run& run : all) append(result.runs, run);
  return result.rows > memory.dimensions[0] ? std::nullopt : std::optional(result);
}

}  // namespace sessile::isa
