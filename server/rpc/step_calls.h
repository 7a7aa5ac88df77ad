// The handlers of Step and StepStream.
#pragma once

#include "server/rpc/call.h"

namespace attnd::rpc {

Method StepMethod();

// The reactor deletes itself. Each of its requests counts as one call.
grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* BeginStepStream(
    const Services& services, const telemetry::MethodMetrics& method,
    grpc::CallbackServerContext& context);

}  // namespace attnd::rpc
