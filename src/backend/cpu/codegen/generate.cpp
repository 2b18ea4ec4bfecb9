#include "backend/cpu/codegen/generate.h"

#include <algorithm>
#include <atomic>
#include <future>

#include "backend/cpu/codegen/compiler.h"

namespace sessile::cpu {

std::vector<Object> generate(const std::vector<loop::Function>& functions, const CpuTarget& target,
                             const DiskCache& cache, int threads) {
  const std::string context = compiler_version() + '\n' + target.triple + '\n' + target.features;
  std::vector<Object> objects;
  std::vector<size_t> missing;
  for (const loop::Function& function : functions) {
    // The name is also the key.
    const std::string name = "kernel_" + digest_of(context + '\n' + to_string(function));
    const std::optional<std::string> code = cache.find(name);
    if (!code) missing.push_back(objects.size());
    objects.push_back({name, code.value_or(""), code.has_value()});
  }
  if (missing.empty()) return objects;

  // The longest go first, so that the threads end together.
  std::ranges::sort(missing, std::greater(),
                    [&](size_t number) { return functions[number].instructions.size(); });
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    Compiler compiler(target);
    for (size_t position = next++; position < missing.size(); position = next++) {
      Object& object = objects[missing[position]];
      object.code = compiler.compile(functions[missing[position]], object.name);
      cache.store(object.name, object.code);
    }
  };
  std::vector<std::future<void>> helpers;
  for (size_t thread = 1; thread < std::min<size_t>(threads, missing.size()); ++thread) {
    helpers.push_back(std::async(work));
  }
  work();
  for (std::future<void>& helper : helpers) helper.get();
  return objects;
}

}  // namespace sessile::cpu
