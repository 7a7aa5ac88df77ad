// Weights and tables that stay on the server.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "attnd/lease.h"
#include "attnd/raw_stream.h"

namespace attnd::client {

// Its handle goes into a ProjectRequest or a FusedStep. An upload travels in chunks under one
// checksum, and one that fails leaves nothing behind.
class Weight : public Leased {
 public:
  // `weight` is [outputs, inputs], and `bias` is [outputs] or an empty message. An empty `device`
  // is the server's choice.
  static absl::StatusOr<Weight> Upload(const Lease& lease, const v1::Tensor& weight,
                                       const v1::Tensor& bias = {}, const std::string& device = "",
                                       const CallOptions& options = {});

  // A fused step's norm or rotary table in f32, or a table of three dimensions in any float type.
  static absl::StatusOr<Weight> UploadTable(const Lease& lease, const v1::Tensor& table,
                                            const std::string& device = "",
                                            const CallOptions& options = {});

  // Uploads a weight or a table from memory outside a message, such as a mapped checkpoint.
  static absl::StatusOr<Weight> UploadBytes(const Lease& lease, const v1::WeightSpec& spec,
                                            Pieces bytes, const CallOptions& options = {});

  // The same from views: a weight and perhaps its bias, or a table.
  static absl::StatusOr<Weight> UploadViews(const Lease& lease, const v1::WeightSpec& spec,
                                            std::span<const TensorView> tensors,
                                            const CallOptions& options = {});

  // The server's copy, which names the device that it chose.
  const v1::WeightSpec& spec() const { return described_.spec(); }
  // The bytes that it counts against --max-weight-bytes.
  int64_t bytes() const { return described_.bytes(); }

 private:
  Weight(const Lease& lease, const v1::Weight& begun);

  v1::Weight described_;
};

}  // namespace attnd::client
