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

std::optional<Place> Place::widened(int64_t bytes, const Buffer& memory) const {
  if (!width(memory) || offset + bytes > memory.row_bytes()) return std::nullopt;
  Place result{buffer, offset, {}, rows};
  for (const Run& run : runs) append(result.runs, &run == &runs.back() ? Run{bytes, 1} : run);
  return result;
}

std::optional<Place> Place::repeated(int64_t count, bool is_across, const Buffer& memory) const {
  if (is_across) return widened(width(memory).value_or(0) * count, memory);
  if (rows * count > memory.dimensions[0]) return std::nullopt;
  Place result{buffer, offset, {}, rows * count};
  append(result.runs, {count, rows * memory.row_bytes()});
  for (const Run& run : runs) append(result.runs, run);
  return result;
}

}  // namespace sessile::isa
