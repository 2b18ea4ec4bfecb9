#pragma once

// From schedules to a program.

#include <functional>
#include <optional>
#include <vector>

#include "backend/isa/compiler/schedule/overlap.h"
#include "backend/isa/program.h"

namespace sessile::isa {

/// A statement whose values can still be compared.
struct Draft {
  enum class Kind : uint8_t { call, loop, if_zero, if_not_zero, probe };

  Kind kind = Kind::call;
  /// Or the number of a probe.
  int instruction = 0;
  /// As `Values`. A register has one only if the call relies on it.
  std::vector<std::optional<Expr>> values;
  std::vector<Expr> tags;
  /// A loop's variable, or what a condition tests.
  Expr subject;
  Expr trips;
  std::vector<Draft> body;
};

using Drafts = std::vector<Draft>;

Drafts draft_kernel(const Selected& kernel, const Schedule& schedule,
                    const std::function<int64_t(const Stored&)>& address_of);

/// Adds the calls that set registers, each as far outside of loops as it can be. Gives those that
/// would bring an unknown machine to the state that the drafts start from.
Drafts set_registers(Drafts& drafts, const Description& description, const Repertoire& repertoire);

Program make_program(Drafts drafts, const Repertoire& repertoire);

/// Runs a kernel alone and without data. It lives no longer than the repertoire.
Stopwatch make_stopwatch(const Repertoire& repertoire, const graph::Graph& graph);

}  // namespace sessile::isa
