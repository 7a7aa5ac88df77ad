#include "server/rpc/handlers/status_call.h"

#include "kernels/base/status_macros.h"
#include "server/rpc/convert/responses.h"
#include "server/rpc/convert/wire.h"

namespace attnd::rpc {
namespace {

v1::Limits DescribeLimits(const Services& services) {
  v1::Limits limits;
  limits.set_max_message_bytes(services.max_message_bytes());
  limits.set_max_queue_bytes(services.engine.admission().limit_bytes());
  limits.set_max_sequences(services.limits.sequences);
  limits.set_max_call_gflop(services.limits.call_gflop);
  limits.set_max_streams(services.limits.streams);
  limits.set_max_channels(services.limits.channels);

  const store::HandleLimits& handles = services.engine.store().handle_limits();
  limits.set_max_leases(handles.leases);
  limits.set_max_pools(handles.pools);
  limits.set_max_live_sequences(handles.sequences);
  limits.set_max_weights(handles.weights);
  limits.set_max_regions(handles.regions);

  limits.set_max_heads(kMaxHeads);
  limits.set_max_head_dim(kMaxHeadDim);
  limits.set_max_features(kMaxFeatures);
  limits.set_max_rank(kMaxRank);
  limits.set_max_elements(kMaxElements);
  limits.set_max_tokens(kMaxTokens);
  limits.set_max_table_entries(kMaxTableEntries);
  limits.set_max_fields(kMaxFields);
  limits.set_max_work_items(scheduler::kMaxItems);
  limits.set_max_layers(kMaxLayers);
  return limits;
}

class GetStatus final : public Call {
 public:
  using Call::Call;

 private:
  absl::Status Handle() override {
    v1::GetStatusRequest request;
    ATTND_TRY(Parse(request));
    engine::Engine& engine = services().engine;
    v1::GetStatusResponse response;
    response.set_version(ATTND_VERSION);
    response.set_epoch(services().epoch);
    for (size_t i = 0; i < engine.workers().size(); ++i) {
      *response.add_devices() =
          ToMessage(*engine.workers()[i], engine.store().quotas().devices()[i]);
    }
    *response.mutable_limits() = DescribeLimits(services());
    response.set_queue_bytes(engine.admission().held_bytes());
    response.mutable_regions()->set_socket(services().region_socket);
    response.mutable_regions()->set_gpu(services().gpu_regions);
    response.mutable_regions()->set_same_user_socket(services().same_user_socket);
    const store::Quota& quota = caller().bytes;
    v1::Identity& identity = *response.mutable_identity();
    identity.set_name(caller().name);
    identity.set_bytes(quota.used());
    if (quota.limit() != store::Quota::kUnlimited) identity.set_max_bytes(quota.limit());
    response.set_ucx_host(services().ucx_host);
    response.set_ucx_port(services().ucx_port);
    response.set_draining(engine.store().draining());
    Reply(Serialize(response));
    return absl::OkStatus();
  }
};

}  // namespace

Method StatusMethod() { return MethodOf<GetStatus>("GetStatus", /*queued=*/false); }

}  // namespace attnd::rpc
