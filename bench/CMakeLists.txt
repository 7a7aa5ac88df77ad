add_library(attnd_bench MODULE lib/fma_peak.cc lib/kernel_bridge.cc)
set_source_files_properties(lib/fma_peak.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
target_link_libraries(attnd_bench PRIVATE attnd_engine absl::str_format)
target_link_options(attnd_bench PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)

add_executable(attnd_sweep kernels/device_prefill.cc kernels/sweep.cc)
target_link_libraries(attnd_sweep PRIVATE attnd_engine attnd_reference CLI11::CLI11)
target_compile_options(attnd_sweep PRIVATE -O1)  # It only waits for kernels.
add_dependencies(attnd_sweep attnd_modules)

add_executable(attnd_grpc_exchange lib/grpc_exchange.cc)
target_link_libraries(attnd_grpc_exchange PRIVATE gRPC::grpc++ absl::strings)
