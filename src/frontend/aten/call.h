#pragma once

#include <initializer_list>
#include <set>
#include <string_view>

#include "base/error.h"
#include "frontend/aten/importer.h"

namespace sessile::aten {

using ops::Value;
using Values = std::vector<Value>;

/// One call, as its translation sees it. It notes what is read, so that an argument that the
/// translation doesn't know is refused rather than ignored.
class Call {
 public:
  Call(ops::Builder& builder, const Arguments& arguments, const Expected& expected)
      : builder_(builder), arguments_(arguments), expected_(expected) {}

  ops::Builder& builder() const { return builder_; }
  bool wants(size_t position) const { return position < expected_.size() && expected_[position]; }
  const Shape& shape(size_t position = 0) const { return expected_.at(position).value().shape; }
  ElementType element() const { return expected_.at(0).value().element; }
  /// That of the first result, or float32 for a narrow float.
  ElementType wide_element() const;

  /// Whether the overload has the argument, and it is not None.
  bool has(std::string_view name) const;
  /// For arguments that the results' types already account for, or that cannot change them.
  void ignore(std::initializer_list<std::string_view> names) { read_.insert(names); }

  Value tensor(std::string_view name = "self");
  /// The same, with rank one in the place of rank zero, since PyTorch lets axis 0 name a scalar.
  Value ranked(std::string_view name = "self");
  /// Nothing stands for None.
  Values tensors(std::string_view name);
  /// A tensor or a number, converted.
  Value operand(std::string_view name, ElementType type);
  /// The same, in the wide type of the result. A tensor is first rounded to the result's own.
  Value operand(std::string_view name);
  /// A tensor or a number as the result's type, which a number must fit.
  Value filling(std::string_view name);
  /// Refuses a number that overflows the result's type, so that PyTorch raises its own error.
  void expect_to_fit(std::string_view name);
  bool is_tensor(std::string_view name);
  /// What PyTorch converts both to before it compares them.
  ElementType promoted(std::string_view left, std::string_view right);

  /// Only if it is a number that is known now.
  std::optional<double> known_number(std::string_view name);
  double real(std::string_view name);
  bool flag(std::string_view name);
  const std::string& text(std::string_view name);
  Expr size(std::string_view name);
  /// A single size gives a list of one, and None an empty list.
  std::vector<Expr> sizes(std::string_view name);
  int64_t integer(std::string_view name);
  std::vector<int64_t> integers(std::string_view name);
  /// One for each of `count` axes. A single one stands for all.
  std::vector<int64_t> integers(std::string_view name, int count);
  int axis(int rank, std::string_view name = "dim");

  void refuse_unread() const;

 private:
  const Argument& argument(std::string_view name);
  template <typename Kind>
  const Kind& get(const Argument& argument, std::string_view name) const;

  ops::Builder& builder_;
  const Arguments& arguments_;
  const Expected& expected_;
  std::set<std::string_view> read_ = {"device",        "dtype",        "layout",
                                      "memory_format", "non_blocking", "pin_memory"};
};

}  // namespace sessile::aten
