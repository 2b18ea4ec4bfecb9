#include "backend/gpu/generate.h"

#include <algorithm>
#include <atomic>
#include <future>

#include "backend/gpu/cuda_headers.h"

namespace sessile::gpu {

int generate_cubins(std::vector<runtime::cuda::Kernel>& kernels, int architecture,
                    const DiskCache& cache, int threads) {
  std::string context = runtime::cuda::nvrtc_version() + '\n' + std::to_string(architecture);
  for (const runtime::cuda::Header& header : cuda_headers())
    context += '\n' + digest_of(header.text);
  std::atomic<size_t> next = 0;
  std::atomic<int> cached = 0;
  const auto work = [&] {
    for (size_t position = next++; position < kernels.size(); position = next++) {
      if (kernels[position].product) continue;
      std::string& code = kernels[position].code;
      const std::string key = "cubin_" + digest_of(context + '\n' + code);
      if (auto cubin = cache.find(key)) {
        code = std::move(*cubin);
        ++cached;
      } else {
        code = runtime::cuda::compile(code, cuda_headers(), architecture).cubin;
        cache.store(key, code);
      }
    }
  };
  std::vector<std::future<void>> helpers;
  for (size_t thread = 1; thread < std::min<size_t>(threads, kernels.size()); ++thread) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& helper : helpers) helper.get();
  return cached;
}

}  // namespace sessile::gpu
