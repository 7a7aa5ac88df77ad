// The layers of one step as one write.
#pragma once

#include <list>
#include <vector>

#include "server/store/kv/step.h"

namespace attnd::store {

// It borrows its arguments, and needs the lock's turn from Reserve on. Destroying it undoes what is
// not committed: the sequences get back their lengths and pages. Slots of a caller's pool stay as
// they were written.
class Transaction {
 public:
  Transaction(const SequenceLock& held, Batch& batch, WriteOrder order)
      : held_(held), batch_(batch), order_(order) {}
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  // Takes every group's pages, so that no layer needs any. It blocks while it copies shared ones.
  absl::Status Reserve();
  // `layer` has been reserved. Its tokens count from now on, and it needs no Commit.
  void Add(Step& layer);
  void Commit();

 private:
  absl::Status ReserveGroups(StepSpec::Scope scope);

  const SequenceLock& held_;
  Batch& batch_;
  const WriteOrder order_;
  std::list<Step> groups_;
  std::vector<const Layer*> written_;
};

}  // namespace attnd::store
