#include "runtime/entropy.h"

#include <random>

#include "base/hash.h"
#include "index/draws.h"

namespace sessile::runtime {
namespace {

thread_local std::optional<uint64_t> state;

}  // namespace

void seed_draws(std::optional<uint64_t> seed) { state = seed; }

// Without a seed nothing is kept, so that forked processes differ too.
int64_t next_unseeded_draw() {
  if (state) return static_cast<int64_t>(mix((*state)++, 1) % kDrawRange.upper);
  thread_local std::random_device entropy;
  return std::uniform_int_distribution<int64_t>(0, kDrawRange.upper)(entropy);
}

}  // namespace sessile::runtime
