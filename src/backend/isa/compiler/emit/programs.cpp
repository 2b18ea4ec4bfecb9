// From drafts to programs that the simulator can run.

#include <algorithm>

#include "backend/isa/compiler/emit/emission.h"
#include "backend/isa/simulator.h"
#include "base/error.h"

namespace sessile::isa {
namespace {

using Kind = Formula::Kind;

class Finisher {
 public:
  explicit Finisher(const Description& description) : description_(description) {}

  Block finish(const Drafts& drafts) {
    Block block;
    const Draft* previous = nullptr;
    for (const Draft& draft : drafts) {
      const bool is_else = previous != nullptr && previous->kind == Draft::Kind::if_zero &&
                           draft.kind == Draft::Kind::if_not_zero &&
                           previous->subject == draft.subject;
      if (is_else) {
        std::get<Branch>(block.back().kind).else_block = finish(draft.body);
      } else {
        block.push_back(finish(draft));
      }
      previous = &draft;
    }
    return block;
  }

 private:
  Statement finish(const Draft& draft) {
    if (draft.kind == Draft::Kind::probe) return {Probe{draft.instruction}};
    if (draft.kind == Draft::Kind::call) {
      Call call{draft.instruction};
      for (const Expr& tag : draft.tags) call.tags.push_back(formula(tag));
      for (const auto& value : std::span(draft.values).subspan(description_.register_count()))
        call.attributes.push_back(formula(*value));
      return {call};
    }
    if (draft.kind != Draft::Kind::loop) {
      const Kind test = draft.kind == Draft::Kind::if_zero ? Kind::equal : Kind::not_equal;
      return {Branch{{test, formula(draft.subject), 0}, finish(draft.body)}};
    }
    Loop loop{0, formula(draft.trips)};
    enclosing_.push_back(number_of(draft.subject));
    loop.body = finish(draft.body);
    enclosing_.pop_back();
    return {std::move(loop)};
  }

  Formula formula(const AtomNode& atom) const {
    if (atom.kind == AtomKind::variable) {
      const auto found = std::ranges::find(enclosing_, atom.number);
      ensure(found != enclosing_.end(), "a call depends on a loop that is not around it");
      return Formula::variable(static_cast<int>(found - enclosing_.begin()));
    }
    if (atom.kind == AtomKind::minimum || atom.kind == AtomKind::maximum) {
      return {atom.kind == AtomKind::minimum ? Kind::minimum : Kind::maximum, formula(atom.left),
              formula(atom.right)};
    }
    // C must get no negative dividend.
    const int64_t divisor = atom.right.offset();
    const int64_t lift =
        (std::max<int64_t>(-atom.left.interval().lower, 0) + divisor - 1) / divisor;
    const Formula dividend = formula(atom.left + lift * divisor);
    if (atom.kind == AtomKind::modulo) return {Kind::modulo, dividend, divisor};
    const Formula quotient(Kind::divide, dividend, divisor);
    return lift == 0 ? quotient : Formula(Kind::subtract, quotient, lift);
  }

  Formula formula(const Expr& expression) const {
    std::optional<Formula> sum;
    if (expression.offset() != 0) sum = expression.offset();
    for (const Term& term : expression.terms()) {
      const int64_t factor = sum ? std::abs(term.coefficient) : term.coefficient;
      std::optional<Formula> product;
      if (factor != 1) product = factor;
      for (const Atom& atom : term.factors)
        product = product ? Formula(Kind::multiply, *product, formula(*atom)) : formula(*atom);
      sum = sum ? Formula(term.coefficient < 0 ? Kind::subtract : Kind::add, *sum, *product)
                : product;
    }
    return sum.value_or(0);
  }

  const Description& description_;
  std::vector<int> enclosing_;
};

}  // namespace

Program make_program(Drafts drafts, const Repertoire& repertoire) {
  const Description& description = repertoire.description();
  const Drafts prologue = set_registers(drafts, description, repertoire);
  Finisher finisher(description);
  return {finisher.finish(drafts), finisher.finish(prologue)};
}

Stopwatch make_stopwatch(const Repertoire& repertoire, const graph::Graph& graph) {
  const auto simulator =
      std::make_shared<Simulator>(std::make_shared<Description>(repertoire.description()), nullptr);
  return [simulator, &repertoire, &graph](const Selected& kernel, const Schedule& schedule) {
    std::vector<std::pair<Stored, int64_t>> placed;
    int64_t end = 0;
    const auto address_of = [&](const Stored& stored) {
      for (const auto& [other, address] : placed) {
        if (other == stored) return address;
      }
      const int64_t address = placed.emplace_back(stored, end).second;
      const std::vector<int64_t> shape = stored.shape();
      const int64_t bytes =
          element_count({shape.begin(), shape.end()}).offset() *
          size_of(stored.node < 0 ? stored.literal.type : graph[stored.node].type.element);
      end += (bytes / kTensorAlignment + 1) * kTensorAlignment;
      return address;
    };
    const Program program = make_program(draft_kernel(kernel, schedule, address_of), repertoire);
    return static_cast<double>(simulator->time(program, end).cycles);
  };
}

}  // namespace sessile::isa
