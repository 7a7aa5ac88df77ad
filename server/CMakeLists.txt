add_library(attnd_scheduler STATIC
  scheduler/models/cache_model.cc scheduler/fairness/call_order.cc scheduler/models/explain.cc scheduler/fairness/fair_share.cc
  scheduler/attention/split_k.cc scheduler/models/presets.cc
  scheduler/projection/projection_plan.cc scheduler/models/projection_traffic.cc scheduler/attention/scheduler.cc
  scheduler/attention/shared_keys.cc)
target_link_libraries(attnd_scheduler PUBLIC attnd_api absl::flat_hash_map)

add_library(attnd_telemetry STATIC telemetry/http_server.cc telemetry/log.cc telemetry/metrics.cc)
target_link_libraries(attnd_telemetry
  PUBLIC prometheus-cpp::core spdlog::spdlog absl::statusor PRIVATE civetweb::civetweb)

add_library(attnd_store STATIC
  base/task_queue.cc base/text_file.cc
  store/kv/layout.cc store/kv/pages.cc store/kv/pool.cc store/region.cc
  store/kv/sequences.cc store/kv/step.cc store/store.cc store/kv/sequence_lock.cc store/weight.cc)
target_link_libraries(attnd_store
  PUBLIC attnd_api absl::btree absl::cord absl::flat_hash_map absl::hash absl::node_hash_map
  PRIVATE absl::random_random spdlog::spdlog ZLIB::ZLIB)

add_library(attnd_engine STATIC
  engine/queue/admission.cc engine/devices/devices.cc engine/engine.cc engine/queue/estimate.cc engine/devices/host_memory.cc
  engine/queue/job.cc engine/devices/memory_plan.cc engine/queue/batching.cc engine/devices/plan_cache.cc engine/devices/projector.cc engine/devices/self_check.cc
  engine/queue/signal_watcher.cc engine/step/step_run.cc engine/devices/traffic_meter.cc engine/tuning/tuner.cc
  engine/tuning/tuning.cc engine/queue/decode_queue.cc engine/devices/watchdog.cc engine/devices/watched_device.cc
  engine/queue/turn_queue.cc engine/devices/worker.cc)
target_link_libraries(attnd_engine PUBLIC attnd_scheduler attnd_store attnd_telemetry
  PRIVATE attnd_cpu attnd_reference ${CMAKE_DL_LIBS})
# The AMD kernels' harness and the request fuzzer link files of their own in place of these.
set_source_files_properties(engine/devices/devices.cc engine/devices/self_check.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(attnd_rpc STATIC
  rpc/auth/authenticator.cc rpc/auth/pem.cc rpc/auth/token_table.cc
  rpc/transport/connection.cc rpc/transport/event_loop.cc rpc/transport/grpc_headers.cc
  rpc/transport/listener.cc rpc/transport/server_call.cc rpc/transport/socket.cc
  rpc/transport/transport.cc
  rpc/handlers/attend_calls.cc rpc/convert/batch_requests.cc rpc/handlers/call.cc rpc/convert/checks.cc rpc/health.cc rpc/convert/limits.cc
  rpc/convert/operands.cc rpc/handlers/outputs.cc rpc/convert/pool_requests.cc rpc/handlers/projection_calls.cc
  rpc/convert/projection_requests.cc rpc/reflection.cc rpc/region_socket.cc rpc/convert/requests.cc
  rpc/convert/responses.cc rpc/server.cc rpc/service.cc rpc/handlers/state_calls.cc rpc/handlers/status_call.cc
  rpc/handlers/step_calls.cc rpc/handlers/tune_call.cc rpc/convert/tuning_file.cc rpc/convert/wire.cc)
target_link_libraries(attnd_rpc PUBLIC attnd_engine attnd_proto OpenSSL::SSL
  PRIVATE attnd_health_proto attnd_reflection_proto absl::random_random CLI11::CLI11
          PkgConfig::nghttp2)

add_executable(attnd main.cc options.cc)
target_link_libraries(attnd PRIVATE attnd_rpc CLI11::CLI11)
install(TARGETS attnd COMPONENT server)
