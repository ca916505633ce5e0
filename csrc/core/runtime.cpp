// The library links neither torch nor OpenMP. Python lends it torch's thread pool at load time.
#include <atomic>

#include "core/common.h"

namespace ha {
namespace {

int32_t (*torch_parallel_for)(i64, i64, i64, RangeFn, void*);

// Before 2.10 torch exports no parallel_for, so we start a team in the OpenMP runtime that it uses.
void (*omp_parallel)(void (*)(void*), void*, unsigned, unsigned);
int (*omp_max_threads)();

struct Team {
  i64 count, chunk;
  RangeFn fn;
  void* context;
  std::atomic<i64> next{0};
};

void work(void* data) {
  Team& team = *static_cast<Team*>(data);
  for (i64 begin; (begin = team.next.fetch_add(team.chunk)) < team.count;)
    team.fn(begin, std::min(begin + team.chunk, team.count), team.context);
}

}  // namespace

Status run_parallel(i64 count, i64 grain, RangeFn fn, void* context) {
  if (count > grain && torch_parallel_for)
    return torch_parallel_for(0, count, grain, fn, context) == 0 ? kOk : kPoolFailed;
  const i64 threads = count > grain && omp_parallel && omp_max_threads ? omp_max_threads() : 1;
  if (threads > 1) {
    Team team{count, std::max(grain, (count + threads - 1) / threads), fn, context};
    omp_parallel(work, &team, 0, 0);
  } else if (count > 0) {
    fn(0, count, context);
  }
  return kOk;
}

HA_EXPORT void ha_lend_pool(void* parallel_for, void* parallel, void* max_threads) {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  omp_parallel = reinterpret_cast<decltype(omp_parallel)>(parallel);
  omp_max_threads = reinterpret_cast<decltype(omp_max_threads)>(max_threads);
}

HA_EXPORT const char* ha_source_hash() { return HA_SOURCE_HASH; }

}  // namespace ha
