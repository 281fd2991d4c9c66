// Threads, floating-point modes and pages.
#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <fenv.h>
#endif

#include "team.h"

namespace mxq {
namespace {

constexpr int64_t kHugePage = 2 << 20;

// torch.set_flush_denormal() acts on one thread only, and would make the bytes depend on which thread wrote them.
class DefaultFloatMode {
 public:
#ifdef __x86_64__
  DefaultFloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  DefaultFloatMode() { fegetenv(&saved_), fesetenv(FE_DFL_ENV); }
  ~DefaultFloatMode() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
#endif
};

struct Job {
  Task task;
  const void* state;
  int64_t count, grain;
  std::atomic<int64_t> next{0};
  std::atomic<int32_t> status{MXQ_OK};
};

// torch gives each thread an equal share, but cores differ and some start late. So the share only sets the size of
// the pieces, and each thread takes pieces until none is left.
void run_share(int64_t begin, int64_t end, void* opaque) {
  Job& job = *static_cast<Job*>(opaque);
  const DefaultFloatMode mode;
  const int64_t share = end - begin,
                piece = share == job.count ? share : lesser(share, greater(share / 8, 8 * job.grain));
  for (int64_t first; (first = job.next.fetch_add(piece)) < job.count;) {
    if (const int32_t status = job.task(first, lesser(first + piece, job.count), job.state)) job.status = status;
  }
}

thread_local Team* led_team = nullptr;

struct Program {
  int32_t (*run)(const void*);
  const void* state;
  Team team;
  int32_t status = MXQ_OK;
};

// torch divides a range equally among its threads, so the length of a share tells how many there are.
constexpr int64_t kTeamRange = 1 << 20;

void join_team(int64_t begin, int64_t end, void* opaque) {
  Program& program = *static_cast<Program*>(opaque);
  const DefaultFloatMode mode;
  if (const int member = program.team.arrive()) return program.team.serve(member);
  const int64_t share = end - begin;
  program.team.set_size(lesser<int64_t>((kTeamRange + share / 2) / share, Team::kMostMembers));
  led_team = &program.team;
  program.status = program.run(program.state);
  led_team = nullptr;
  program.team.dismiss();
}

}  // namespace

int32_t run_team(const mxq_context& context, int32_t (*run)(const void*), const void* state) {
  Program program{run, state, {}};
  if (!context.parallel_for) {
    join_team(0, kTeamRange, &program);
  } else if (context.parallel_for(0, kTeamRange, 1, join_team, &program)) {
    return MXQ_THREADS_FAILED;
  }
  return program.status;
}

void when_idle(IdleTask task, const void* state) {
  if (led_team) led_team->when_idle(task, state);
}

int team_size() { return led_team ? led_team->size() : 1; }

int32_t run_tasks(const mxq_context& context, int64_t count, int64_t grain, Task task, const void* state) {
  if (count <= 0) return MXQ_OK;
  if (led_team) {
    // A team's members are awake already, so smaller loops are worth sharing.
    grain = ceil_div(grain, 4);
    return context.parallel_for && count > grain ? led_team->run(count, grain, task, state) : task(0, count, state);
  }
  Job job{task, state, count, grain};
  if (!context.parallel_for || count <= grain) {
    run_share(0, count, &job);
  } else if (context.parallel_for(0, count, grain, run_share, &job)) {
    return MXQ_THREADS_FAILED;
  }
  return job.status;
}

void expect_writes(void* data, int64_t bytes) {
  if (bytes >= 2 * kHugePage) mxq_use_huge_pages(data, bytes, false);
}

}  // namespace mxq

void mxq_use_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes,
                        [[maybe_unused]] int32_t is_written) {
#ifdef MADV_HUGEPAGE
  using mxq::kHugePage;
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which needs Linux 6.1, and which older headers lack
  const uintptr_t begin = (uintptr_t(data) + kHugePage - 1) & -kHugePage, end = (uintptr_t(data) + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, is_written ? kCollapse : MADV_HUGEPAGE);
#endif
}
