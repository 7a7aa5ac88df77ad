// The products of an item's index heads with a tile of its keys.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "kernels/cpu/attention/item_rows.h"
#include "kernels/cpu/simd/dot_kernels.h"
#include "kernels/cpu/simd/scratch.h"

namespace attnd::cpu {

// One worker's operands. Vectors run across keys, so a sum over heads crosses no lanes, and a
// product's bits do not depend on where its key or its row lies. Borrows all that it is given.
class IndexProducts {
 public:
  virtual ~IndexProducts() = default;

  // A tile's keys lie between two multiples of this, which is a whole number of vectors.
  virtual int32_t tile_keys() const = 0;
  virtual int32_t band_rows() const = 0;

  virtual void TakeMemory(Scratch& scratch, int32_t most_rows) = 0;
  virtual void LoadQueries(const ItemRows& source) = 0;
  // `next` is the tile after this one, which is prefetched.
  virtual void LoadKeys(const ItemRows& source, KeyRange keys, KeyRange next) = 0;
  // Returns scale * q . k for up to a band of rows. Key j is in column j % tile_keys(), and the
  // columns of keys that are not loaded hold anything.
  virtual FloatRows Multiply(const ItemRows& source, int32_t first, int32_t rows) = 0;
};

// The instructions that a device has for Select.
class IndexKernels {
 public:
  IndexKernels(const MicroKernels& micro, std::span<const DotKernels> dots);

  const MicroKernels& micro() const { return micro_; }
  // It takes dot products of bf16 where they are exact, and otherwise f32.
  std::unique_ptr<IndexProducts> ProductsFor(const Problem& problem) const;

 private:
  MicroKernels micro_;
  std::optional<DotKernels> bf16_;
};

}  // namespace attnd::cpu
