// attnctl attend
#include <optional>

#include "client/cli/base/command.h"
#include "client/cli/io/attend_file.h"

namespace attnd::cli {

void Attend(const Session& session, const std::string& input, const std::string& output,
            v1::AttendRequest request, const std::optional<Paging>& paging) {
  SafetensorsReader file(input);
  const std::optional<DenseBatch> dense = ReadRequest(file, request);

  v1::AttendResponse response = paging ? AttendPaged(session, std::move(request), *paging)
                                       : ValueOf(session.client.Attend(request, session.call));
  std::map<std::string, StoredTensor> results;
  results["out"] = FromMessage(*response.mutable_out());
  results["lse"] = FromMessage(*response.mutable_lse());
  for (auto& [name, tensor] : results) {
    if (dense) dense->FromRagged(tensor);
  }
  WriteSafetensors(output, results);
  PrintWritten(output, response.execution());
  file.PrintUnread();
}

}  // namespace attnd::cli
