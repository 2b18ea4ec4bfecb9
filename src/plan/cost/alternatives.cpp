// Grows a small decision tree over the likely sizes, whose leaves are the alternatives.

#include "plan/cost/alternatives.h"

#include <fmt/format.h>

namespace sessile::plan {
namespace {

constexpr int kDeepest = 2;
/// The share of the time, over all likely sizes, that a test must save. An alternative that is not
/// in use yet also has to repay the time that it takes to compile.
constexpr double kPriceOfTest = 0.005;
constexpr double kPriceOfAlternative = 0.04;
/// Kernels of a few launches' time are not worth telling apart.
constexpr double kNegligibleLaunches = 4;

using Samples = std::vector<size_t>;

class Chooser {
 public:
  Chooser(const std::vector<Figures>& seconds, const std::vector<Expr>& quantities,
          const CostModel& model)
      : quantities_(quantities), sizes_(model.sizes()), conditions_(seconds.size()) {
    Figures best = seconds[0];
    for (const Figures& each : seconds) best = least_of(best, each);
    const Figures scale = best + kNegligibleLaunches * model.hardware().launch_seconds;
    // The share of its time that an alternative loses, which no one sample can dominate.
    for (const Figures& each : seconds) losses_.push_back((each - best) / (each - best + scale));
  }

  std::vector<std::optional<Condition>> run() && {
    Samples all(sizes_.count());
    std::iota(all.begin(), all.end(), 0);
    kept_ = {best_of(totals(all)).alternative};
    grow(all, {}, 0);
    return std::move(conditions_);
  }

 private:
  struct Leaf {
    size_t alternative = 0;
    double loss = 0;
  };

  struct Split {
    const Expr* quantity = nullptr;
    int64_t threshold = 0;
    std::array<Leaf, 2> sides;
    double loss = 0;
  };

  std::vector<double> totals(const Samples& samples) const {
    std::vector<double> sums(losses_.size());
    for (const size_t sample : samples) add(sums, sample, 1);
    return sums;
  }

  void add(std::vector<double>& sums, size_t sample, double sign) const {
    for (size_t each = 0; each < sums.size(); ++each)
      sums[each] += sign * losses_[each][sample] / static_cast<double>(sizes_.count());
  }

  Leaf best_of(const std::vector<double>& sums) const {
    Leaf best{0, INFINITY};
    for (size_t each = 0; each < sums.size(); ++each) {
      const double loss = sums[each] + (kept_.contains(each) ? 0 : kPriceOfAlternative);
      if (loss < best.loss) best = {each, loss};
    }
    return best;
  }

  Split best_split(Samples samples) const {
    Split best{.loss = best_of(totals(samples)).loss};
    for (const Expr& quantity : quantities_) {
      const Figures values = sizes_.of(quantity);
      std::ranges::stable_sort(samples, {}, [&](size_t sample) { return values[sample]; });
      std::vector<double> above = totals(samples);
      std::vector<double> below(above.size());
      for (size_t position = 0; position + 1 < samples.size(); ++position) {
        add(below, samples[position], 1);
        add(above, samples[position], -1);
        const double low = values[samples[position]];
        const double high = values[samples[position + 1]];
        const std::array sides = {best_of(above), best_of(below)};
        const double loss = sides[0].loss + sides[1].loss + kPriceOfTest;
        if (low == high || loss >= best.loss) continue;
        best = {&quantity, static_cast<int64_t>(std::sqrt(low * high)) + 1, sides, loss};
      }
    }
    return best;
  }

  void grow(const Samples& samples, const Condition& path, int depth) {
    const Split split = depth < kDeepest ? best_split(samples) : Split();
    if (split.quantity == nullptr) {
      const size_t alternative = best_of(totals(samples)).alternative;
      kept_.insert(alternative);
      std::optional<Condition>& known = conditions_[alternative];
      known =
          known ? Condition{known->holds + path.holds, known->words + ", or " + path.words} : path;
      return;
    }
    for (const Leaf& side : split.sides) kept_.insert(side.alternative);
    std::array<Samples, 2> parts;
    const Figures values = sizes_.of(*split.quantity);
    for (const size_t sample : samples)
      parts.at(values[sample] < static_cast<double>(split.threshold)).push_back(sample);
    const std::array<Condition, 2> sides = split_at(*split.quantity, split.threshold);
    for (size_t side = 0; side < 2; ++side)
      grow(parts.at(side), both(path, sides.at(side)), depth + 1);
  }

  const std::vector<Expr>& quantities_;
  const Sizes& sizes_;
  std::vector<Figures> losses_;
  std::set<size_t> kept_;
  std::vector<std::optional<Condition>> conditions_;
};

}  // namespace

std::vector<std::optional<Condition>> choose_by_size(const std::vector<Figures>& seconds,
                                                     const std::vector<Expr>& quantities,
                                                     const CostModel& model) {
  return Chooser(seconds, quantities, model).run();
}

void add_alternatives(std::vector<std::vector<Kernel>> sequences,
                      const std::vector<Expr>& quantities, Plan& plan, const CostModel& model) {
  std::vector<Figures> seconds;
  seconds.reserve(sequences.size());
  for (const std::vector<Kernel>& kernels : sequences)
    seconds.push_back(model.seconds(kernels, plan));
  const std::vector conditions = choose_by_size(seconds, quantities, model);
  for (size_t position = 0; position < sequences.size(); ++position) {
    const std::optional<Condition>& condition = conditions[position];
    if (!condition) continue;
    for (Kernel& kernel : sequences[position]) {
      kernel.condition = *condition;
      plan.steps.emplace_back(std::move(kernel));
    }
  }
}

std::array<Condition, 2> split_at(const Expr& quantity, int64_t threshold) {
  const Expr reaches = indicator(quantity - threshold);
  return {{{reaches, fmt::format("{} >= {}", to_string(quantity), threshold)},
           {1 - reaches, fmt::format("{} < {}", to_string(quantity), threshold)}}};
}

Condition both(const Condition& first, const Condition& second) {
  if (first.holds == 1 || second.holds == 1) return first.holds == 1 ? second : first;
  const auto enclosed = [](const std::string& words) {
    return words.find(", or ") == std::string::npos ? words : "(" + words + ")";
  };
  return {first.holds * second.holds, enclosed(first.words) + " and " + enclosed(second.words)};
}

}  // namespace sessile::plan
