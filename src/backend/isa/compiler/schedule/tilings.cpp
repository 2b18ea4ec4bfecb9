#include "backend/isa/compiler/schedule/tilings.h"

#include <algorithm>
#include <bit>

namespace sessile::isa {

std::vector<Tiling> tilings_for(const Repertoire& repertoire, const graph::TensorType& type,
                                size_t extra) {
  std::vector<int> axes;
  for (auto axis = static_cast<int>(type.shape.size()); axis-- > 0;) {
    if (type.shape[axis] != 1) axes.push_back(axis);
  }
  std::vector<Tiling> all;
  std::set<Tiling> seen;
  for (const std::vector<int64_t>& shape : repertoire.tile_shapes(type.element)) {
    const std::function<void(const Tiling&, size_t, size_t)> extend =
        [&](const Tiling& inner, size_t left, size_t spare) {
          if (left == 0) {
            if (seen.insert(inner).second) all.push_back(inner);
            return;
          }
          const int64_t extent = shape[left - 1];
          const auto with = [&](int axis, int64_t size) {
            Tiling tiling = inner;
            tiling.insert(tiling.begin(), {axis, size});
            return tiling;
          };
          for (const int axis : axes) {
            if (std::ranges::count(inner, axis, &Tiling::value_type::first) != 0) continue;
            const int64_t size = type.shape[axis].offset();
            extend(with(axis, std::min(extent, size)), left - 1, spare);
            if (size < extent && repertoire.is_rigid(extent))
              extend(with(axis, extent), left - 1, spare);
          }
          if (spare == 0) return;
          extend(inner, left - 1, spare - 1);
          if (repertoire.is_rigid(extent)) extend(with(-1, extent), left - 1, spare - 1);
        };
    extend({}, shape.size(), shape.size() - std::min(shape.size(), axes.size()) + extra);
  }
  return all;
}

std::optional<Tiling> halved(Tiling tiling, size_t digit, int64_t least) {
  if (digit >= tiling.size() || tiling[digit].second < 2 * least) return std::nullopt;
  tiling[digit].second =
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(tiling[digit].second)) / 2);
  return tiling;
}

}  // namespace sessile::isa
