#pragma once

#include "backend/gpu/gpu_cases.h"
#include "driver/pipeline.h"

namespace sessile::testing {

/// They print the stage that SESSILE_TEST_PRINT names.
driver::Options test_options(const std::string& target);

/// The most elements in any buffer of the workspace, at typical sizes.
int64_t largest_workspace(const runtime::Program& program);
/// As the report has them, for fixed sizes.
double reported_flops(const runtime::Program& program);
/// Of the weights that runs read.
int64_t weight_bytes(const runtime::Program& program);

/// Compares every run of the case with the interpreter.
void expect_agreement(const Case& tested, const runtime::Executor& executor);

}  // namespace sessile::testing
