// The state of a stand-in for libcupti, which the test links and the code under test loads.
#pragma once

#include <array>
#include <deque>

#include <cupti_result.h>

namespace attnd::test {

struct FakeGpu {
  CUptiResult claim = CUPTI_SUCCESS;  // The answer to a claim on its counters.
  int claims = 0;
  bool enabled = false;
  bool sampling = false;
  bool overflowed = false;                   // Until it is disabled.
  std::deque<std::array<double, 2>> buffer;  // The sectors asked of L2, and read from DRAM.
};

std::array<FakeGpu, 2>& FakeGpus();

}  // namespace attnd::test
