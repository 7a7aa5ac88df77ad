// Moves whole pages, with their scales. On the host they are [token, head, D]. These block, and
// trust page numbers.
#pragma once

#include <span>

#include "server/store/kv/sequence_lock.h"

namespace attnd::store {

using PageList = std::span<const int32_t>;

// The host memory that a read or a write of pages of this size uses for itself.
int64_t StagingBytes(const PageBytes& page, int64_t pages);

// They use only the parts that the layer's group keeps.
absl::Status ReadPages(const SequenceLock& held, const Layer& layer, PageList pages,
                       const ByPart<void*>& targets);
absl::Status WritePages(const SequenceLock& held, const Layer& layer, PageList pages,
                        const ByPart<const void*>& sources);

// In every layer of the group.
absl::Status CopyPages(const SequenceLock& held, int32_t group, PageList sources, PageList targets);

// Runs `write` unless it repeats the last write of the lock's writer, whose name is `writer`.
absl::Status WriteOnce(const SequenceLock& held, uint64_t writer, const WriteId& id,
                       const std::function<absl::Status()>& write);

}  // namespace attnd::store
