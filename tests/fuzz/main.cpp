// SESSILE_PARSER names the parser. `make fuzz` runs each in turn.

#include <cstdint>
#include <cstdlib>

#include "support/parsers.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const char* const kParser = std::getenv("SESSILE_PARSER");
  sessile::testing::parse(kParser != nullptr ? kParser : "",
                          {reinterpret_cast<const char*>(data), size});
  return 0;
}
