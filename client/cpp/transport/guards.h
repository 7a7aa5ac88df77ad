// Fences that stop an abandoned call from later writing to a region or to a caller's pool.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "attnd/v1/attnd.pb.h"
#include "client/cpp/base/budget.h"
#include "client/cpp/transport/wire.h"

namespace attnd::client {

class Connection;

// An input as it travels: in the region that its header names, or as the bytes of a host view.
struct Operand {
  static std::optional<Operand> Of(const v1::Tensor& tensor, bool present);
  static std::optional<Operand> Of(const TensorView& view);

  v1::Tensor header;
  TensorView data;
};

// A region is busy while `wanted` is above `fenced`.
struct Generations {
  // Fences up to `generation`, unless that has been done.
  absl::Status Reach(uint64_t generation, Connection& connection, const Budget& budget);

  uint64_t region = 0;
  std::atomic<uint64_t> wanted = 0;
  std::atomic<uint64_t> fenced = 0;
};

class RegionTable {
 public:
  // The entry lasts as long as the pointer.
  std::shared_ptr<Generations> Add(uint64_t region);
  std::shared_ptr<Generations> Find(uint64_t region);

 private:
  std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<Generations>> regions_;
};

// The regions of one attempt at a call. Slices of regions that the connection does not know are
// left as they are.
class RegionGuard {
 public:
  // Retries a call. Each time, `encode` builds the request and stamps all of its slices, busy
  // regions are fenced, and `send` sends it. A call that ends in doubt leaves its regions busy.
  static absl::Status Run(Connection& connection, const Budget& budget,
                          absl::FunctionRef<void(RegionGuard&, Encoder&)> encode,
                          absl::FunctionRef<absl::Status(const Encoder&)> send);

  // These set the current generation, and return whether that changed anything.
  bool Stamp(v1::RegionSlice& slice);
  bool Stamp(v1::Tensor& tensor);
  void Stamp(v1::RegionUse& use);

  // Adds a tensor to `encoder` as field `number`, stamped or borrowed, unless it is absent.
  void Encode(int number, std::optional<Operand>& tensor, Encoder& encoder);

 private:
  struct Use {
    std::shared_ptr<Generations> generations;
    uint64_t stamp = 0;
  };

  explicit RegionGuard(RegionTable& table) : table_(table) {}

  RegionTable& table_;
  std::vector<Use> uses_;
};

// Runs `write` on a caller's pool, with a writer of its own and a fresh number. If an earlier write
// of this process to the pool failed, its writer is first moved on by an empty write, so that it
// cannot land after this one.
absl::Status WriteInOrder(Connection& connection, uint64_t pool, const Budget& budget,
                          absl::FunctionRef<absl::Status(const v1::WriteOrder&)> write);

// The two halves of that. A write is `settled` if it cannot be still on its way.
absl::StatusOr<v1::WriteOrder> BeginWrite(Connection& connection, uint64_t pool,
                                          const Budget& budget);
void EndWrite(uint64_t pool, v1::WriteOrder order, bool settled);

// Rising numbers for the writes to a server's pool. Their random start keeps another source's
// write from passing for a retry of one of these. Thread-safe.
class WriteNumbers {
 public:
  // Those of NextWriteNumber.
  static WriteNumbers& OfProcess();
  // These differ from another such source's in their low bits, and all start about as low.
  static std::unique_ptr<WriteNumbers> Separate();

  WriteNumbers(uint64_t start, uint64_t stride) : last_(start), stride_(stride) {}

  uint64_t Next() { return last_ += stride_; }
  // Makes further numbers higher than `seen`.
  void Outnumber(uint64_t seen);

 private:
  std::atomic<uint64_t> last_;
  const uint64_t stride_;
};

}  // namespace attnd::client
