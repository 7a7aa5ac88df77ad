// What the steps of all layers have in common. It is validated once, and serves one step at a time.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "kernels/api/visibility.h"
#include "server/store/kv/sequence_lock.h"

namespace attnd::store {

// One layer group's part of a batch in a caller's pool.
struct CallerTables {
  PageTable table;  // [sequences, width], or null. No row is too short for its keys.
  int32_t width = 0;
  std::optional<std::vector<Slot>> slots;  // In range, and all different.
  uint64_t slots_digest = 0;
  // For each sequence, entries that an earlier step has found to name pages.
  std::vector<KeyRange> checked;
};

// The same in the server's pool: a copy of the sequences' tables, kept until one of them changes.
struct ServerTables {
  struct Origin {
    int32_t entry = 0;  // The sequence's first in `table`.
    int32_t key = 0;    // The key that this entry starts with.
  };

  PageTable table;
  std::vector<Origin> origins;
  uint64_t version = 0;         // The sum of the tables' versions.
  int64_t charged_entries = 0;  // To Batch::charge.
};

// Tokens [position, position + count) of a sequence in the server's pool.
struct Append {
  int32_t position = 0;
  int32_t count = 0;

  int32_t end() const { return position + count; }
  bool operator==(const Append&) const = default;
};

// Each token's row of a fused step's rotary table.
struct Positions {
  void Add(int64_t position) {
    lowest = std::min(lowest, position);
    highest = std::max(highest, position);
    rows.push_back(static_cast<int32_t>(std::clamp<int64_t>(position, 0, kMaxFeatures)));
  }

  bool given = false;  // Otherwise the first fused step lists those of the queries.
  std::vector<int32_t> rows;
  int64_t lowest = 0;  // Of 0 and the rows, before those were clamped.
  int64_t highest = 0;
};

// As StepPhase in attnd.proto.
enum class StepPhase : uint8_t { kWhole, kCheck, kReserve, kPart };

struct Batch {
  explicit Batch(const Budget& budget) : charge(budget) {}

  int32_t queries() const {
    return sequences.empty() ? 0 : sequences.back().query_row + sequences.back().queries;
  }

  // Whether it describes a step that is still to come, so that its own steps have no tokens.
  bool announces() const { return phase == StepPhase::kCheck || phase == StepPhase::kReserve; }
  const std::vector<Sequence>& described() const { return announces() ? announced : sequences; }

  Charge charge;
  StepPhase phase = StepPhase::kWhole;
  Selection selection;
  std::vector<Sequence> sequences;  // With all their keys. One with no queries has none.
  std::vector<Sequence> announced;  // In place of those, if it announces a step.
  std::vector<uint8_t> masks;
  Positions positions;

  std::vector<CallerTables> caller_tables;  // For each group.

  std::vector<Append> appends;  // For each sequence.
  int64_t appended = 0;
  std::vector<ServerTables> server_tables;  // For each group.
};

}  // namespace attnd::store
