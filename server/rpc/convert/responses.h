// The engine's results as messages.
#pragma once

#include "attnd/v1/attnd.pb.h"
#include "server/engine/engine.h"
#include "server/engine/tuning/tuner.h"
#include "server/store/kv/sequences.h"

namespace attnd::rpc {

v1::Execution ToMessage(const engine::Report& report);
v1::Device ToMessage(const engine::Worker& worker, const store::DeviceQuota& target);
v1::ExplainPlanResponse ToMessage(const engine::Explanation& explanation,
                                  scheduler::Mapping chosen);
v1::ExplainProjectionResponse ToMessage(const engine::ProjectionExplanation& explanation);
v1::Pool ToMessage(const store::Pool& pool, const store::PoolUse& use);
v1::SequenceState ToMessage(const store::SequenceSummary& summary);
v1::Weight ToMessage(const store::StoredWeight& weight);
v1::Region ToMessage(const store::Region& region);

}  // namespace attnd::rpc
