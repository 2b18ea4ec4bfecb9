#include "plan/ir/schedule.h"

#include <algorithm>

namespace sessile::plan {
namespace {

const Settings* settings_for(const Schedules& given, const std::string& key) {
  auto found = given.find(key);
  if (found == given.end()) found = given.find(kEveryKey);
  return found == given.end() ? nullptr : &found->second;
}

}  // namespace

Schedule::Schedule(std::shared_ptr<Choices> choices, std::string key) {
  if (choices) state_ = std::make_shared<State>(State{std::move(choices), std::move(key)});
}

Schedule Schedule::answering_in(const std::shared_ptr<Choices>& own) const {
  if (!state_) return {};
  if (const Settings* settings = settings_for(state_->choices->given, key()))
    own->given.emplace(key(), *settings);
  return {own, key()};
}

void Schedule::adopt_answers(const Choices& own) const {
  if (!state_ || !own.asked.contains(key())) return;
  for (const auto& [name, knob] : own.asked.at(key())) state_->choices->asked[key()][name] = knob;
}

bool Schedule::is_given(const char* knob) const {
  if (!state_) return false;
  const Settings* settings = settings_for(state_->choices->given, key());
  return settings != nullptr && settings->contains(knob);
}

int64_t Schedule::choose(const char* knob, int64_t usual, int64_t least, int64_t most) const {
  if (!state_ || least >= most) return usual;
  Choices& choices = *state_->choices;
  int64_t value = usual;
  if (is_given(knob)) value = std::clamp(settings_for(choices.given, key())->at(knob), least, most);
  choices.asked[key()][knob] = {usual, least, most, value};
  return value;
}

}  // namespace sessile::plan
