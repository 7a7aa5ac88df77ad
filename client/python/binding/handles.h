// The C++ objects that Python holds, and what it calls them.
#pragma once

#include <mutex>

#include "attnd/cache.h"
#include "attnd/placer.h"
#include "client/python/binding/convert.h"

namespace attnd::python {

struct Service {
  explicit Service(const client::Client& given) : client(given), placer(given) {}

  client::Client client;
  client::Placer placer;
};

using ServiceHandle = std::shared_ptr<Service>;
using CacheHandle = std::shared_ptr<const client::Cache>;

struct OpenChannel {
  OpenChannel(CacheHandle cache, client::Channel channel)
      : cache(std::move(cache)), channel(std::move(channel)) {}

  const CacheHandle cache;
  client::Channel channel;
  std::mutex in_use;
};

// A layer that can be posted again, with its tensors at other addresses.
struct LayerForm {
  v1::StepRequest settings;
  client::Tensors tensors;
  client::Batch batch;
};

template <typename T>
struct Kind {
  static constexpr const char* kName =
      std::is_same_v<T, char> || std::is_same_v<T, v1::StepBatch> || std::is_same_v<T, LayerForm>
          ? kMemory
          : "state";
  static absl::Status Closed() { return absl::InternalError("it is closed"); }
};

template <>
struct Kind<Service> {
  static constexpr char kName[] = "client";
  static absl::Status Closed() { return absl::FailedPreconditionError("the client is closed"); }
};

template <>
struct Kind<client::Cache> {
  static constexpr char kName[] = "pool";
  static absl::Status Closed() { return absl::NotFoundError("cache lost: the pool is closed"); }
};

template <>
struct Kind<OpenChannel> {
  static constexpr char kName[] = "channel";
  static absl::Status Closed() {
    return absl::NotFoundError("cache lost: the channel or its pool is closed");
  }
};

// A step's request, without its tensors. It takes the two messages. `rest` has the fields that
// a plain step lacks.
inline v1::StepRequest SettingsFor(int64_t layer, std::optional<v1::AttentionOptions>& rules,
                                   std::optional<v1::StepRequest>& rest) {
  v1::StepRequest settings;
  if (rest) settings.Swap(&*rest);
  settings.set_layer(layer);
  if (rules) settings.mutable_options()->Swap(&*rules);
  return settings;
}

}  // namespace attnd::python
