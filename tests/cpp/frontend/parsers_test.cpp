// The fuzzers' corpus: valid seeds, and inputs that once made a parser crash or hang.

#include "support/parsers.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

namespace sessile::testing {
namespace {

TEST(Parsers, SeedsAreAcceptedAndNothingCrashes) {
  int count = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(SESSILE_CORPUS_FOLDER)) {
    if (!entry.is_regular_file()) continue;
    std::stringstream bytes;
    bytes << std::ifstream(entry.path()).rdbuf();
    const bool is_accepted = parse(entry.path().parent_path().filename().string(), bytes.str());
    EXPECT_TRUE(is_accepted || !entry.path().filename().string().starts_with("seed"))
        << entry.path();
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace sessile::testing
