#pragma once

#include "frontend/onnx/call.h"

namespace sessile::onnx {

bool is_random(std::string_view type);

/// What the scope's random numbers follow from in this run.
Value random_key(Scope& scope, bool is_seeded);
/// Another key for each trip.
Value key_for_trip(const Value& key, const Value& trip);

}  // namespace sessile::onnx
