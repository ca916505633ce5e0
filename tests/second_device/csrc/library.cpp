// Registers the device with torch, and has the C functions that library.py calls.
// This is the only translation unit, because each one would parse torch's headers again.
#include <ATen/native/transformers/attention.h>
#include <pthread.h>
#include <torch/library.h>

#include "autocast.h"
#include "backend.h"

namespace sim {

// Attention is one fused kernel, as on a GPU. The CPU's has no dropout, so operators.py supplies that one.
int64_t choose_attention(const Tensor& query, const Tensor&, const Tensor&, const std::optional<Tensor>& mask,
                         double dropout, bool, std::optional<double>, bool) {
  constexpr int64_t kMath = 0, kFlash = 1, kOverrideable = 4;  // These are the values of at::SDPBackend.
  if (query.dim() != 4 || (mask && mask->defined() && mask->requires_grad())) return kMath;
  return dropout > 0 ? kOverrideable : kFlash;
}

template <c10::BoxedKernel::BoxedKernelFunction* kFunction>
void implement(c10::DispatchKey key, const char* name) {
  std::string space(name, std::strchr(name, ':'));
  auto* library = new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<kFunction>());
}

}  // namespace sim

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &sim::choose_attention)
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, sim::Guard);

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", sim::empty);
  library.impl("empty_strided", sim::empty_strided);
  library.impl("_copy_from", sim::copy_from);
}

TORCH_LIBRARY(sim, library) {
  library.def("host_view(Tensor tensor) -> Tensor", sim::host_view);
  library.def("default_generator(int index) -> Generator?",
              [](int64_t index) { return sim::default_generator(index); });
}

#pragma GCC visibility push(default)
extern "C" {

void sim_start(sim::Observer observer) {
  sim::observer = observer;
  c10::SetAllocator(sim::kType, &sim::device_allocator);
  at::RegisterPrivateUse1HooksInterface(new sim::Hooks);
  // A loader's worker must not inherit the mutex from a thread that holds it.
  auto unlock = [] { sim::state_mutex.unlock(); };
  pthread_atfork([] { sim::state_mutex.lock(); }, unlock, unlock);
}

// `name` has a namespace, and any overload, as in "aten::add.Tensor".
void sim_implement(const char* name, const char* how) {
  constexpr auto kDevice = c10::DispatchKey::PrivateUse1, kAutocast = c10::DispatchKey::AutocastPrivateUse1;
  std::string_view way = how;
  if (way == "kernel") sim::implement<sim::run_kernel>(kDevice, name);
  if (way == "metadata") sim::implement<sim::run_on_metadata>(kDevice, name);
  if (way == "LOWER_PRECISION_FP") sim::implement<sim::in_lower_precision>(kAutocast, name);
  if (way == "FP32") sim::implement<sim::in_float32>(kAutocast, name);
  if (way == "FP32_SET_OPT_DTYPE") sim::implement<sim::with_float32_result>(kAutocast, name);
  if (way == "PROMOTE") sim::implement<sim::in_widest_dtype>(kAutocast, name);
}

int sim_current_device() { return sim::current_device; }
void sim_set_device(int index) { sim::current_device = index; }
int sim_sync_debug_mode() { return sim::sync_debug_mode; }
void sim_set_sync_debug_mode(int mode) { sim::sync_debug_mode = mode; }
void sim_deliver_downloads() { sim::deliver_downloads(); }

int64_t sim_allocated_bytes(int index) { return sim::usage[index].allocated; }
int64_t sim_peak_bytes(int index) { return sim::usage[index].peak; }
void sim_reset_peak(int index) { sim::usage[index].peak = sim::usage[index].allocated; }

void sim_enter_kernel() { sim::enter_kernel(); }
void sim_leave_kernel() { sim::leave_kernel(); }
void sim_count_launch(const char* name) { sim::count_launch(name); }
int64_t sim_kernel_nanoseconds() { return sim::kernel_nanoseconds; }

// The result has a line with a name and a count for each kernel. It is valid until the next call.
const char* sim_launches() {
  static std::string lines;
  std::lock_guard lock(sim::state_mutex);
  lines.clear();
  for (const auto& [name, count] : sim::launches) lines += name + " " + std::to_string(count) + "\n";
  return lines.c_str();
}

}  // extern "C"
#pragma GCC visibility pop
