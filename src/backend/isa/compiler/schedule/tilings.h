#pragma once

#include "backend/isa/compiler/select/selection.h"

namespace sessile::isa {

/// Each way to lay an instruction's result over the node's axes, cut to their sizes or padded.
/// `extra` of its axes may go unused beyond those that must.
std::vector<Tiling> tilings_for(const Repertoire& repertoire, const graph::TensorType& type,
                                size_t extra);

/// With about half the extent in one digit, unless that would be less than `least`.
std::optional<Tiling> halved(Tiling tiling, size_t digit, int64_t least);

}  // namespace sessile::isa
