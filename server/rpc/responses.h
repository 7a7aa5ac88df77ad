// The engine's results as messages.
#pragma once

#include "attnd/v1/attnd.pb.h"
#include "server/engine/engine.h"

namespace attnd::rpc {

v1::Execution ToMessage(const engine::Report& report);
v1::Device ToMessage(const engine::Worker& worker);
v1::ExplainPlanResponse ToMessage(const engine::Explanation& explanation,
                                  scheduler::Mapping chosen);

}  // namespace attnd::rpc
