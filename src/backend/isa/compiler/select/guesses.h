#pragma once

// The size of an instruction's result leaves the length of a reduction open, and any constant in
// its semantics. They are guessed from the nodes near the goal, and matching confirms a guess.

#include <map>
#include <set>
#include <vector>

#include "backend/isa/compiler/select/repertoire.h"

namespace sessile::isa {

class Guesser {
 public:
  Guesser(const Terms& terms, const Repertoire& repertoire)
      : terms_(terms), repertoire_(repertoire) {}

  /// Values for `Usage::input_sizes` and `Usage::settings` with which the instruction might compute
  /// the resolved element.
  const std::vector<Values>& guesses(const Usage& usage, const Element& element);

 private:
  struct Hints {
    std::set<int64_t> sizes;
    std::set<int64_t> settings;
    /// The numbers of terms of reductions, and of their axes.
    std::set<int64_t> terms;
    std::set<int64_t> axes;
  };

  Hints hints_for(const Element& element) const;
  /// Each of `all` with each candidate for each variable, as far as the constraints allow.
  void branch(const Usage& usage, const std::vector<int>& variables,
              const std::set<int64_t>& candidates, Variables unknown,
              std::vector<Values>& all) const;

  const Terms& terms_;
  const Repertoire& repertoire_;
  std::map<std::tuple<const Usage*, NodeId, Element::Role, int64_t, ElementType, uint64_t>,
           std::vector<Values>>
      guesses_;
};

}  // namespace sessile::isa
