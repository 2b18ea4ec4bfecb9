#pragma once

namespace sessile::runtime {

/// Tells a GPU's copy engine about the matrices of 16-bit elements in one of a kernel's buffers. It
/// copies tiles of them to shared memory, swizzled, with zeros for what lies outside a matrix.
struct TileMap {
  /// A tile has lines of so many elements.
  static constexpr int kTileWidth = 64;
  /// Lines and matrices start at multiples of so many.
  static constexpr int kAlignment = 8;
  /// The places of its sizes among the kernel's scalars, from `first_scalar` on. `kStarts` counts
  /// the multiples of the alignment at which a matrix could start.
  enum Size : unsigned char { kWidth, kLines, kLineStride, kStarts };

  int buffer = 0;
  int first_scalar = 0;
  int tile_lines = 0;
};

}  // namespace sessile::runtime
