// GELU of the erf form, in float32.
#include "layers/activations.h"

namespace ha {

HA_KERNEL(ha_gelu_forward, const float* x, float* y, i64 count) {
  return parallel_spans(1, count, [=](i64, i64 begin, i64 end) {
    each_vector(begin, end, [=](i64 i, i64 n) HA_LAMBDA { store(y + i, Gelu{}.value(load(x + i, n)), n); });
  });
}

HA_KERNEL(ha_gelu_backward, const float* grad, const float* x, float* dx, i64 count) {
  return parallel_spans(1, count, [=](i64, i64 begin, i64 end) {
    each_vector(begin, end, [=](i64 i, i64 n) HA_LAMBDA {
      store(dx + i, Gelu{}.gradient(load(x + i, n), load(grad + i, n)), n);
    });
  });
}

}  // namespace ha
