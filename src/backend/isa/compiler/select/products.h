#pragma once

#include "backend/isa/compiler/select/repertoire.h"

namespace sessile::isa {

/// Puts each contraction in the form that a matrix unit can read. A window's padding becomes a
/// tensor of its own, under a plain view. A product of dequantised bytes becomes one of the bytes
/// themselves, with a signedness that instructions have, and is corrected and scaled afterwards.
/// Where buffers hold narrower codes, their scales are applied afterwards too, block by block.
graph::Graph expose_products(const graph::Graph& graph, const Repertoire& repertoire);

}  // namespace sessile::isa
