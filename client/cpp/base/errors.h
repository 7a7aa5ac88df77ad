// Making and classifying the library's errors.
#pragma once

#include <array>
#include <cerrno>
#include <string>
#include <system_error>

#include "absl/functional/function_ref.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace attnd::client {

// Detail that a status carries as a payload, beside its code.
enum class ErrorTag : uint8_t {
  kBusy,
  kDraining,
  kGone,      // Nothing listens.
  kFinal,     // Something other than the server has answered, so the call is not tried again.
  kReleased,  // A channel's step has failed, and its end will say why.
  kTorn,      // A step could not be undone.
};

// The first two are the server's trailers too.
inline const char* NameOf(ErrorTag tag) {
  constexpr std::array kNames = {"attnd-busy",  "attnd-draining", "attnd-gone",
                                 "attnd-final", "attnd-released", "attnd-torn"};
  return kNames[static_cast<size_t>(tag)];
}

inline absl::Status Tagged(ErrorTag tag, absl::Status error) {
  error.SetPayload(NameOf(tag), absl::Cord());
  return error;
}

inline bool Has(ErrorTag tag, const absl::Status& status) {
  return status.GetPayload(NameOf(tag)).has_value();
}

template <typename... Words>
absl::Status Refuse(const Words&... words) {
  return absl::InvalidArgumentError(absl::StrCat(words...));
}

inline absl::Status WrongSize() {
  return absl::InternalError("the server answered with a tensor or a list of the wrong size");
}

inline std::string LastSystemError() { return std::generic_category().message(errno); }

// Whether the server may have carried out a failed call, or may do so yet.
inline bool IsInDoubt(const absl::Status& status) {
  return absl::IsDeadlineExceeded(status) || absl::IsCancelled(status) ||
         absl::IsUnavailable(status) || absl::IsInternal(status) || absl::IsUnknown(status);
}

// The same error, between two texts.
inline absl::Status Reworded(const std::string& before, const absl::Status& error,
                             const std::string& after = "") {
  absl::Status reworded(error.code(), absl::StrCat(before, error.message(), after));
  error.ForEachPayload(
      [&](absl::string_view name, const absl::Cord& value) { reworded.SetPayload(name, value); });
  return reworded;
}

inline absl::Status WithNote(const absl::Status& error, const std::string& note) {
  return Reworded("", error, " (" + note + ")");
}

// A step's `error`, which also tells of an `undo` that has failed.
inline absl::Status WithUndo(const absl::Status& error, const absl::Status& undo) {
  if (!Has(ErrorTag::kTorn, undo) || Has(ErrorTag::kTorn, error)) return error;
  if (error.ok()) return undo;
  return Tagged(
      ErrorTag::kTorn,
      WithNote(error, "layers of the step may stand: truncate its sequences to their positions"));
}

}  // namespace attnd::client
