// Finds which active site feeds which in a sparse convolution, without a grid.
// A site's key is its index in the dense output. Through one position of the filter, sites in ascending order
// reach keys in ascending order, so a merge matches them with the output's.
#include "core/common.h"

namespace ha {
namespace {

// Mirrored by `_match` in hyperacc/ops/perception/sparse_conv/pairs.py.
struct Sizes {
  i64 sites, kernel[3];

  i64 positions() const { return kernel[0] * kernel[1] * kernel[2]; }
};

// The keys that the sites reach through one position, or a negative number for a site that reaches none.
// `terms` [kernel[0] + kernel[1] + kernel[2], sites] has each axis's share of them.
struct Keys {
  const i64 *first, *second, *third;

  Keys(const Sizes& s, const i64* terms, i64 position)
      : first(terms + position / (s.kernel[1] * s.kernel[2]) * s.sites),
        second(terms + (s.kernel[0] + position / s.kernel[2] % s.kernel[1]) * s.sites),
        third(terms + (s.kernel[0] + s.kernel[1] + position % s.kernel[2]) * s.sites) {}

  i64 operator[](i64 site) const { return first[site] + second[site] + third[site]; }
};

}  // namespace

// Lists every key that is reached. `keys` has room for one from each site and position.
HA_KERNEL(ha_sparse_reached, const Sizes* sizes, const i64* terms, i64* keys, i64* found) {
  i64 count = 0;
  for (i64 position = 0; position < sizes->positions(); ++position) {
    const Keys reached(*sizes, terms, position);
    for (i64 site = 0; site < sizes->sites; ++site) {
      keys[count] = reached[site];
      count += keys[count] >= 0;
    }
  }
  *found = count;
  return kOk;
}

// Fills pairs [positions, 2, sites] and counts [positions]. `rows` and `target_rows` give the row of each
// sorted site and target. `targets` are the output's keys in ascending order, and then the largest i64.
HA_KERNEL(ha_sparse_pairs, const Sizes* sizes, const i64* terms, const i64* rows, const i64* targets,
          const i64* target_rows, int32_t* pairs, int32_t* counts) {
  const i64 sites = sizes->sites;
  return parallel_for(sizes->positions(), row_grain(sites), [&](i64 begin, i64 end) {
    for (i64 position = begin; position < end; ++position) {
      const Keys reached(*sizes, terms, position);
      int32_t *from = pairs + 2 * position * sites, *to = from + sites;
      i64 count = 0;
      for (i64 site = 0, target = 0; site < sites; ++site) {
        const i64 key = reached[site];
        target += targets[target] < key;  // the usual step, without a branch
        while (targets[target] < key) ++target;
        from[count] = rows[site];
        to[count] = target_rows[target];
        count += targets[target] == key;
      }
      std::fill(from + count, from + sites, -1);
      std::fill(to + count, to + sites, -1);
      counts[position] = count;
    }
  });
}

}  // namespace ha
