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
      const AtomNode* first = shape.size() > 1 ? shape[0].atom() : nullptr;
      if (first != nullptr && first->kind == AtomKind::symbol &&
          first->typical == Expr::kTypicalSize)
        batches_.insert(first->number);
    }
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
  /// The standard fixes what its engines give, but not its distributions.
  double fraction() { return static_cast<double>(random_() >> 11) * 0x1p-53; }
  double between(double low, double high) { return low * std::pow(high / low, fraction()); }

  /// The sides of an image grow together. A cache and the tokens that are added to it do not.
  Sizes::Sample draw() {
    const double batch = fraction() < 0.4 ? 1 : between(1, kLargestBatch);
    const double scale = between(kSmallestScale, kLargestScale);
    const bool are_related = fraction() < 0.5;
    Sizes::Sample sample;
    for (const auto& [number, symbol] : symbols_) {
      double size = scale * between(0.7, 1.4) * static_cast<double>(symbol->typical);
      if (batches_.contains(number)) {
        size = batch;
      } else if (!are_related && symbol->typical == Expr::kTypicalSize) {
        size = fraction() < 0.2 ? 1 : between(1, kLargestScale * Expr::kTypicalSize);
      }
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
  std::set<int> batches_;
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
