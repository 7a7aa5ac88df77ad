// Early returns for absl::Status.
#pragma once

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define ATTND_TRY(expression)                                         \
  do {                                                                \
    if (absl::Status tried = (expression); !tried.ok()) return tried; \
  } while (false)

#define ATTND_JOIN_(a, b) a##b
#define ATTND_JOIN(a, b) ATTND_JOIN_(a, b)

// ATTND_ASSIGN(const int n, Parse(text)) declares n, or returns Parse's error.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define ATTND_ASSIGN(target, expression)                                                  \
  auto ATTND_JOIN(result_, __LINE__) = (expression);                                      \
  if (!ATTND_JOIN(result_, __LINE__).ok()) return ATTND_JOIN(result_, __LINE__).status(); \
  target = *std::move(ATTND_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
