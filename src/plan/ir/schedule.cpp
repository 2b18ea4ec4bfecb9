#include "plan/ir/schedule.h"

#include <algorithm>

namespace sessile::plan {

Schedule::Schedule(std::shared_ptr<Choices> choices, std::string key) {
  if (choices) state_ = std::make_shared<State>(State{std::move(choices), std::move(key)});
}

Schedule Schedule::answering_in(const std::shared_ptr<Choices>& own) const {
  if (!state_) return {};
  const Schedules& given = state_->choices->given;
  if (const auto settings = given.find(key()); settings != given.end())
    own->given.insert(*settings);
  return {own, key()};
}

void Schedule::adopt_answers(const Choices& own) const {
  if (!state_ || !own.asked.contains(key())) return;
  for (const auto& [name, knob] : own.asked.at(key())) state_->choices->asked[key()][name] = knob;
}

bool Schedule::is_given(const char* knob) const {
  if (!state_) return false;
  const auto settings = state_->choices->given.find(key());
  return settings != state_->choices->given.end() && settings->second.contains(knob);
}

int64_t Schedule::choose(const char* knob, int64_t usual, int64_t least, int64_t most) const {
  if (!state_ || least >= most) return usual;
  Choices& choices = *state_->choices;
  int64_t value = usual;
  if (const auto settings = choices.given.find(key()); settings != choices.given.end()) {
    const auto given = settings->second.find(knob);
    if (given != settings->second.end()) value = std::clamp(given->second, least, most);
  }
  choices.asked[key()][knob] = {usual, least, most, value};
  return value;
}

}  // namespace sessile::plan
