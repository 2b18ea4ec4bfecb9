#pragma once

// The cost model decides everything, but passes ask here first, so that a search or a user can
// overrule it. Any value in a knob's range gives the same results, apart from rounding.

#include <cstdint>
#include <map>
#include <memory>
#include <string>

namespace sessile::plan {

struct Knob {
  int64_t usual = 0;  ///< The cost model's answer.
  int64_t least = 0;
  int64_t most = 0;
  int64_t value = 0;
};

/// By the name of a knob.
using Settings = std::map<std::string, int64_t>;
/// By key. A key describes a stage, so that the like layers of a model are tuned as one.
using Schedules = std::map<std::string, Settings>;
/// Its settings hold for the stages that have none of their own.
inline constexpr const char* kEveryKey = "*";
using Knobs = std::map<std::string, std::map<std::string, Knob>>;

/// What one compilation was given, and what it asked.
struct Choices {
  Schedules given;
  Knobs asked;
};

/// The choices under one key. An empty one leaves all to the cost models.
class Schedule {
 public:
  Schedule() = default;
  Schedule(std::shared_ptr<Choices> choices, std::string key);

  explicit operator bool() const { return state_ != nullptr; }
  const std::string& key() const { return state_->key; }

  /// The given value, brought into [least, most], or else `usual`.
  int64_t choose(const char* knob, int64_t usual, int64_t least, int64_t most) const;
  bool is_given(const char* knob) const;
  bool decide(const char* knob, bool usual) const { return choose(knob, usual, 0, 1) != 0; }

  /// For another thread: the same schedule, but one that notes what it is asked in `own`. Later,
  /// `adopt_answers` takes those notes.
  Schedule answering_in(const std::shared_ptr<Choices>& own) const;
  void adopt_answers(const Choices& own) const;

 private:
  struct State {
    std::shared_ptr<Choices> choices;
    std::string key;
  };

  std::shared_ptr<const State> state_;
};

/// What becomes of the moved tensors that a reduction reads.
enum class Copies : uint8_t { never, if_cheaper, always };

inline Copies copies_for(const Schedule& reader) {
  return static_cast<Copies>(reader.choose("copies", 1, 0, 2));
}

}  // namespace sessile::plan
