#include "tuning.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/disk_cache.h"
#include "tune/search.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;
using plan::Knob;
using tune::Search;
using KnobState = std::tuple<int64_t, int64_t, int64_t, int64_t>;
using Launches = std::vector<std::tuple<std::vector<std::string>, double>>;

std::vector<tune::Launch> to_launches(const Launches& launches) {
  std::vector<tune::Launch> result;
  for (const auto& [keys, seconds] : launches) result.push_back({keys, seconds});
  return result;
}

}  // namespace

void define_tuning(nb::module_& module) {
  nb::class_<Knob>(module, "Knob")
      .def_ro("usual", &Knob::usual)
      .def_ro("least", &Knob::least)
      .def_ro("most", &Knob::most)
      .def_ro("value", &Knob::value)
      .def(
          "__getstate__",
          [](const Knob& knob) { return KnobState(knob.usual, knob.least, knob.most, knob.value); })
      .def("__setstate__", [](Knob& knob, const KnobState& state) {
        const auto [usual, least, most, value] = state;
        new (&knob) Knob{usual, least, most, value};
      });
  nb::class_<Search>(module, "Search")
      .def(
          "__init__",
          [](Search* search, plan::Knobs knobs, const Launches& launches, uint64_t seed) {
            new (search) Search(std::move(knobs), to_launches(launches), seed);
          },
          "knobs"_a, "launches"_a, "seed"_a)
      .def("ask", &Search::ask)
      .def("tell",
           [](Search& search, plan::Schedules schedules, plan::Knobs knobs,
              const Launches& candidate, const Launches& usual) {
             search.tell({std::move(schedules), std::move(knobs), to_launches(candidate),
                          to_launches(usual)});
           })
      .def("reject", &Search::reject)
      .def("best", &Search::best)
      .def("is_settled", &Search::is_settled);
  module.def("digest_of", [](const std::string& text) { return digest_of(text); });
  module.def("wins", tune::wins, "candidate"_a, "usual"_a);
}

}  // namespace sessile::python
