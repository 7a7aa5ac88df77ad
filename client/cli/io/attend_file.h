// Turns the tensors of `attnctl attend`'s file into a request.
#pragma once

#include <cstdint>
#include <optional>

#include "client/cli/io/safetensors.h"

namespace attnd::cli {

// PyTorch's [batch, heads, tokens, D] layout.
class DenseBatch {
 public:
  DenseBatch(const StoredTensor& q, const StoredTensor& k, const StoredTensor& v);

  void AddSequences(v1::AttendRequest& request) const;
  static void ToRagged(StoredTensor& tensor);
  // The same for index lists, which may lack the heads.
  void ListsToRagged(StoredTensor& indices) const;
  // For a tensor with a row for each query.
  void FromRagged(StoredTensor& tensor) const;

 private:
  int64_t batch_ = 0;
  int64_t queries_ = 0;
  int64_t keys_ = 0;
};

// Adds to `request`, or throws Failure. Returns the layout, if it is PyTorch's.
std::optional<DenseBatch> ReadRequest(SafetensorsReader& file, v1::AttendRequest& request);

}  // namespace attnd::cli
