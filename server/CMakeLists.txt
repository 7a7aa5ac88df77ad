add_library(attnd_scheduler STATIC
  scheduler/cache_model.cc scheduler/call_order.cc scheduler/explain.cc scheduler/fair_share.cc
  scheduler/key_parts.cc scheduler/presets.cc
  scheduler/projection_plan.cc scheduler/projection_traffic.cc scheduler/scheduler.cc
  scheduler/shared_keys.cc)
target_link_libraries(attnd_scheduler PUBLIC attnd_api absl::flat_hash_map)

add_library(attnd_telemetry STATIC telemetry/http_server.cc telemetry/log.cc telemetry/metrics.cc)
target_link_libraries(attnd_telemetry
  PUBLIC prometheus-cpp::core spdlog::spdlog absl::statusor PRIVATE civetweb::civetweb)

add_library(attnd_store STATIC
  base/task_queue.cc base/text_file.cc
  store/layout.cc store/pages.cc store/pool.cc store/region.cc
  store/sequences.cc store/step.cc store/store.cc store/visit.cc store/weight.cc)
target_link_libraries(attnd_store
  PUBLIC attnd_api absl::btree absl::cord absl::flat_hash_map absl::hash absl::node_hash_map
  PRIVATE absl::random_random spdlog::spdlog ZLIB::ZLIB)

add_library(attnd_engine STATIC
  engine/admission.cc engine/devices.cc engine/engine.cc engine/estimate.cc engine/host_memory.cc
  engine/job.cc engine/memory_plan.cc engine/merge.cc engine/plan_cache.cc engine/projector.cc engine/self_check.cc
  engine/signal_watcher.cc engine/step_run.cc engine/traffic_meter.cc engine/tuner.cc
  engine/tuning.cc engine/urgent_lane.cc engine/watchdog.cc engine/watched_device.cc
  engine/turn_queue.cc engine/worker.cc)
target_link_libraries(attnd_engine PUBLIC attnd_scheduler attnd_store attnd_telemetry
  PRIVATE attnd_cpu attnd_reference ${CMAKE_DL_LIBS})
# The AMD kernels' harness and the request fuzzer link files of their own in place of these.
set_source_files_properties(engine/devices.cc engine/self_check.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(attnd_rpc STATIC
  rpc/auth/authenticator.cc rpc/auth/pem.cc rpc/auth/token_table.cc
  rpc/transport/connection.cc rpc/transport/event_loop.cc rpc/transport/grpc_headers.cc
  rpc/transport/listener.cc rpc/transport/server_call.cc rpc/transport/socket.cc
  rpc/transport/transport.cc
  rpc/attend_calls.cc rpc/batch_requests.cc rpc/call.cc rpc/checks.cc rpc/health.cc rpc/limits.cc
  rpc/operands.cc rpc/outputs.cc rpc/pool_requests.cc rpc/projection_calls.cc
  rpc/projection_requests.cc rpc/reflection.cc rpc/region_socket.cc rpc/requests.cc
  rpc/responses.cc rpc/server.cc rpc/service.cc rpc/state_calls.cc rpc/status_call.cc
  rpc/step_calls.cc rpc/tune_call.cc rpc/tuning.cc rpc/wire.cc)
target_link_libraries(attnd_rpc PUBLIC attnd_engine attnd_proto OpenSSL::SSL
  PRIVATE attnd_health_proto attnd_reflection_proto absl::random_random CLI11::CLI11
          PkgConfig::nghttp2)

add_executable(attnd main.cc options.cc)
target_link_libraries(attnd PRIVATE attnd_rpc CLI11::CLI11)
install(TARGETS attnd COMPONENT server)
