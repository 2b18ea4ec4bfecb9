#include "plan/cost/sizes.h"

#include <random>
#include <set>
#include <unordered_set>

#include "base/hash.h"

namespace sessile::plan {
namespace {

constexpr size_t kSamples = 96;
constexpr double kLargestBatch = 8192;
/// Of the other sizes, in multiples of their typical ones.
constexpr double kSmallestScale = 1.0 / 32;
constexpr double kLargestScale = 1 << 16;
constexpr double kLargestScaleInBatch = 8;
constexpr double kMostElements = 1 << 26;

double value_at(const Expr& size, const Sizes::Sample& sample) {
  return static_cast<double>(estimate(size, [&](const AtomNode& symbol) -> std::optional<int64_t> {
    const auto found = sample.find(symbol.number);
    return found == sample.end() ? std::nullopt : std::optional(found->second);
  }));
}

class Sampler {
 public:
  explicit Sampler(const Plan& plan) {
    std::unordered_set<uint64_t> seen;
    for (const Buffer& buffer : plan.buffers) {
      uint64_t hash = 0;
      for (const Expr& size : buffer.shape) hash = mix(hash, size.hash());
      const auto is_open = [](const Expr& size) { return !size.constant(); };
      if (std::ranges::none_of(buffer.shape, is_open) || !seen.insert(hash).second) continue;
      shapes_.push_back(&buffer.shape);
      for (const Expr& size : buffer.shape) {
        visit_atoms(size, [&](const Atom& atom) {
          if (atom->kind == AtomKind::symbol) symbols_.emplace(atom->number, atom);
        });
      }
    }
    for (const BufferId input : plan.inputs) {
      const Shape& shape = plan.buffers[input].shape;
      for (const Expr& size : shape) {
        if (const AtomNode* symbol = runtime::as_symbol(size))
          owners_.emplace(symbol->number, input);
      }
      const AtomNode* first = shape.size() > 1 ? shape[0].atom() : nullptr;
      if (first != nullptr && first->kind == AtomKind::symbol &&
          first->typical == Expr::kTypicalSize)
        batches_.insert(first->number);
    }
    if (!plan.donations.empty()) find_steps(plan);
  }

  std::vector<Sizes::Sample> run() {
    if (symbols_.empty()) return {{}};
    std::vector<Sizes::Sample> samples;
    for (size_t attempt = 0; attempt < 8 * kSamples && samples.size() < kSamples; ++attempt) {
      if (Sizes::Sample sample = draw(); is_plausible(sample)) samples.push_back(std::move(sample));
    }
    if (samples.empty()) samples.emplace_back();
    return samples;
  }

 private:
  /// A model that keeps state mostly takes one step. Its first input tells of how many positions.
  void find_steps(const Plan& plan) {
    const auto first = std::ranges::find_if(plan.inputs, [&](BufferId input) {
      return std::ranges::count(plan.donations, input, &Donation::input) == 0;
    });
    if (first == plan.inputs.end()) return;
    for (const Expr& size : plan.buffers[*first].shape) {
      if (const AtomNode* symbol = runtime::as_symbol(size)) steps_.insert(symbol->number);
    }
  }

  /// The standard fixes what its engines give, but not its distributions.
  double fraction() { return static_cast<double>(random_() >> 11) * 0x1p-53; }
  double between(double low, double high) { return low * std::pow(high / low, fraction()); }

  /// The sides of one input, such as an image, grow together. A cache and the tokens that are added
  /// to it need not.
  Sizes::Sample draw() {
    const double batch = fraction() < 0.4 ? 1 : between(1, kLargestBatch);
    const bool are_related = fraction() < 0.5;
    const bool is_step = !steps_.empty() && fraction() < 0.4;
    // What comes in large batches is small.
    const double largest = batches_.empty() || batch == 1 ? kLargestScale : kLargestScaleInBatch;
    std::map<int, double> scales;
    Sizes::Sample sample;
    for (const auto& [number, symbol] : symbols_) {
      const auto owner = owners_.find(number);
      const int group = owner == owners_.end() ? -1 - number : owner->second;
      const double scale =
          scales.try_emplace(are_related ? 0 : group, between(kSmallestScale, largest))
              .first->second;
      double size = scale * between(0.7, 1.4) * static_cast<double>(symbol->typical);
      if (batches_.contains(number)) size = batch;
      if (is_step && steps_.contains(number)) size = 1;
      sample[number] = std::clamp(std::max<int64_t>(std::llround(size), 1), symbol->interval.lower,
                                  symbol->interval.upper);
    }
    return sample;
  }

  bool is_plausible(const Sizes::Sample& sample) const {
    return std::ranges::all_of(shapes_, [&](const Shape* shape) {
      double elements = 1;
      for (const Expr& size : *shape) elements *= value_at(size, sample);
      return elements >= 0 && elements <= kMostElements;
    });
  }

  std::vector<const Shape*> shapes_;
  std::map<int, Atom> symbols_;
  /// For a symbol, the first input that has it.
  std::map<int, BufferId> owners_;
  std::set<int> batches_;
  std::set<int> steps_;
  std::mt19937_64 random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
};

}  // namespace

Sizes Sizes::likely_for(const Plan& plan) { return Sizes(Sampler(plan).run()); }

Figures Sizes::of(const Expr& size) const {
  if (const auto value = size.constant()) return static_cast<double>(*value);
  const auto [entry, is_new] = known_.try_emplace(size);
  if (is_new) {
    std::vector<double> values;
    values.reserve(samples_.size());
    for (const Sample& sample : samples_) values.push_back(std::max(value_at(size, sample), 0.0));
    entry->second = Figures(std::move(values));
  }
  return entry->second;
}

Figures Sizes::product_of(std::span<const Expr> sizes) const {
  Figures product = 1;
  for (const Expr& size : sizes) product = product * of(size);
  return product;
}

}  // namespace sessile::plan
