#include "server/store/weight.h"

#include <algorithm>

#include <zlib.h>

#include "kernels/base/status_macros.h"

namespace attnd::store {

absl::StatusOr<std::unique_ptr<StoredWeight>> StoredWeight::Begin(WeightSpec spec,
                                                                  std::shared_ptr<Device> device,
                                                                  Identity& owner,
                                                                  Clock::duration idle, Quota& kept,
                                                                  Quota& staged) {
  auto weight =
      std::make_unique<StoredWeight>(std::move(spec), std::move(device), owner, idle, kept, staged);
  const int64_t upload_bytes = weight->spec.upload_bytes();
  ATTND_TRY(weight->charge_.Add(weight->bytes));
  ATTND_TRY(weight->staged_charge_.Add(upload_bytes));
  // NOLINTNEXTLINE(modernize-avoid-c-arrays)
  weight->staged_ = std::make_unique_for_overwrite<char[]>(upload_bytes);
  return weight;
}

StoredWeight::StoredWeight(WeightSpec spec, std::shared_ptr<Device> device, Identity& owner,
                           Clock::duration idle, Quota& kept, Quota& staged)
    : spec(std::move(spec)),
      bytes(this->spec.table
                ? this->spec.matrix_bytes()
                : device->PackedBytes(this->spec.dtype, this->spec.rows(), this->spec.columns())),
      upload(std::make_shared<Lease>(owner, idle)),
      device_(std::move(device)),
      charge_(owner.Within(kept)),
      staged_charge_(owner.Within(staged)) {}

absl::Status StoredWeight::Append(int64_t offset, std::string_view data) {
  if (!finished_ && staged_ == nullptr) return Lost("weight", handle);
  if (offset < 0 || offset > spec.upload_bytes() - std::ssize(data)) {
    return Invalid("offset is ", offset, " and data has ", data.size(),
                   " bytes, but the upload is bytes 0 to ", spec.upload_bytes() - 1);
  }
  if (offset > received_) {
    return Unmet("offset is ", offset, ", but the upload has only ", received_, " bytes so far");
  }
  if (offset + std::ssize(data) <= received_) return absl::OkStatus();
  data.remove_prefix(received_ - offset);
  char* const target = &staged_[received_];
  std::ranges::copy(data, target);
  checksum_ = crc32_z(checksum_, reinterpret_cast<const Bytef*>(target), data.size());
  received_ += std::ssize(data);
  return absl::OkStatus();
}

absl::Status StoredWeight::Finish(uint32_t checksum) {
  if (finished_) {
    if (checksum == checksum_) return absl::OkStatus();
    return Invalid("crc32 is ", checksum, ", but the upload was finished with ", checksum_);
  }
  if (staged_ == nullptr) return Lost("weight", handle);
  if (received_ < spec.upload_bytes()) {
    return Unmet("the upload has ", received_, " bytes, but needs ", spec.upload_bytes());
  }
  if (checksum != checksum_) {
    Unstage();
    charge_.Remove(bytes);
    return absl::DataLossError(absl::StrCat("crc32 is ", checksum, ", but that of the bytes is ",
                                            checksum_, ": the upload is dropped"));
  }
  ATTND_TRY(MoveToDevice());
  Unstage();
  finished_ = true;
  return absl::OkStatus();
}

absl::Status StoredWeight::MoveToDevice() {
  if (!spec.table) {
    ATTND_ASSIGN(packed_, device_->Pack(spec.dtype, spec.rows(), spec.columns(), staged_.get(),
                                        spec.bias ? &staged_[spec.matrix_bytes()] : nullptr));
    return absl::OkStatus();
  }
  ATTND_ASSIGN(std::unique_ptr<Buffer> table, device_->Allocate(bytes));
  void* const target = table->data();
  ATTND_TRY(device_->Scatter({&target, 1}, staged_.get(), bytes));
  table_ = std::move(table);
  return absl::OkStatus();
}

void StoredWeight::Unstage() {
  staged_ = nullptr;
  staged_charge_.Remove(staged_charge_.amount());
}

}  // namespace attnd::store
