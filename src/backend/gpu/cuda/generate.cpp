#include "backend/gpu/cuda/generate.h"

#include <atomic>

#include "backend/gpu/cuda/headers.h"
#include "runtime/host/shared_work.h"

namespace sessile::gpu {

int generate_cubins(std::vector<runtime::cuda::Kernel>& kernels, int architecture,
                    const DiskCache& cache, int threads) {
  std::string context = runtime::cuda::nvrtc_version() + '\n' + std::to_string(architecture);
  for (const runtime::cuda::Header& header : cuda_headers())
    context += '\n' + digest_of(header.text);
  std::atomic<int> cached = 0;
  runtime::share_work(kernels.size(), threads, [&](size_t, size_t position) {
    std::string& code = kernels[position].code;
    const std::string key = "cubin_" + digest_of(context + '\n' + code);
    if (auto cubin = cache.find(key)) {
      code = std::move(*cubin);
      ++cached;
    } else {
      code = runtime::cuda::compile(code, cuda_headers(), architecture).cubin;
      cache.store(key, code);
    }
  });
  return cached;
}

}  // namespace sessile::gpu
