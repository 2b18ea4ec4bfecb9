#include "runtime/widening.h"

#include <algorithm>
#include <mutex>
#include <utility>

namespace sessile::runtime {
namespace {

class Devices : public Device, public std::enable_shared_from_this<Devices> {
 public:
  Devices(std::shared_ptr<Device> narrow, std::vector<int> bound_scalars, int64_t limit,
          std::function<std::shared_ptr<Device>()> make_wide)
      : narrow_(std::move(narrow)),
        bound_scalars_(std::move(bound_scalars)),
        limit_(limit),
        make_wide_(std::move(make_wide)) {}

  bool is_host() const final { return false; }
  const void* memory_space() const final { return narrow_->memory_space(); }
  Memory allocate(int64_t bytes) final { return narrow_->allocate(bytes); }
  std::unique_ptr<Queue> make_queue() final;

  bool is_wide(const Call& call) const {
    const int scalar = bound_scalars_[call.kernel];
    return call.tasks != 0 && scalar >= 0 && call.scalars[scalar] > limit_;
  }

  std::unique_ptr<Queue> make_wide_queue() {
    const std::scoped_lock lock(mutex_);
    if (!wide_) wide_ = make_wide_();
    return wide_->make_queue();
  }

 private:
  std::shared_ptr<Device> narrow_;
  std::vector<int> bound_scalars_;
  int64_t limit_;
  std::function<std::shared_ptr<Device>()> make_wide_;
  std::mutex mutex_;
  std::shared_ptr<Device> wide_;
};

class Queues : public Queue {
 public:
  Queues(std::shared_ptr<Devices> devices, std::unique_ptr<Queue> narrow)
      : devices_(std::move(devices)), narrow_(std::move(narrow)) {}

  void upload(std::byte* device, const std::byte* host, int64_t bytes) final {
    narrow_->upload(device, host, bytes);
  }
  void download(std::byte* host, const std::byte* device, int64_t bytes) final {
    narrow_->download(host, device, bytes);
  }
  void copy(std::byte* target, const std::byte* source, int64_t bytes) final {
    narrow_->copy(target, source, bytes);
  }
  void copy_rows(Rows target, Rows source, int64_t bytes, int64_t count) final {
    narrow_->copy_rows(target, source, bytes, count);
  }
  void follow(void* stream) final { narrow_->follow(stream); }
  void leave() final { narrow_->leave(); }
  bool may_show_fault() const final { return narrow_->may_show_fault(); }
  bool has_fault() const final { return fault_ || narrow_->has_fault(); }

  void launch(Sequence& sequence) final {
    if (std::ranges::none_of(sequence.calls,
                             [&](const Call& call) { return devices_->is_wide(call); })) {
      narrow_->launch(sequence);
      return;
    }
    // Waiting keeps the two in order, and costs little beside tensors so large.
    if (!wide_) wide_ = devices_->make_wide_queue();
    fault_ = wait();
    wide_->launch(sequence);
    const std::optional<Fault> later = wide_->wait();
    if (!fault_) fault_ = later;
  }

  std::optional<Fault> wait() final {
    const std::optional<Fault> later = narrow_->wait();
    return fault_ ? std::exchange(fault_, std::nullopt) : later;
  }

 private:
  std::shared_ptr<Devices> devices_;
  std::unique_ptr<Queue> narrow_;
  std::unique_ptr<Queue> wide_;
  std::optional<Fault> fault_;
};

std::unique_ptr<Queue> Devices::make_queue() {
  return std::make_unique<Queues>(shared_from_this(), narrow_->make_queue());
}

}  // namespace

std::shared_ptr<Device> with_widening(std::shared_ptr<Device> narrow,
                                      std::vector<int> bound_scalars, int64_t limit,
                                      std::function<std::shared_ptr<Device>()> make_wide) {
  if (std::ranges::all_of(bound_scalars, [](int scalar) { return scalar < 0; })) return narrow;
  return std::make_shared<Devices>(std::move(narrow), std::move(bound_scalars), limit,
                                   std::move(make_wide));
}

}  // namespace sessile::runtime
