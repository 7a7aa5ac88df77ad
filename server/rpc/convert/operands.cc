#include "server/rpc/convert/operands.h"

#include "kernels/base/status_macros.h"

namespace attnd::rpc {
namespace {

std::string Where(std::string_view gpu) {
  return gpu.empty() ? "on the host" : "in a region on " + std::string(gpu);
}

}  // namespace

absl::StatusOr<const store::RegionUse*> Operands::Use(store::Handle handle) {
  const auto found = std::ranges::find(uses_, handle, &store::RegionUse::handle);
  if (found != uses_.end()) return &*found;
  ATTND_ASSIGN(std::shared_ptr<store::Region> region, store_.regions().Find(caller_, handle));
  return &uses_.emplace_back(std::move(region));
}

absl::StatusOr<Operands::Extent> Operands::Locate(const Field& field,
                                                  const v1::RegionSlice& slice) {
  ATTND_ASSIGN(const store::RegionUse* const use, Use(slice.region()));
  if (slice.generation() != use->generation()) {
    return absl::AbortedError(absl::StrCat(field.str(), ".generation is ", slice.generation(),
                                           ", but the region's is ", use->generation()));
  }
  const store::RegionMemory& memory = use->memory();
  ATTND_TRY(InRange(field.Dot("size"), slice.size(), 0, memory.size));
  ATTND_TRY(InRange(field.Dot("offset"), slice.offset(), 0, memory.size - slice.size()));
  ATTND_TRY(CheckAligned(field.Dot("offset"), slice.offset()));
  return extents_.emplace_back(
      Extent{static_cast<char*>(memory.buffer->data()) + slice.offset(), slice.size(), &memory});
}

absl::Status Operands::Place(const char* name, int64_t bytes, std::string_view gpu) {
  if (bytes == 0) return absl::OkStatus();
  if (first_placed_ == nullptr) {
    first_placed_ = name;
    gpu_ = gpu;
  }
  if (gpu == gpu_) return absl::OkStatus();
  return Invalid(name, " is ", Where(gpu), ", but must be ", Where(gpu_), ", as ", first_placed_,
                 " is");
}

absl::StatusOr<const void*> Operands::OnHost(const Field& field, const v1::Tensor& tensor) {
  if (!tensor.has_slice()) return tensor.data().data();
  ATTND_ASSIGN(const Extent extent, Locate(field.Dot("slice"), tensor.slice()));
  if (extent.memory->device.empty()) return extent.data;
  return Invalid(field.str(), " is ", Where(extent.memory->device), ", but must be on the host");
}

absl::StatusOr<const void*> Operands::Input(const char* name, const v1::Tensor& tensor) {
  if (!tensor.has_slice()) {
    ATTND_TRY(Place(name, std::ssize(tensor.data()), ""));
    return tensor.data().data();
  }
  ATTND_ASSIGN(const Extent extent, Locate(Field(name).Dot("slice"), tensor.slice()));
  ATTND_TRY(Place(name, extent.bytes, extent.memory->device));
  return extent.data;
}

absl::StatusOr<void*> Operands::Output(const char* name, const v1::RegionSlice& slice,
                                       int64_t bytes) {
  ATTND_TRY(InRange(Field(name).Dot("size"), slice.size(), bytes, bytes));
  ATTND_ASSIGN(const Extent output, Locate(name, slice));
  ATTND_TRY(Place(name, bytes, output.memory->device));
  for (const Extent& other : std::span(extents_.data(), extents_.size() - 1)) {
    if (other.memory == output.memory &&
        std::max(other.data, output.data) <
            std::min(other.data + other.bytes, output.data + bytes)) {
      return Invalid(name, " at offset ", slice.offset(), " overlaps the call's tensor at offset ",
                     slice.offset() + (other.data - output.data));
    }
  }
  return output.data;
}

absl::Status Operands::OutputInResponse(const char* name, int64_t bytes) {
  return Place(name, bytes, "");
}

absl::StatusOr<store::StoredWeight*> Operands::WeightOf(store::Handle handle) {
  ATTND_ASSIGN(store::WeightUse use, store_.weights().Find(caller_, handle));
  return &weights_.emplace_back(std::move(use)).weight();
}

absl::StatusOr<const Signal*> Operands::EventOf(store::Handle region) {
  if (region == 0) return nullptr;
  ATTND_ASSIGN(const store::RegionUse* const use, Use(region));
  if (use->memory().signal != nullptr) return use->memory().signal.get();
  return Invalid("regions.await_event_of is ", region, ", which was registered without an event");
}

int64_t Operands::bytes_in_host_regions() const {
  int64_t bytes = 0;
  for (const Extent& extent : extents_) bytes += extent.memory->device.empty() ? extent.bytes : 0;
  return bytes;
}

absl::Status Operands::CheckDevice(const char* field, const std::string& device) const {
  if (gpu_.empty() || gpu_ == device) return absl::OkStatus();
  return Invalid(first_placed_, " is ", Where(gpu_), ", but ", field, " is ", device);
}

}  // namespace attnd::rpc
