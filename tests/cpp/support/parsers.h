#pragma once

#include <string_view>

namespace sessile::testing {

/// Gives the bytes to the parser that a folder of tests/fuzz/corpus is named after. False if it
/// refuses them with `Error`. Any other failure is a bug.
bool parse(std::string_view parser, std::string_view bytes);

}  // namespace sessile::testing
