// Each device has a random generator of its own.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "ledger.h"

namespace sim {

// It wraps a CPU generator, which is what the CPU's kernels can draw from.
class Generator : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {
    set_current_seed(c10::default_rng_seed_val);
  }

  static at::Generator engine_of(const at::Generator& generator) {
    return generator.get<Generator>()->engine_;
  }

  void set_current_seed(uint64_t seed) override { engine_.set_current_seed(seed ^ kSalt); }
  uint64_t current_seed() const override { return engine_.current_seed() ^ kSalt; }
  uint64_t seed() override { return engine_.seed() ^ kSalt; }
  void set_offset(uint64_t) override { TORCH_CHECK(false, "the simulated generator has no offset"); }
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override {
    engine_.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return engine_.unsafeGetGeneratorImpl()->get_state();
  }

 private:
  // With this, one seed gives other numbers on the device than on the host, as it does on a GPU.
  static constexpr uint64_t kSalt = 0x9E3779B9;

  Generator* clone_impl() const override {
    auto* copy = new Generator(device_);
    copy->engine_ = engine_.clone();
    return copy;
  }

  at::Generator engine_ = at::detail::createCPUGenerator();
};

inline at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(numbered(index));
}

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto* generators = new at::Generator[kDeviceCount]{new_generator(0), new_generator(1)};
  return generators[numbered(index).index()];
}

// Some random operators take no generator. While one of these lives, the host's holds the device's state.
class LentGenerator {
 public:
  LentGenerator() { swap_states(); }
  ~LentGenerator() { swap_states(); }

 private:
  void swap_states() {
    at::Tensor state = host_.get_state();
    host_.set_state(device_.get_state());
    device_.set_state(state);
  }

  at::Generator host_ = at::detail::getDefaultCPUGenerator();
  at::Generator device_ = default_generator(-1);
};

}  // namespace sim
