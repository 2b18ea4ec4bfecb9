#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

namespace sessile::plan {

/// A number for each of the sizes at which a model is likely to run, or one for them all.
class Figures {
 public:
  Figures(double value = 0) : first_(value) {}  // NOLINT(google-explicit-constructor)
  explicit Figures(std::vector<double> values) : first_(values[0]) {
    if (values.size() > 1) values_ = std::move(values);
  }

  double operator[](size_t sample) const { return values_.empty() ? first_ : values_[sample]; }
  double mean() const {
    if (values_.empty()) return first_;
    return std::reduce(values_.begin(), values_.end()) / static_cast<double>(values_.size());
  }

  template <typename Function>
  friend Figures combine(const Figures& left, const Figures& right, Function function) {
    std::vector<double> values(std::max(left.values_.size(), right.values_.size()));
    if (values.empty()) return function(left.first_, right.first_);
    for (size_t sample = 0; sample < values.size(); ++sample)
      values[sample] = function(left[sample], right[sample]);
    return Figures(std::move(values));
  }

 private:
  double first_;
  std::vector<double> values_;
};

inline Figures operator+(const Figures& a, const Figures& b) { return combine(a, b, std::plus()); }
inline Figures operator-(const Figures& a, const Figures& b) { return combine(a, b, std::minus()); }
inline Figures operator*(const Figures& a, const Figures& b) {
  return combine(a, b, std::multiplies());
}
/// Zero where there is nothing to divide by.
inline Figures operator/(const Figures& a, const Figures& b) {
  return combine(a, b, [](double x, double y) { return y == 0 ? 0 : x / y; });
}
inline Figures& operator+=(Figures& a, const Figures& b) { return a = a + b; }
inline Figures least_of(const Figures& a, const Figures& b) {
  return combine(a, b, [](double x, double y) { return std::min(x, y); });
}
inline Figures most_of(const Figures& a, const Figures& b) {
  return combine(a, b, [](double x, double y) { return std::max(x, y); });
}
/// How many parts of the given size cover the whole.
inline Figures parts_of(const Figures& whole, const Figures& size) {
  return combine(whole, size, [](double x, double y) { return y == 0 ? 0 : std::ceil(x / y); });
}
/// Zero up to `from`, one from `to` on, and linear between them.
inline Figures ramp(const Figures& value, double from, double to) {
  return least_of(most_of((value - from) / (to - from), 0), 1);
}

}  // namespace sessile::plan
