#include "client/cpp/transport/guards.h"

#include <algorithm>

#include "client/cpp/transport/connection.h"

namespace attnd::client {
namespace {

// The writes of one process, whichever client, thread or stream makes them.
struct WriteLog {
  WriteNumbers numbers{RandomId() >> 32, 1};
  std::mutex mutex;
  std::vector<uint64_t> idle_writers;  // They are reused, since the server remembers them.
  std::multimap<uint64_t, v1::WriteOrder> fences;  // The empty writes that are due, by pool.
};

absl::Status SendFences(WriteLog& log, Connection& connection, uint64_t pool,
                        const Budget& budget) {
  std::unique_lock lock(log.mutex);
  while (log.fences.contains(pool)) {
    // It stays listed meanwhile, so that other threads' writes wait for it too.
    v1::CopyPagesRequest nothing;
    nothing.set_pool(pool);
    *nothing.mutable_order() = log.fences.find(pool)->second;
    lock.unlock();
    absl::Status status =
        connection.Call<v1::CopyPagesResponse>("CopyPages", nothing, budget).status();
    // FAILED_PRECONDITION means that the pool is not a caller's, which the write will say better.
    if (!status.ok() && !absl::IsAborted(status) && !absl::IsFailedPrecondition(status))
      return status;
    lock.lock();
    const auto sent = [&](const auto& entry) {
      return entry.second.number() == nothing.order().number();
    };
    if (std::erase_if(log.fences, sent) > 0) log.idle_writers.push_back(nothing.order().writer());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Generations::Reach(uint64_t generation, Connection& connection, const Budget& budget) {
  uint64_t known = fenced;
  if (known >= generation) return absl::OkStatus();
  v1::FenceRegionRequest request;
  request.set_region(region);
  request.set_generation(generation);
  ATTND_TRY(connection.Call<v1::FenceRegionResponse>("FenceRegion", request, budget).status());
  while (known < generation && !fenced.compare_exchange_weak(known, generation)) continue;
  return absl::OkStatus();
}

std::shared_ptr<Generations> RegionTable::Add(uint64_t region) {
  auto generations = std::make_shared<Generations>();
  generations->region = region;
  const std::lock_guard lock(mutex_);
  std::erase_if(regions_, [](const auto& entry) { return entry.second.expired(); });
  regions_[region] = generations;
  return generations;
}

std::shared_ptr<Generations> RegionTable::Find(uint64_t region) {
  const std::lock_guard lock(mutex_);
  const auto found = regions_.find(region);
  return found == regions_.end() ? nullptr : found->second.lock();
}

absl::Status RegionGuard::Run(Connection& connection, const Budget& budget,
                              absl::FunctionRef<void(RegionGuard&, Encoder&)> encode,
                              absl::FunctionRef<absl::Status(const Encoder&)> send) {
  const auto overtaken = [](const Use& use) { return use.generations->wanted != use.stamp; };
  return Retry(budget, [&]() -> absl::Status {
    while (true) {
      RegionGuard guard(connection.regions());
      Encoder encoder;
      encode(guard, encoder);
      for (const Use& use : guard.uses_) {
        if (use.generations->fenced >= use.stamp) continue;
        ATTND_TRY(use.generations->Reach(use.stamp, connection, budget.Once()));
      }
      absl::Status status = send(encoder);
      if (IsInDoubt(status)) {
        for (const Use& use : guard.uses_) ++use.generations->wanted;
      }
      // Another thread's fence refuses this call as if it were late.
      if (!absl::IsAborted(status) || std::ranges::none_of(guard.uses_, overtaken)) return status;
    }
  });
}

bool RegionGuard::Stamp(v1::RegionSlice& slice) {
  auto use = std::ranges::find(uses_, slice.region(),
                               [](const Use& known) { return known.generations->region; });
  if (use == uses_.end()) {
    const std::shared_ptr<Generations> generations = table_.Find(slice.region());
    if (generations == nullptr) return false;
    use = uses_.insert(use, {generations, generations->wanted});
  }
  const bool changed = slice.generation() != use->stamp;
  slice.set_generation(use->stamp);
  return changed;
}

bool RegionGuard::Stamp(v1::Tensor& tensor) {
  return tensor.has_slice() && Stamp(*tensor.mutable_slice());
}

void RegionGuard::Stamp(v1::RegionUse& use) {
  if (use.has_out()) Stamp(*use.mutable_out());
  if (use.has_lse()) Stamp(*use.mutable_lse());
}

void RegionGuard::Encode(int number, std::optional<Operand>& tensor, Encoder& encoder) {
  if (!tensor) return;
  if (!tensor->header.has_slice()) return encoder.AddTensor(number, tensor->header, tensor->data);
  Stamp(tensor->header);
  encoder.AddField(number, tensor->header);
}

std::optional<Operand> Operand::Of(const v1::Tensor& tensor, bool present) {
  if (!present) return std::nullopt;
  return Operand{tensor.has_slice() ? tensor : HeaderOf(TensorView::Of(tensor)),
                 BytesView(tensor.data())};
}

std::optional<Operand> Operand::Of(const TensorView& view) {
  if (!view) return std::nullopt;
  return Operand{HeaderOf(view), view};
}

absl::StatusOr<v1::WriteOrder> BeginWrite(Connection& connection, uint64_t pool,
                                          const Budget& budget) {
  WriteLog& log = OfThisProcess<WriteLog>();
  ATTND_TRY(SendFences(log, connection, pool, budget));
  v1::WriteOrder order;
  {
    const std::lock_guard lock(log.mutex);
    order.set_writer(log.idle_writers.empty() ? RandomId() : log.idle_writers.back());
    if (!log.idle_writers.empty()) log.idle_writers.pop_back();
  }
  order.set_number(NextWriteNumber());
  return order;
}

void EndWrite(uint64_t pool, v1::WriteOrder order, bool settled) {
  WriteLog& log = OfThisProcess<WriteLog>();
  const std::lock_guard lock(log.mutex);
  if (settled) {
    log.idle_writers.push_back(order.writer());
  } else {
    order.set_number(NextWriteNumber());
    log.fences.emplace(pool, order);
  }
}

absl::Status WriteInOrder(Connection& connection, uint64_t pool, const Budget& budget,
                          absl::FunctionRef<absl::Status(const v1::WriteOrder&)> write) {
  ATTND_ASSIGN(const v1::WriteOrder order, BeginWrite(connection, pool, budget));
  absl::Status status = write(order);
  // Even a refusal may follow an attempt that is still on its way.
  EndWrite(pool, order, status.ok() || absl::IsNotFound(status));
  return status;
}

uint64_t NextWriteNumber() { return WriteNumbers::OfProcess().Next(); }

WriteNumbers& WriteNumbers::OfProcess() { return OfThisProcess<WriteLog>().numbers; }

std::unique_ptr<WriteNumbers> WriteNumbers::Separate() {
  constexpr uint64_t kStride = 1 << 24;
  // From here, the size of a number on the wire stays the same for 260,000 writes.
  constexpr uint64_t kLeast = uint64_t{1} << 35;
  return std::make_unique<WriteNumbers>(kLeast + RandomId() % kStride, kStride);
}

void WriteNumbers::Outnumber(uint64_t seen) {
  // A number near the end of the range would make the counter wrap, and fail every other write.
  if (seen > UINT64_MAX / 2) return;
  for (uint64_t known = last_; known < seen;) {
    last_.compare_exchange_weak(known, known + ((seen - known) / stride_ + 1) * stride_);
  }
}

}  // namespace attnd::client
