// Asks the processor to bring memory into its cache before it is needed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nccl_profiler {

// The memory need not exist.
template <size_t kBytes>
[[gnu::always_inline]] inline void prefetch(const void* first) {
  constexpr size_t kCacheLine = 64;
#pragma GCC unroll 16
  for (size_t at = 0; at < kBytes; at += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(first) + at));
  // GCC takes a function that only prefetches for one without effect, and drops the calls to it.
  asm volatile("");
}

}  // namespace nccl_profiler
