#include "backend/cpu/codegen/generate.h"

#include <algorithm>
#include <optional>

#include "backend/cpu/codegen/compiler.h"
#include "runtime/host/linker.h"
#include "runtime/host/shared_work.h"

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
  std::vector<std::optional<Compiler>> compilers(threads);
  runtime::share_work(missing.size(), threads, [&](size_t thread, size_t position) {
    // If memory ran out while LLVM sets up one of its statics, every later compile would wait for
    // that.
    constexpr int64_t kHeadroom = 16 << 20;
    runtime::allocate_on_host(kHeadroom);
    std::optional<Compiler>& compiler = compilers[thread];
    if (!compiler) compiler.emplace(target);
    Object& object = objects[missing[position]];
    object.code = compiler->compile(functions[missing[position]], object.name);
    cache.store(object.name, object.code);
  });
  return objects;
}

runtime::HostKernels link(const std::vector<Object>& objects) {
  std::vector<std::string> codes;
  codes.reserve(objects.size());
  for (const Object& object : objects) codes.push_back(object.code);
  return runtime::link_objects(codes);
}

}  // namespace sessile::cpu
