// Multi-scale deformable attention:
//   out[b, q, m, :] = sum over levels and points of weight * bilinear(value[b, level, m, :], location)
// A task is one head of one batch item, so no two threads add into one value. It copies the head's maps into
// one contiguous block with a border of zeros, which keeps them in cache and saves a bounds check for each
// corner.
#include "perception/bilinear.h"

namespace ha {
namespace {

struct Sizes {
  i64 batch, rows, heads, channels, queries, levels, points;
};

struct Inputs {
  Sizes sizes;
  const void* value;
  const i64 *shapes, *starts;
  const float *locations, *weights;
};

// kWidth channels of one head, and the samples of one query. Samples that are off the maps use pixels 0 and 1
// of the block, which are zeros.
template <class T, i64 kWidth>
class Head {
 public:
  static constexpr i64 kVectors = kWidth / kLanes;

  Head(const Inputs& in, i64 pixels, bool with_gradient)
      : in(in),
        s(in.sizes),
        count(s.levels * s.points),
        padded((count + kLanes - 1) / kLanes * kLanes),
        pixels(pixels),
        maps(pixels * kWidth),
        sums(with_gradient ? pixels * kWidth : 0),
        floats(padded * 14),
        ints(padded * 3) {
    if (!is_ready()) return;
    float* next = floats;
    for (float** array : {&widths, &heights, &xs, &ys, &fraction_x, &fraction_y}) {
      *array = next;
      next += padded;
    }
    coefficients = next;
    dots = next + 4 * padded;
    firsts = ints;
    offsets = ints + padded;
    pitches = ints + 2 * padded;
    for (i64 level = 0, first = 2; level < s.levels; ++level) {
      const i64 height = in.shapes[2 * level], width = in.shapes[2 * level + 1];
      for (i64 i = level * s.points; i < (level + 1) * s.points; ++i) {
        widths[i] = width;
        heights[i] = height;
        firsts[i] = first + width + 3;
      }
      first += (height + 2) * (width + 2);
    }
  }

  bool is_ready() const { return maps && sums && floats && ints; }

  void select(i64 task, i64 first_channel) {
    batch = task / s.heads;
    head = task % s.heads;
    channel = first_channel;
    used = std::min(kWidth, s.channels - channel);
    each_pixel([&](i64 row, i64 pixel)
                   HA_LAMBDA { read(static_cast<const T*>(in.value) + row, maps + pixel); });
  }

  void forward(T* out) {
    for (i64 query = 0; query < s.queries; ++query) {
      const i64 item = locate(query);
      Vec upper[kVectors] = {}, lower[kVectors] = {};
      for (i64 i = 0; i < count; ++i) {
        const float *above = maps + offsets[i] * kWidth, *below = above + pitches[i] * kWidth;
        for (i64 v = 0; v < kVectors; ++v) {
          upper[v] += coefficients[i] * load(above + v * kLanes) +
                      coefficients[padded + i] * load(above + kWidth + v * kLanes);
          lower[v] += coefficients[2 * padded + i] * load(below + v * kLanes) +
                      coefficients[3 * padded + i] * load(below + kWidth + v * kLanes);
        }
      }
      alignas(64) float total[kWidth];
      for (i64 v = 0; v < kVectors; ++v) store(total + v * kLanes, upper[v] + lower[v]);
      write(total, out + item * s.channels + channel);
    }
  }

  void backward(const T* grad, float* grad_locations, float* grad_weights) {
    std::fill_n(&sums[0], pixels * kWidth, 0.0f);
    for (i64 query = 0; query < s.queries; ++query) {
      const i64 item = locate(query);
      alignas(64) float incoming[kWidth] = {};
      read(grad + item * s.channels + channel, incoming);
      if (const i64 ahead = item + 4 * s.heads; query + 4 < s.queries) {
        prefetch(grad + ahead * s.channels + channel, used);
        prefetch(grad_locations + 2 * ahead * count, 2 * count);
        prefetch(grad_weights + ahead * count, count);
      }
      Vec g[kVectors];
      for (i64 v = 0; v < kVectors; ++v) g[v] = load(incoming + v * kLanes);
      for (i64 i = 0; i < count; ++i) {
        Vec products[4] = {};
        const i64 offset = offsets[i], pitch = pitches[i];
        for (i64 k = 0; k < 4; ++k) {
          const i64 at = (offset + k / 2 * pitch + k % 2) * kWidth;
          const float coefficient = coefficients[k * padded + i], *value = maps + at;
          float* total = sums + at;
          for (i64 v = 0; v < kVectors; ++v) {
            products[k] += g[v] * load(value + v * kLanes);
            store(total + v * kLanes, load(total + v * kLanes) + coefficient * g[v]);
          }
        }
        sum_each(products, dots + 4 * i);
      }
      const float* weights = in.weights + item * count;
      float *d_locations = grad_locations + 2 * item * count, *d_weights = grad_weights + item * count;
      if (channel == 0) {
        std::fill_n(d_locations, 2 * count, 0.0f);
        std::fill_n(d_weights, count, 0.0f);
      }
#pragma GCC ivdep
      for (i64 i = 0; i < count; ++i) {
        const Slopes found = slopes(dots + 4 * i, fraction_x[i], fraction_y[i]);
        d_weights[i] += found.value;
        d_locations[2 * i] += found.x * weights[i] * widths[i];
        d_locations[2 * i + 1] += found.y * weights[i] * heights[i];
      }
    }
  }

  // With `tiled`, the levels cover each row of `value` exactly once, so the gradient is stored. Otherwise
  // levels may overlap or leave gaps, so it is added to a tensor that the caller has zeroed.
  void write_gradient(T* grad_value, bool tiled) {
    each_pixel([&](i64 row, i64 pixel) HA_LAMBDA {
      if (!tiled)
        for (i64 c = 0; c < used; ++c) sums[pixel + c] += load(grad_value + row + c, 1)[0];
      write(sums + pixel, grad_value + row);
    });
  }

 private:
  // Calls body with each pixel's offset in the value tensor and in the block.
  template <class Body>
  HA_INLINE void each_pixel(Body body) const {
    for (i64 level = 0; level < s.levels; ++level) {
      const i64 height = in.shapes[2 * level], width = in.shapes[2 * level + 1];
      for (i64 y = 0, row = batch * s.rows + in.starts[level]; y < height; ++y)
        for (i64 x = 0; x < width; ++x, ++row)
          body((row * s.heads + head) * s.channels + channel,
               (firsts[level * s.points] + y * (width + 2) + x) * kWidth);
    }
  }

  HA_INLINE void read(const T* from, float* to) const {
    if (used == kWidth)
      for (i64 c = 0; c < kWidth; c += kLanes) store(to + c, load(from + c));
    else
      for (i64 c = 0; c < kWidth; c += kLanes)
        store(to + c, c < used ? load(from + c, std::min(kLanes, used - c)) : Vec{});
  }

  HA_INLINE void write(const float* from, T* to) const {
    each_vector(0, used, [&](i64 c, i64 n) HA_LAMBDA { store(to + c, load(from + c), n); });
  }

  // Finds the pixels of a query's samples, and each corner's coefficient: its bilinear weight times the
  // attention weight. Returns its index among all queries and heads.
  HA_INLINE i64 locate(i64 query) {
    const i64 item = (batch * s.queries + query) * s.heads + head;
    const float *locations = in.locations + 2 * item * count, *weights = in.weights + item * count;
    if (query + 4 < s.queries) {
      prefetch(locations + 8 * s.heads * count, 2 * count);
      prefetch(weights + 4 * s.heads * count, count);
    }
#pragma GCC ivdep
    for (i64 i = 0; i < count; ++i) {
      xs[i] = locations[2 * i];
      ys[i] = locations[2 * i + 1];
    }
    each_vector(0, count, [&](i64 i, i64 n) HA_LAMBDA {
      const Vec width = load(widths + i), weight = load(weights + i, n);
      const Cells x = cells(load(xs + i), width), y = cells(load(ys + i), load(heights + i));
      const Ints in_range = x.in_range & y.in_range;
      const Ints pitch = (__builtin_convertvector(width, Ints) + 2) & in_range;
      Ints offset;
      std::memcpy(&offset, firsts + i, sizeof offset);
      offset = (offset + y.index * pitch + x.index) & in_range;
      std::memcpy(offsets + i, &offset, sizeof offset);
      std::memcpy(pitches + i, &pitch, sizeof pitch);
      store(fraction_x + i, x.fraction);
      store(fraction_y + i, y.fraction);
      const Vec above = weight * (1 - y.fraction), below = weight * y.fraction;
      store(coefficients + i, above * (1 - x.fraction));
      store(coefficients + padded + i, above * x.fraction);
      store(coefficients + 2 * padded + i, below * (1 - x.fraction));
      store(coefficients + 3 * padded + i, below * x.fraction);
    });
    return item;
  }

  const Inputs& in;
  const Sizes s;
  const i64 count, padded, pixels;
  Scratch<float> maps, sums, floats;
  Scratch<int32_t> ints;
  float *widths, *heights, *xs, *ys, *fraction_x, *fraction_y, *coefficients, *dots;
  int32_t *firsts, *offsets, *pitches;
  i64 batch = 0, head = 0, channel = 0, used = 0;
};

// Calls body(head) for each slice of the channels of each head.
template <class T, i64 kWidth, class Body>
Status each_head(const Inputs& in, bool with_gradient, Body body) {
  const Sizes& s = in.sizes;
  i64 pixels = 2;
  for (i64 level = 0; level < s.levels; ++level)
    pixels += (in.shapes[2 * level] + 2) * (in.shapes[2 * level + 1] + 2);
  if (pixels > INT32_MAX) return kUnsupported;  // offsets in the block are 32-bit
  std::atomic<bool> out_of_memory{false};
  const i64 grain = row_grain((s.rows + s.queries * s.levels * s.points) * s.channels);
  const Status status = parallel_for(s.batch * s.heads, grain, [&](i64 begin, i64 end) {
    Head<T, kWidth> head(in, pixels, with_gradient);
    if (!head.is_ready()) out_of_memory = true;
    for (i64 task = begin; task < end && head.is_ready(); ++task)
      for (i64 channel = 0; channel < s.channels; channel += kWidth) {
        head.select(task, channel);
        body(head);
      }
  });
  return out_of_memory ? kNoMemory : status;
}

template <class Body>
Status run(const Inputs& in, i64 dtype, bool with_gradient, Body body) {
  if (!levels_fit(in.shapes, in.starts, in.sizes.levels, in.sizes.rows)) return kBadIndex;
  return with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const auto typed = [&](auto& head) { body(head, type); };
    return in.sizes.channels <= 16 ? each_head<T, 16>(in, with_gradient, typed)
                                   : each_head<T, 32>(in, with_gradient, typed);
  });
}

}  // namespace

HA_KERNEL(ha_deform_attn_forward, const Sizes* sizes, const void* value, const i64* shapes, const i64* starts,
          const float* locations, const float* weights, void* out, i64 dtype) {
  return run({*sizes, value, shapes, starts, locations, weights}, dtype, false,
             [&](auto& head, auto type) { head.forward(static_cast<decltype(type)*>(out)); });
}

HA_KERNEL(ha_deform_attn_backward, const Sizes* sizes, const void* value, const i64* shapes,
          const i64* starts, const float* locations, const float* weights, const void* grad, void* grad_value,
          float* grad_locations, float* grad_weights, i64 dtype) {
  if (!levels_fit(shapes, starts, sizes->levels, sizes->rows)) return kBadIndex;
  i64 next = 0, level = 0;
  for (; level < sizes->levels && starts[level] == next; ++level)
    next += shapes[2 * level] * shapes[2 * level + 1];
  const bool tiled = level == sizes->levels && next == sizes->rows;
  const i64 values = sizes->batch * sizes->rows * sizes->heads * sizes->channels;
  if (!tiled) std::memset(grad_value, 0, values * (dtype == kFloat32 ? 4 : 2));
  return run({*sizes, value, shapes, starts, locations, weights}, dtype, true, [&](auto& head, auto type) {
    using T = decltype(type);
    head.backward(static_cast<const T*>(grad), grad_locations, grad_weights);
    head.write_gradient(static_cast<T*>(grad_value), tiled);
  });
}

}  // namespace ha
