// For rocprofiler-sdk 1.x, which comes with ROCm 7.
#include "kernels/mi300x/counters.h"

#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include <dlfcn.h>
#include <rocprofiler-sdk/agent.h>
#include <rocprofiler-sdk/context.h>
#include <rocprofiler-sdk/counter_config.h>
#include <rocprofiler-sdk/counters.h>
#include <rocprofiler-sdk/device_counting_service.h>
#include <rocprofiler-sdk/registration.h>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/gpu/kernels/domains.h"

namespace attnd::mi300x {
namespace {

// A request is for at most one line.
constexpr uint64_t kLineBytes = 128;
constexpr std::array<std::string_view, 2> kHitAndMiss = {"TCC_HIT", "TCC_MISS"};

// The SDK's functions are looked up by name, so that the module loads where it is not installed.
struct Library {
  template <typename Function, typename... Parameters>
  absl::Status Call(const char* name, Parameters... parameters) const {
    const auto function = reinterpret_cast<Function>(dlsym(handle, name));
    const auto describe = reinterpret_cast<const char* (*)(rocprofiler_status_t)>(
        dlsym(handle, "rocprofiler_get_status_string"));
    if (function == nullptr || describe == nullptr) {
      return absl::FailedPreconditionError(absl::StrCat("this rocprofiler-sdk has no ", name));
    }
    const rocprofiler_status_t status = function(parameters...);
    if (status == ROCPROFILER_STATUS_SUCCESS) return absl::OkStatus();
    const char* text = describe(status);
    return absl::UnavailableError(absl::StrCat(name, ": ", text == nullptr ? "failed" : text));
  }

  void* handle = nullptr;
};

#define ATTND_SDK_TRY(library, function, ...) \
  ATTND_TRY((library).Call<decltype(&(function))>(#function, __VA_ARGS__))

// Some releases list a counter's dimensions, and others pointers to them.
using Dimension = rocprofiler_counter_record_dimension_info_t;
[[maybe_unused]] Dimension DimensionOf(const Dimension& entry) { return entry; }
[[maybe_unused]] Dimension DimensionOf(const Dimension* entry) { return *entry; }

// One partition, as the SDK sees it.
class Agent {
 public:
  Agent(const Library& sdk, const rocprofiler_agent_v0_t& agent)
      : sdk_(sdk), id_(agent.id), address_(PciAddress::Of(agent.domain, agent.location_id)) {}

  const PciAddress& address() const { return address_; }

  // Only while the SDK initialises its tool. With no buffer, samples come back in place.
  absl::Status Configure() {
    const auto choose_counters = [](rocprofiler_context_id_t context, rocprofiler_agent_id_t,
                                    rocprofiler_device_counting_agent_cb_t set, void* self) {
      set(context, static_cast<Agent*>(self)->config_);
    };
    ATTND_SDK_TRY(sdk_, rocprofiler_create_context, &context_);
    ATTND_SDK_TRY(sdk_, rocprofiler_configure_device_counting_service, context_,
                  rocprofiler_buffer_id_t{.handle = 0}, id_, +choose_counters, this);
    return absl::OkStatus();
  }

  // The totals of each of `xcds`. Counting starts with the first call.
  absl::StatusOr<std::vector<CacheCounts>> Sample(size_t xcds) {
    const std::lock_guard lock(mutex_);
    if (!started_) started_ = Start();
    ATTND_TRY(*started_);
    size_t count = records_.size();
    ATTND_SDK_TRY(sdk_, rocprofiler_sample_device_counting_service, context_,
                  rocprofiler_user_data_t{}, ROCPROFILER_COUNTER_FLAG_NONE, records_.data(),
                  &count);
    if (count == 0) return absl::UnavailableError("rocprofiler-sdk returned no counts");
    totals_.resize(xcds);
    for (const rocprofiler_counter_record_t& record : std::span(records_).first(count)) {
      ATTND_TRY(Add(record));
    }
    return totals_;
  }

 private:
  absl::Status Start() {
    std::vector<rocprofiler_counter_id_t> offered;
    const auto list = [](rocprofiler_agent_id_t, rocprofiler_counter_id_t* ids, size_t count,
                         void* to) {
      static_cast<decltype(offered)*>(to)->assign(ids, ids + count);
      return ROCPROFILER_STATUS_SUCCESS;
    };
    ATTND_SDK_TRY(sdk_, rocprofiler_iterate_agent_supported_counters, id_, +list, &offered);
    for (size_t i = 0; i < counters_.size(); ++i) {
      ATTND_ASSIGN(counters_[i], Find(offered, kHitAndMiss[i]));
      ATTND_TRY(ReadDimensions(counters_[i]));
    }
    ATTND_SDK_TRY(sdk_, rocprofiler_create_counter_config, id_, counters_.data(), counters_.size(),
                  &config_);
    ATTND_SDK_TRY(sdk_, rocprofiler_start_context, context_);
    return absl::OkStatus();
  }

  absl::StatusOr<rocprofiler_counter_id_t> Find(std::span<const rocprofiler_counter_id_t> offered,
                                                std::string_view name) const {
    for (const rocprofiler_counter_id_t id : offered) {
      rocprofiler_counter_info_v0_t info{};
      ATTND_SDK_TRY(sdk_, rocprofiler_query_counter_info, id, ROCPROFILER_COUNTER_INFO_VERSION_0,
                    &info);
      if (info.name == name) return id;
    }
    return absl::UnavailableError(absl::StrCat("the device has no counter ", std::string(name)));
  }

  // A counter has a record for each L2 channel of each XCC. The SDK sizes a dimension by one of the
  // machine's GPUs, which may be in another partition mode, so there is room for the most XCCs.
  absl::Status ReadDimensions(rocprofiler_counter_id_t counter) {
    rocprofiler_counter_info_v1_t info{};
    ATTND_SDK_TRY(sdk_, rocprofiler_query_counter_info, counter, ROCPROFILER_COUNTER_INFO_VERSION_1,
                  &info);
    size_t records = gpu::kMaxDomains;
    for (const auto& entry : std::span(info.dimensions, info.dimensions_count)) {
      const Dimension dimension = DimensionOf(entry);
      if (std::string_view(dimension.name) == "DIMENSION_XCC") {
        xcc_dimension_ = dimension.id;
      } else {
        records *= std::max<size_t>(dimension.instance_size, 1);
      }
    }
    records_.resize(records_.size() + records);
    return absl::OkStatus();
  }

  // A register runs on from the start of the context. If it has fallen, it has wrapped or another
  // profiler has reset it.
  absl::Status Add(const rocprofiler_counter_record_t& record) {
    rocprofiler_counter_id_t counter{};
    size_t xcc = 0;
    ATTND_SDK_TRY(sdk_, rocprofiler_query_record_counter_id, record.id, &counter);
    if (xcc_dimension_) {
      ATTND_SDK_TRY(sdk_, rocprofiler_query_record_dimension_position, record.id, *xcc_dimension_,
                    &xcc);
    }
    if (xcc >= totals_.size() || (!xcc_dimension_ && totals_.size() > 1)) {
      return absl::UnavailableError(
          absl::StrCat("the counters are not those of ", totals_.size(), " XCCs"));
    }
    const auto requests = static_cast<uint64_t>(record.counter_value);
    const uint64_t before = std::exchange(last_[record.id], requests);
    CacheCounts& total = totals_[xcc];
    (counter.handle == counters_.front().handle ? total.hit_bytes : total.miss_bytes) +=
        (requests >= before ? requests - before : requests) * kLineBytes;
    return absl::OkStatus();
  }

  const Library& sdk_;
  const rocprofiler_agent_id_t id_;
  const PciAddress address_;
  rocprofiler_context_id_t context_{};

  std::mutex mutex_;
  std::optional<absl::Status> started_;
  std::array<rocprofiler_counter_id_t, 2> counters_{};  // Parallel to kHitAndMiss.
  std::optional<rocprofiler_counter_dimension_id_t> xcc_dimension_;
  rocprofiler_counter_config_id_t config_{};
  std::vector<rocprofiler_counter_record_t> records_;
  std::map<rocprofiler_counter_instance_id_t, uint64_t> last_;
  std::vector<CacheCounts> totals_;
};

class CountsSince final : public L2Counters {
 public:
  CountsSince(Agent& agent, std::vector<CacheCounts> start)
      : agent_(agent), start_(std::move(start)) {}

  absl::StatusOr<std::vector<CacheCounts>> Read() override {
    ATTND_ASSIGN(std::vector<CacheCounts> counts, agent_.Sample(start_.size()));
    for (size_t xcd = 0; xcd < counts.size(); ++xcd) {
      counts[xcd].hit_bytes -= start_[xcd].hit_bytes;
      counts[xcd].miss_bytes -= start_[xcd].miss_bytes;
    }
    return counts;
  }

 private:
  Agent& agent_;
  std::vector<CacheCounts> start_;
};

class Tool final : public Profiler {
 public:
  // The SDK calls back before it returns.
  absl::Status Load(const char* library) {
    // The runtime finds the SDK by a global symbol.
    sdk_.handle = dlopen(library, RTLD_NOW | RTLD_GLOBAL);
    if (sdk_.handle == nullptr) return absl::FailedPreconditionError(dlerror());
    static rocprofiler_tool_configure_result_t callbacks;
    callbacks = {.size = sizeof(callbacks),
                 .initialize =
                     [](rocprofiler_client_finalize_t, void* self) {
                       auto& tool = *static_cast<Tool*>(self);
                       tool.configured_ = tool.ConfigureAgents();
                       return 0;
                     },
                 .tool_data = this};
    const auto configure = [](uint32_t, const char*, uint32_t, rocprofiler_client_id_t* client) {
      client->name = "attnd";
      return &callbacks;
    };
    ATTND_SDK_TRY(sdk_, rocprofiler_force_configure, +configure);
    return configured_;
  }

  // HIP gives no partition's number, but lists them in the driver's order, as the SDK does.
  absl::StatusOr<std::unique_ptr<L2Counters>> Start(const Partition& partition) override {
    std::vector<Agent*> partitions;
    for (Agent& agent : agents_) {
      if (agent.address() == partition.address) partitions.push_back(&agent);
    }
    if (std::ssize(partitions) != partition.count) {
      return absl::UnavailableError(absl::StrCat("rocprofiler-sdk sees ", partitions.size(),
                                                 " partitions of this GPU, but HIP sees ",
                                                 partition.count));
    }
    Agent& agent = *partitions[partition.index];
    ATTND_ASSIGN(std::vector<CacheCounts> start, agent.Sample(partition.xcds));
    return std::make_unique<CountsSince>(agent, std::move(start));
  }

 private:
  absl::Status ConfigureAgents() {
    const auto add = [](rocprofiler_agent_version_t, const void** agents, size_t count,
                        void* self) {
      constexpr uint32_t kGfx942 = 90402;
      auto& tool = *static_cast<Tool*>(self);
      for (const void* entry : std::span(agents, count)) {
        const auto& agent = *static_cast<const rocprofiler_agent_v0_t*>(entry);
        if (agent.gfx_target_version == kGfx942) tool.agents_.emplace_back(tool.sdk_, agent);
      }
      return ROCPROFILER_STATUS_SUCCESS;
    };
    ATTND_SDK_TRY(sdk_, rocprofiler_query_available_agents, ROCPROFILER_AGENT_INFO_VERSION_0, +add,
                  sizeof(rocprofiler_agent_v0_t), this);
    for (Agent& agent : agents_) ATTND_TRY(agent.Configure());
    return absl::OkStatus();
  }

  Library sdk_;
  absl::Status configured_ = absl::UnavailableError("rocprofiler-sdk did not start the tool");
  std::list<Agent> agents_;
};

}  // namespace

absl::StatusOr<Profiler*> Profiler::Register(const char* library) {
  auto* tool = new Tool();  // Even after a failure, the SDK may hold its address.
  ATTND_TRY(tool->Load(library));
  return tool;
}

}  // namespace attnd::mi300x
