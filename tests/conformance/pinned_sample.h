// Gives a device a sample's tensors in pinned memory.
#pragma once

#include <cstring>

#include "tests/support/samples.h"

namespace attnd::test {

// q, k, v and out lie end to end, from `shift` bytes past an aligned address.
class PinnedSample {
 public:
  PinnedSample(Device& device, Sample& sample, size_t shift = 0)
      : sample_(sample),
        tensors_(sample.PrepareRun()),
        memory_(sample.q.size() + sample.k.size() + sample.v.size() + sample.out.size() + shift),
        pin_(device.Pin(memory_)) {
    char* next = &memory_[shift];
    const auto place = [&](const std::vector<uint8_t>& tensor) {
      return std::memcpy(std::exchange(next, next + tensor.size()), tensor.data(), tensor.size());
    };
    tensors_.q = place(sample.q);
    tensors_.k = place(sample.k);
    tensors_.v = place(sample.v);
    tensors_.out = place(sample.out);
  }

  bool pinned() const { return pin_ != nullptr; }
  const Tensors& tensors() const { return tensors_; }
  absl::Status Compare(int query_step = 1) {
    std::memcpy(sample_.out.data(), tensors_.out, sample_.out.size());
    return reference::Compare(sample_, query_step);
  }

 private:
  Sample& sample_;
  Tensors tensors_;
  std::vector<char> memory_;
  std::unique_ptr<Buffer> pin_;
};

}  // namespace attnd::test
