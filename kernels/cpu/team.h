// A team keeps torch's threads inside one parallel region for many short loops. Opening a region for each would cost
// microseconds, and would wait for every thread, even one whose core the system has given to another process.
//
// The first thread to arrive leads: it runs the program, and posts each loop as a share of pieces for as many members
// as the loop can occupy. A member works through its share from the front, and then takes what is left of its
// neighbours' from the back, which leaves them the memory that they have prefetched. The leader looks at every share,
// so a loop waits only for members that have started on it.
#pragma once

#include <sched.h>

#include <atomic>

#include "isa.h"

namespace mxq {

class Team {
 public:
  static constexpr int kMostMembers = 256;

  // The caller's number. The leader's is 0.
  int arrive() { return arrived_++; }

  // For the leader.
  void set_size(int size) { size_ = size; }
  int size() const { return size_; }
  void dismiss() { dismissed_ = true; }

  void when_idle(IdleTask task, const void* state) {
    idle_task_.store(task, std::memory_order_relaxed);
    idle_state_.store(state, std::memory_order_release);
  }

  int32_t run(int64_t count, int64_t grain, Task task, const void* state) {
    const int members = lesser<int64_t>(size_, ceil_div(count, grain));
    const int32_t pieces = lesser(kMostPieces, ceil_div(count, members * grain));
    unfinished_.store(members * pieces, std::memory_order_relaxed);
    for (int member = members - 1; member >= 0; --member) {
      Share& share = shares_[member];
      share.task = task, share.count = count, share.pieces = pieces, share.all_pieces = members * pieces;
      share.state.store(state, std::memory_order_relaxed);
      share.claims.store(pieces * kOneLeft, std::memory_order_release);
    }
    work(0, members);
    wait_until(0, leader_idle_, [&] { return unfinished_.load(std::memory_order_acquire) == 0; });
    return status_.load(std::memory_order_relaxed) ? status_.exchange(MXQ_OK) : MXQ_OK;
  }

  // For the other members. Returns when the team is dismissed.
  void serve(int member) {
    for (Idle idle; member < kMostMembers;) {
      wait_until(member, idle, [&] { return shares_[member].has_pieces() || dismissed_; });
      if (dismissed_) return;
      __builtin_prefetch(shares_[member].state.load(std::memory_order_relaxed));
      work(member, lesser(size_, 1 + kNeighbours));
    }
  }

 private:
  // If every member looked at every share, a loop would move a cache line for each pair of members.
  static constexpr int kNeighbours = 3, kSpins = 8000;
  static constexpr int64_t kMostPieces = 32, kStarted = 1 << 8, kOneLeft = 1 << 16;

  // How far a member is with the idle task.
  struct Idle {
    const void* state = nullptr;
    int step = -1;  // once it is done
  };

  template <class Condition>
  void wait_until(int member, Idle& idle, Condition condition) {
    for (int spins = 0; !condition();) {
      if (const void* state = idle_state_.load(std::memory_order_acquire); state != idle.state) idle = {state, 0};
      if (idle.step >= 0) {
        const bool more = idle_task_.load(std::memory_order_relaxed)(idle.state, member, size_, idle.step);
        idle.step = more ? idle.step + 1 : -1;
        continue;
      }
      // After some 100 microseconds the awaited thread is probably not running, and may need this core.
      spins < kSpins ? ++spins : sched_yield();
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }

  // Runs pieces from `shares` shares, the member's own first.
  void work(int member, int shares) {
    int64_t done = 0;
    for (int i = 0; i < shares; ++i) {
      const int owner = (member + i) % size_;
      for (Share& share = shares_[owner]; i ? share.has_spare_pieces() : share.has_pieces(); ++done) {
        const int64_t claims = share.claims.fetch_sub(kOneLeft - (i ? 1 : kStarted), std::memory_order_acquire);
        if (claims < kOneLeft) break;
        // The loop is read only once a piece is claimed: the leader posts no other until that piece is counted.
        const int64_t left = claims / kOneLeft, stolen = claims % kStarted;
        const int64_t piece = (owner + 1) * share.pieces - stolen - (i ? 1 : left);
        const int64_t begin = ceil_div(piece * share.count, share.all_pieces),
                      end = ceil_div((piece + 1) * share.count, share.all_pieces);
        const void* const state = share.state.load(std::memory_order_relaxed);
        if (const int32_t status = begin < end ? share.task(begin, end, state) : MXQ_OK) status_ = status;
      }
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

  // Reading what another core has written can take 100 ns, so each share has a copy of the loop in its own cache line.
  struct alignas(128) Share {
    bool has_pieces() const { return claims.load(std::memory_order_acquire) >= kOneLeft; }

    // An owner that is at work has prefetched its next piece, and will finish it sooner than anyone else would.
    bool has_spare_pieces() const {
      const int64_t now = claims.load(std::memory_order_relaxed);
      return now >= (now % kOneLeft >= kStarted ? 2 : 1) * kOneLeft;
    }

    // kOneLeft times the pieces left, plus kStarted times those taken from the front, plus those taken from the back
    std::atomic<int64_t> claims{0};
    std::atomic<const void*> state{nullptr};
    Task task;
    int64_t count;
    int32_t pieces, all_pieces;
  };

  alignas(64) std::atomic<int64_t> unfinished_{0};
  std::atomic<int32_t> status_{MXQ_OK};
  alignas(64) Idle leader_idle_;
  alignas(64) std::atomic<IdleTask> idle_task_{nullptr};
  std::atomic<const void*> idle_state_{nullptr};
  alignas(64) std::atomic<bool> dismissed_{false};
  std::atomic<int> arrived_{0};
  int size_ = 1;
  Share shares_[kMostMembers];
};

}  // namespace mxq
