#pragma once

// A random number is a hash of its position and a key. Keys are 64-bit scalars.

#include "ops/value.h"

namespace sessile::ops {

/// A key that is new each time that it is evaluated. See `index/draws.h`.
Value draw_key(Builder& builder, bool is_seeded);
/// The key at a position of the stream that starts at `key`.
Value derive_key(const Value& position, const Value& key);
Value derive_key(const Value& position, uint64_t key);

Value random_bits(const Shape& shape, const Value& key);
/// Strictly between zero and one: one of 2^23 values in float32, and of 2^52 in float64.
Value random_fractions(const Shape& shape, const Value& key,
                       ElementType type = ElementType::float32);
/// Standard normal numbers, from two independent tensors of fractions.
Value normal_from(const Value& first, const Value& second);

}  // namespace sessile::ops
