// CUDA's autocast policies. operators.py says which operator has which.
#pragma once

#include "kernels.h"

// Their own header includes every operator's, which would double the time of the build.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType);
TORCH_API Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
}  // namespace at::autocast

namespace sim {

inline c10::ArrayRef<IValue> arguments_of(const c10::OperatorHandle& op, const Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

inline void call_in(at::ScalarType dtype, const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastPrivateUse1);
  auto cast = [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); };
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    *value = map_tensors(*value, cast);
  }
  op.callBoxed(stack);
}

inline void in_lower_precision(const c10::OperatorHandle& op, Stack* stack) {
  call_in(at::autocast::get_autocast_dtype(kType), op, stack);
}

inline void in_float32(const c10::OperatorHandle& op, Stack* stack) { call_in(at::kFloat, op, stack); }

inline void in_widest_dtype(const c10::OperatorHandle& op, Stack* stack) {
  at::ScalarType widest = at::autocast::get_autocast_dtype(kType);
  for (const IValue& value : arguments_of(op, *stack)) {
    map_tensors(value, [&](const Tensor& tensor) {
      if (is_on_device(tensor) && tensor.scalar_type() == at::kFloat) widest = at::kFloat;
      return tensor;
    });
  }
  call_in(widest, op, stack);
}

// The input stays as it is, and the operator's `dtype` argument defaults to float32.
inline void with_float32_result(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastPrivateUse1);
  auto arguments = stack->end() - op.schema().arguments().size();
  const Tensor& input = arguments->toTensor();
  IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
  if (dtype.isNone() && input.is_floating_point() && input.scalar_type() != at::kDouble) dtype = at::kFloat;
  op.callBoxed(stack);
}

}  // namespace sim
