#include "server/engine/queue/admission.h"

#include <algorithm>

#include "server/base/errors.h"

namespace attnd::engine {
namespace {

// What a call costs beyond its messages. It bounds the number of tiny calls as well.
constexpr int64_t kCallBytes = 16 << 10;
constexpr int64_t kHeldPerFreeByte = 3;

}  // namespace

Admission::Reservation::Reservation(Admission& admission, const store::Identity& caller)
    : admission_(admission), caller_(caller) {}

absl::Status Admission::Reservation::Open(int64_t bytes, int64_t spare,
                                          std::function<void()> admitted) {
  const std::lock_guard lock(admission_.mutex_);
  if (admission_.draining_) return ShuttingDown();
  Tenant& tenant = admission_.tenants_[&caller_];
  tenant.named = !caller_.name.empty();
  tenant_ = &tenant;
  bytes += kCallBytes;
  const int64_t most = admission_.MostFor(tenant);
  if (bytes > most) return admission_.Refusal(*this, bytes);
  spare_ = std::min(spare, most - bytes);
  bytes += spare_;
  if (admission_.Fits(*this, bytes) && admission_.MayPass(tenant, bytes, admitted != nullptr)) {
    admission_.Change(*this, bytes);
    return absl::OkStatus();
  }
  if (admitted != nullptr) {
    if (tenant.waiters.empty()) admission_.waiting_.push_back(&tenant);
    tenant.waiters.push_back(this);
    wanted_ = bytes;
    admitted_ = std::move(admitted);
  }
  return admission_.Refusal(*this, bytes);
}

absl::Status Admission::Reservation::Add(int64_t bytes) {
  const std::lock_guard lock(admission_.mutex_);
  const int64_t more = std::max<int64_t>(bytes - spare_, 0);
  if (more > 0 && !admission_.Fits(*this, more)) return admission_.Refusal(*this, more);
  spare_ -= bytes - more;
  admission_.Change(*this, more);
  return absl::OkStatus();
}

void Admission::Reservation::ReleaseSpare() {
  std::unique_lock lock(admission_.mutex_);
  if (spare_ > 0) Release(std::move(lock), std::exchange(spare_, 0));
}

Admission::Reservation::~Reservation() {
  if (tenant_ == nullptr) return;
  std::unique_lock lock(admission_.mutex_);
  if (wanted_ > 0) admission_.LeaveLine(*this);
  Release(std::move(lock), bytes_);
}

void Admission::Reservation::Release(std::unique_lock<std::mutex> lock, int64_t bytes) {
  admission_.Change(*this, -bytes);
  std::vector<std::function<void()>> admitted;
  while (Reservation* const next = admission_.NextToAdmit()) {
    admission_.Change(*next, next->wanted_);
    admitted.push_back(std::move(next->admitted_));
    admission_.LeaveLine(*next);
  }
  if (admission_.held_ == 0) admission_.emptied_.notify_all();
  lock.unlock();
  for (const std::function<void()>& tell : admitted) tell();
}

int64_t Admission::MostFor(const Tenant& tenant) const {
  return tenant.named ? limit_ / (kHeldPerFreeByte + 1) * kHeldPerFreeByte : limit_;
}

bool Admission::Fits(const Reservation& reservation, int64_t more) const {
  const Tenant& tenant = *reservation.tenant_;
  const int64_t left = limit_ - held_ - more;
  if (left < 0 || tenant.held + more > MostFor(tenant)) return false;
  const bool only_call = tenant.held == reservation.bytes_;
  return !tenant.named || only_call || tenant.held + more <= kHeldPerFreeByte * left;
}

// The first waiting call may need room that will not come soon. So it holds up only the calls that
// would take much of the room that it waits for.
bool Admission::MayPass(const Tenant& tenant, int64_t bytes, bool can_wait) const {
  const Tenant* const first = NextInLine();
  if (first == nullptr) return true;
  if (first == &tenant) return !can_wait || bytes <= limit_ / 32;
  return tenant.held < first->held || tenant.held + bytes <= first->held + limit_ / 8;
}

Admission::Reservation* Admission::NextToAdmit() const {
  const auto fits = [this](const Reservation* call) { return Fits(*call, call->wanted_); };
  const Tenant* const first = NextInLine();
  if (first != nullptr && fits(first->waiters.front())) return first->waiters.front();
  for (const Tenant* tenant : waiting_) {
    Reservation* const call = tenant->waiters.front();
    if (fits(call) && MayPass(*tenant, call->wanted_, true)) return call;
  }
  return nullptr;
}

Admission::Tenant* Admission::NextInLine() const {
  return waiting_.empty() ? nullptr : *std::ranges::min_element(waiting_, {}, &Tenant::held);
}

void Admission::Change(Reservation& reservation, int64_t bytes) {
  reservation.bytes_ += bytes;
  reservation.tenant_->held += bytes;
  held_ += bytes;
  gauge_.Set(static_cast<double>(held_));
}

// The call's identity goes to the back, so identities that hold equal bytes take turns.
void Admission::LeaveLine(Reservation& reservation) {
  Tenant* const tenant = reservation.tenant_;
  reservation.wanted_ = 0;
  tenant->waiters.erase(std::ranges::find(tenant->waiters, &reservation));
  std::erase(waiting_, tenant);
  if (!tenant->waiters.empty()) waiting_.push_back(tenant);
}

absl::Status Admission::Refusal(const Reservation& reservation, int64_t more) const {
  const Tenant& tenant = *reservation.tenant_;
  const int64_t needed = reservation.bytes_ + more;
  const std::string cause = absl::StrCat(
      "the call needs ", needed, " bytes, other calls hold ", held_ - reservation.bytes_,
      tenant.named ? ", an identity leaves a quarter of the queue to others" : "",
      ", and --max-queue-bytes is ", limit_);
  return needed <= MostFor(tenant) ? Busy(cause, ": try again later")
                                   : Exhausted(cause, ": split the call");
}

int64_t Admission::held_bytes() const {
  const std::lock_guard lock(mutex_);
  return held_;
}

bool Admission::Drain(Seconds grace) {
  std::unique_lock lock(mutex_);
  draining_ = true;
  return emptied_.wait_for(lock, grace, [this] { return held_ == 0; });
}

}  // namespace attnd::engine
