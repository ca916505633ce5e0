// Voxelization in three passes: each point's cell, each point's slot among the voxels, and the copy.
// Cells are found in a hash table that is sized by the points, so the size of the grid costs nothing.
#include "core/common.h"
#include "core/scratch.h"

namespace ha {

// `geometry` is the three minima and the three sizes. A cell is -1 along an axis on which the point is
// outside.
HA_KERNEL(ha_voxel_cells, const void* points, int32_t* cells, i64 count, i64 features, const float* geometry,
          const i64* grid, i64 dtype) {
  const Vec low = load(geometry, 3), limit{float(grid[0]), float(grid[1]), float(grid[2])};
  Vec size = broadcast(1);
  for (i64 axis = 0; axis < 3; ++axis) size[axis] = geometry[3 + axis];
  return with_dtype(dtype, [&](auto type) {
    return parallel_for(count, kGrain, [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; ++i) {
        const auto* point = static_cast<const decltype(type)*>(points) + i * features;
        // A true division: multiplying by the reciprocal moves some points to the next cell.
        const Vec position = (((count - i) * features >= kLanes ? load(point) : load(point, 3)) - low) / size;
        const Ints cell =
            __builtin_convertvector((position >= 0) & (position < limit) ? position : broadcast(-1), Ints);
        for (i64 axis = 0; axis < 3; ++axis) cells[3 * i + axis] = cell[axis];
      }
    });
  });
}

// A slot is voxel * max_points + place, or -1. It runs on one thread, because voxels and places are handed
// out in the points' order.
HA_KERNEL(ha_voxel_assign, const int32_t* cells, i64 count, const i64* grid, i64 max_points, i64 max_voxels,
          i64* slots, int32_t* coors, int32_t* counts, i64* found) {
  struct Entry {
    i64 key;  // 0 while it is free
    int32_t voxel, count;
  };
  int bits = 1;
  while ((i64{1} << bits) < 2 * max_voxels) ++bits;
  const Scratch<Entry> table(i64{1} << bits);
  if (!table) return kNoMemory;
  const auto hash = [&](i64 key) { return i64((uint64_t(key) * 0x9E3779B97F4A7C15u) >> (64 - bits)); };
  for (i64 i = 0; i < count; ++i) {
    const int32_t* cell = cells + 3 * i;
    slots[i] = (cell[0] | cell[1] | cell[2]) < 0 ? 0 : (cell[2] * grid[1] + cell[1]) * grid[0] + cell[0] + 1;
  }
  int32_t voxels = 0;
  for (i64 i = 0; i < count; ++i) {
    if (i + 16 < count) __builtin_prefetch(table + hash(slots[i + 16]));
    const i64 key = std::exchange(slots[i], -1);
    if (!key) continue;
    i64 at = hash(key);
    while (table[at].key && table[at].key != key) at = (at + 1) & ((i64{1} << bits) - 1);
    Entry& entry = table[at];
    if (!entry.key) {
      if (voxels == max_voxels) continue;
      std::copy_n(cells + 3 * i, 3, coors + 3 * i64{voxels});
      entry = {key, voxels++, 0};
    }
    if (entry.count < max_points) slots[i] = entry.voxel * max_points + entry.count++;
    counts[entry.voxel] = entry.count;
  }
  *found = voxels;
  return kOk;
}

// Copies each point to its slot. With `clear`, it first zeroes all slots.
HA_KERNEL(ha_voxel_fill, const char* points, const i64* slots, char* voxels, i64 count, i64 all_slots,
          i64 row_bytes, i64 clear) {
  const auto zero = [&](i64 begin, i64 end) {
    std::memset(voxels + begin * row_bytes, 0, (end - begin) * row_bytes);
  };
  if (const Status status = parallel_for(clear ? all_slots : 0, kGrain, zero)) return status;
  return parallel_for(count, kGrain, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i) {
      if (i + 16 < end && slots[i + 16] >= 0) __builtin_prefetch(voxels + slots[i + 16] * row_bytes, 1);
      if (slots[i] >= 0) std::memcpy(voxels + slots[i] * row_bytes, points + i * row_bytes, row_bytes);
    }
  });
}

}  // namespace ha
