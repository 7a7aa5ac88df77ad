#include "server/rpc/convert/tuning_file.h"

#include <google/protobuf/util/json_util.h>

#include "kernels/base/status_macros.h"
#include "kernels/base/text_file.h"
#include "server/rpc/convert/checks.h"
#include "server/rpc/convert/enums.h"

namespace attnd::rpc {
namespace {

absl::StatusOr<engine::TunedClass> ReadClass(const Field& field, const v1::TunedClass& tuned) {
  const v1::Setting& setting = tuned.setting();
  if (engine::IsProjectionClass(tuned.shape_class())) {
    ATTND_ASSIGN(const auto order,
                 ReadEnum(field.Dot("setting.stationary"), setting.stationary(), kOrders));
    return engine::TunedClass{tuned.device_model(),
                              tuned.workers(),
                              tuned.shape_class(),
                              {.kernel = setting.kernel(), .stationary = order}};
  }
  ATTND_TRY(InRange(field.Dot("setting.tile_rows"), setting.tile_rows(), 1, engine::kMostTileRows));
  ATTND_TRY(
      InRange(field.Dot("setting.split_keys"), setting.split_keys(), 0, engine::kMostSplitKeys));
  ATTND_ASSIGN(const auto mapping,
               ReadEnum(field.Dot("setting.mapping"), setting.mapping(), kMappings));
  return engine::TunedClass{tuned.device_model(),
                            tuned.workers(),
                            tuned.shape_class(),
                            {setting.kernel(), static_cast<int32_t>(setting.tile_rows()),
                             static_cast<int32_t>(setting.split_keys()), mapping}};
}

}  // namespace

absl::StatusOr<std::vector<engine::TunedClass>> ReadTuningFile(const std::string& path) {
  ATTND_ASSIGN(const std::string text, ReadTextFile(path));
  v1::Tuning tuning;
  const auto parsed = google::protobuf::util::JsonStringToMessage(text, &tuning);
  if (!parsed.ok()) {
    const std::string cause(parsed.message());
    return Invalid("it is not a tuning file: ", cause.substr(0, cause.find('\n')));
  }
  ATTND_TRY(InRange("version", tuning.version(), kTuningVersion, kTuningVersion));
  std::vector<engine::TunedClass> classes;
  for (const v1::TunedClass& tuned : tuning.classes()) {
    ATTND_ASSIGN(auto read, ReadClass(Field("classes")[std::ssize(classes)], tuned));
    classes.push_back(std::move(read));
  }
  return classes;
}

}  // namespace attnd::rpc
