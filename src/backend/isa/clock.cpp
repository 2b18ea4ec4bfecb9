#include "backend/isa/clock.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"

namespace sessile::isa {
namespace {

constexpr int64_t kPageBytes = 4096;
constexpr size_t kMostPending = 4096;

Variables variables_read(const Instruction& instruction) {
  Variables all = instruction.cost.variables();
  for (const Constraint& constraint : instruction.constraints) all |= constraint.holds.variables();
  for (const Update& update : instruction.updates) all |= update.value.variables();
  for (const Formula& hole : instruction.semantics.holes) all |= hole.variables();
  for (size_t port = 0; port < instruction.port_count(); ++port) {
    const Region& region = instruction.port(port);
    for (const auto* formulas : {&region.starts, &region.lengths, &region.strides}) {
      for (const Formula& formula : *formulas) all |= formula.variables();
    }
  }
  return all;
}

bool is_in_order(const Footprint& footprint) {
  return std::ranges::is_sorted(footprint.runs, std::greater(), &Run::stride);
}

/// The same bytes in as few stretches as can be, where a region walks down the columns.
Footprint in_order(Footprint footprint) {
  Runs runs = std::exchange(footprint.runs, {});
  std::ranges::stable_sort(runs, std::greater(),
                           [](const Run& run) { return std::abs(run.stride); });
  for (Run run : runs) {
    if (run.stride < 0)
      footprint.offset += (run.count - 1) * std::exchange(run.stride, -run.stride);
    if (run.stride != 0) append(footprint.runs, run);
  }
  if (footprint.runs.empty() || footprint.runs.back().stride != 1) footprint.runs.push_back({1, 1});
  return footprint;
}

}  // namespace

void AccessTimes::note(const Footprint& footprint, int64_t end, int64_t horizon) {
  if (footprint.bytes == 0 || end <= horizon) return;
  if (!is_in_order(footprint)) return note(in_order(footprint), end, horizon);
  latest_ = std::max(latest_, end);
  const Runs& runs = footprint.runs;
  if (runs.size() <= 2) {
    add({footprint.offset, runs.size() == 2 ? runs[0] : Run(), runs.back().count, end});
  } else {
    footprint.visit([&](int64_t start, int64_t bytes) { add({start, {}, bytes, end}); });
  }
  if (pending_.size() > kMostPending) settle(horizon);
}

void AccessTimes::add(const Access& access) {
  uint32_t& position = recent_[mix(access.offset, access.bytes) % recent_.size()];
  if (position < pending_.size() && pending_[position].offset == access.offset &&
      pending_[position].rows == access.rows && pending_[position].bytes == access.bytes) {
    pending_[position].end = access.end;
    return;
  }
  position = static_cast<uint32_t>(pending_.size());
  pending_.push_back(access);
}

void AccessTimes::settle(int64_t horizon) {
  for (const auto& [offset, rows, bytes, end] : pending_) {
    for (int64_t row = 0; end > horizon && row < rows.count; ++row)
      raise(offset + row * rows.stride, offset + row * rows.stride + bytes, end);
  }
  pending_.clear();
}

void AccessTimes::raise(int64_t begin, int64_t end, int64_t time) {
  for (int64_t limit = 0; begin < end; begin = limit) {
    const int64_t number = begin / kPageBytes;
    limit = std::min(end, (number + 1) * kPageBytes);
    if (std::ssize(pages_) <= number) pages_.resize(number + 1);
    if (!pages_[number]) pages_[number] = std::make_unique<Page>();
    Page& page = *pages_[number];
    page.latest = std::max(page.latest, time);
    std::vector<Stretch>& all = page.stretches;
    auto first = std::ranges::upper_bound(all, begin, {}, &Stretch::start) - all.begin() - 1;
    if (all[first].start < begin) {
      all.insert(all.begin() + first + 1, {begin, all[first].end_time});
      ++first;
    }
    auto last = first + 1;
    while (last < std::ssize(all) && all[last].start < limit) ++last;
    if (limit % kPageBytes != 0 && (last == std::ssize(all) || all[last].start > limit))
      all.insert(all.begin() + last, {limit, all[last - 1].end_time});
    const std::span within(all.begin() + first, all.begin() + last);
    for (Stretch& stretch : within) stretch.end_time = std::max(stretch.end_time, time);
    if (within.size() > 1) {
      const auto kept =
          std::ranges::unique(within, {}, &Stretch::end_time).begin() - within.begin();
      all.erase(all.begin() + first + kept, all.begin() + last);
    }
  }
}

int64_t AccessTimes::wait(const Footprint& footprint, int64_t start, int64_t horizon) {
  if (!is_in_order(footprint)) return wait(in_order(footprint), start, horizon);
  settle(horizon);
  footprint.visit([&](int64_t begin, int64_t bytes) {
    const int64_t end = begin + bytes;
    const int64_t last = std::min((end - 1) / kPageBytes, std::ssize(pages_) - 1);
    for (int64_t number = begin / kPageBytes; number <= last; ++number) {
      const Page* page = pages_[number].get();
      if (page == nullptr || page->latest <= start) continue;
      for (auto stretch = std::ranges::upper_bound(page->stretches, begin, {}, &Stretch::start) - 1;
           stretch != page->stretches.end() && stretch->start < end; ++stretch)
        start = std::max(start, stretch->end_time);
    }
  });
  return start;
}

Clock::Clock(const Description& description)
    : free_(description.engines.size()),
      register_reads_(description.register_count()),
      register_writes_(description.register_count()) {
  const auto key_of = [](const Instruction& instruction, size_t port) {
    return std::tuple(instruction.port(port).buffer, port >= instruction.inputs.size(),
                      instruction.engine);
  };
  for (const Instruction& instruction : description.instructions) {
    for (size_t port = 0; port < instruction.port_count(); ++port)
      logs_.try_emplace(key_of(instruction, port));
  }
  for (const Instruction& instruction : description.instructions) {
    Links& links = links_.emplace_back(Links{instruction.engine});
    for (size_t port = 0; port < instruction.port_count(); ++port) {
      const auto [buffer, writes, engine] = key_of(instruction, port);
      const size_t before = links.waits.size();
      for (auto& [key, log] : logs_) {
        const auto [other_buffer, other_writes, other_engine] = key;
        if (other_buffer != buffer || other_engine == engine || (!writes && !other_writes))
          continue;
        links.waits.push_back({port, &log});
        if (std::ranges::count(log.waiters, engine) == 0) log.waiters.push_back(engine);
      }
      if (links.waits.size() > before)
        links.notes.push_back({port, &logs_.at(key_of(instruction, port))});
    }
    const Variables read = variables_read(instruction);
    for (int number = 0; number < description.register_count(); ++number) {
      if (read[number]) links.registers_read.push_back(number);
    }
    for (const Update& update : instruction.updates)
      links.registers_written.push_back(update.target);
  }
}

int64_t Clock::horizon_of(const Log& log) const {
  int64_t horizon = INT64_MAX;
  for (const int engine : log.waiters) horizon = std::min(horizon, free_[engine]);
  return horizon;
}

int64_t Clock::issue(int instruction, std::span<const Footprint> footprints, int64_t cost) {
  const Links& links = links_[instruction];
  int64_t start = free_[links.engine];
  for (const int number : links.registers_read) start = std::max(start, register_writes_[number]);
  for (const int number : links.registers_written)
    start = std::max({start, register_writes_[number], register_reads_[number]});
  for (const auto& [port, log] : links.waits) {
    if (log->times.latest() > start)
      start = log->times.wait(footprints[port], start, horizon_of(*log));
  }
  const int64_t end = free_[links.engine] = start + cost;
  for (const auto& [port, log] : links.notes)
    log->times.note(footprints[port], end, horizon_of(*log));
  for (const int number : links.registers_read)
    register_reads_[number] = std::max(register_reads_[number], end);
  for (const int number : links.registers_written) register_writes_[number] = end;
  return start;
}

int64_t Clock::cycles() const { return free_.empty() ? 0 : std::ranges::max(free_); }

}  // namespace sessile::isa
