// The sizes of a dense convolution. Images are [N, H, W, C], and the weight is in channels_last as well:
// [outputs, kernel positions, inputs of a group].
#pragma once

#include "layers/gemm.h"

namespace ha {

// Filled by `Direct` in hyperacc/ops/layers/conv/kernels.py.
struct Geometry {
  i64 n, c, h, w, out_c, out_h, out_w, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, groups, threads;

  i64 positions() const { return kernel_h * kernel_w; }
  i64 group_inputs() const { return c / groups; }
  i64 group_outputs() const { return out_c / groups; }
  i64 filter_size() const { return positions() * group_inputs(); }
};

}  // namespace ha
