// The module's functions on channels.
#pragma once

#include <bit>

#include "client/python/binding/handles.h"

namespace attnd::python::channels {

using Handle = std::shared_ptr<OpenChannel>;
using Recorded = std::shared_ptr<const client::Recording>;
using Options = client::CallOptions;

// Threads of Python may reach one channel at once, which must not harm it.
template <typename Use>
std::invoke_result_t<Use, client::Channel&> Using(const Handle& handle, const Use& use) {
  const std::unique_lock lock(handle->in_use, std::try_to_lock);
  if (!lock) return absl::FailedPreconditionError("another call is using the channel");
  return use(handle->channel);
}

inline uint64_t TransportOf(const client::Channel& channel) {
  return static_cast<uint64_t>(channel.transport());
}

inline absl::StatusOr<std::tuple<Handle, uint64_t>> Open(const Options& options,
                                                         const CacheHandle& cache, int64_t gpu,
                                                         int64_t transport) {
  const client::ChannelOptions wanted = {static_cast<int>(gpu),
                                         static_cast<client::Transport>(transport)};
  ATTND_ASSIGN(client::Channel channel, cache->OpenChannel(wanted, options));
  const auto opened = std::make_shared<OpenChannel>(cache, std::move(channel));
  return std::tuple(opened, TransportOf(opened->channel));
}

// Gives the step's transport.
inline absl::StatusOr<uint64_t> Begin(const Options& options, const Handle& handle,
                                      const client::Batch& batch,
                                      const std::optional<Recorded>& recording, int64_t bytes) {
  return Using(handle, [&](client::Channel& channel) -> absl::StatusOr<uint64_t> {
    ATTND_TRY(recording ? channel.BeginReplay(batch, *recording, options)
                        : channel.Begin(batch, bytes, options));
    return TransportOf(channel);
  });
}

// `kHow` is Channel::Post or Channel::Run.
template <auto kHow>
absl::Status HandOver(const Options& options, const Handle& handle,
                      const std::optional<client::Batch>& batch, int64_t layer,
                      std::optional<v1::AttentionOptions>& rules,
                      std::optional<v1::StepRequest>& rest, const client::Tensors& tensors) {
  return Using(handle, [&](client::Channel& channel) {
    return (channel.*kHow)(SettingsFor(layer, rules, rest), tensors, batch.value_or(nullptr),
                           options);
  });
}

inline std::shared_ptr<LayerForm> FormOf(client::Batch&& batch,
                                         std::optional<v1::AttentionOptions>&& rules,
                                         client::Tensors&& tensors) {
  std::optional<v1::StepRequest> plain;
  return std::make_shared<LayerForm>(
      LayerForm{SettingsFor(0, rules, plain), std::move(tensors), std::move(batch)});
}

// Runs a layer of that form, given the addresses of its tensors and their stream.
inline absl::Status Repeat(const Options& options, const Handle& handle,
                           const std::shared_ptr<LayerForm>& form, int64_t layer, int64_t q,
                           int64_t k, int64_t v, int64_t out, int64_t stream) {
  return Using(handle, [&](client::Channel& channel) {
    client::Tensors& own = form->tensors;
    for (const auto& [view, address] :
         {std::pair(&own.q, q), {&own.k, k}, {&own.v, v}, {&own.out, out}}) {
      view->data = std::bit_cast<char*>(address);
      view->stream = std::bit_cast<void*>(stream);
    }
    form->settings.set_layer(layer);
    return channel.Run(form->settings, own, form->batch, options);
  });
}

inline absl::Status Wait(const Options& options, const Handle& handle) {
  return Using(handle, [&](client::Channel& channel) { return channel.Wait(options); });
}

inline absl::StatusOr<v1::Execution> End(const Options& options, const Handle& handle) {
  return Using(handle, [&](client::Channel& channel) { return channel.End(options); });
}

inline absl::Status Abandon(const Options& /*options*/, const Handle& handle) {
  return Using(handle, [](client::Channel& channel) { return channel.Abandon(); });
}

inline absl::Status BeginRecording(const Options& options, const Handle& handle, int64_t bytes) {
  return Using(handle,
               [&](client::Channel& channel) { return channel.BeginRecording(bytes, options); });
}

inline absl::StatusOr<Recorded> EndRecording(const Options& /*options*/, const Handle& handle) {
  return Using(handle, [](client::Channel& channel) { return channel.EndRecording(); });
}

}  // namespace attnd::python::channels
