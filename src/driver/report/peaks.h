#pragma once

namespace sessile::driver {

/// The most that this machine's CPU can do in a second.
struct Peaks {
  double flops = 0;  ///< In float32 multiply-adds, each counted as two.
  double bytes = 0;  ///< Read from main memory.
};

/// Times two small generated kernels, for some tenths of a second in all.
Peaks measure_peaks(int threads);

}  // namespace sessile::driver
