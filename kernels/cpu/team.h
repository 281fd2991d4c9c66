// A team keeps torch's threads inside one parallel region for many short loops. Opening a region for each would cost
// microseconds, and would wait for every thread, even one whose core the system has given to another process.
//
// The first thread to arrive leads: it runs the program and posts each loop as a share of pieces for every member.
// Members work through their own share, and then through what is left of the others'. So a loop waits only for pieces
// that have been started.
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

  int32_t run(int64_t count, int64_t grain, Task task, const void* state) {
    constexpr int64_t kMostPieces = 16;
    loop_ = {task, state, count, lesser(kMostPieces, ceil_div(count, size_ * grain))};
    status_.store(MXQ_OK, std::memory_order_relaxed);
    unfinished_.store(size_ * loop_.pieces, std::memory_order_relaxed);
    for (int member = size_ - 1; member >= 0; --member)
      shares_[member].left.store(loop_.pieces, std::memory_order_release);
    work(0);
    wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
    return status_.load(std::memory_order_relaxed);
  }

  // For the other members. Returns when the team is dismissed.
  void serve(int member) {
    while (member < kMostMembers) {
      wait_until([&] { return shares_[member].left.load(std::memory_order_acquire) > 0 || dismissed_; });
      if (dismissed_) return;
      work(member);
    }
  }

 private:
  template <class Condition>
  static void wait_until(Condition condition) {
    // After some microseconds the awaited thread is probably not running, and may need this core.
    for (int spins = 0; !condition(); spins = lesser(spins + 1, kSpins)) {
      if (spins == kSpins) sched_yield();
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }

  void work(int member) {
    int64_t done = 0;
    for (int i = 0; i < size_; ++i) {
      const int owner = (member + i) % size_;
      std::atomic<int64_t>& left = shares_[owner].left;
      // loop_ is read only once a piece is claimed: the leader posts no other loop until that piece is counted.
      for (int64_t claim;
           left.load(std::memory_order_relaxed) > 0 && (claim = left.fetch_sub(1, std::memory_order_acquire)) > 0;
           ++done) {
        const int64_t piece = (owner + 1) * loop_.pieces - claim, total = size_ * loop_.pieces;
        const int64_t begin = ceil_div(piece * loop_.count, total), end = ceil_div((piece + 1) * loop_.count, total);
        if (const int32_t status = begin < end ? loop_.task(begin, end, loop_.state) : MXQ_OK) status_ = status;
      }
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

  static constexpr int kSpins = 1000;

  struct {
    Task task;
    const void* state;
    int64_t count, pieces;  // `pieces` in each share
  } loop_;
  int size_ = 1;
  std::atomic<int32_t> status_{MXQ_OK};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<bool> dismissed_{false};
  std::atomic<int> arrived_{0};
  struct alignas(64) {
    std::atomic<int64_t> left{0};
  } shares_[kMostMembers];
};

}  // namespace mxq
