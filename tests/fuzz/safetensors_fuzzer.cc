// Reads the input as attnctl does: each tensor by itself, and the whole as `attend`'s batch.
#include <array>
#include <random>

#include "absl/strings/str_join.h"
#include "attnd/tensor.h"
#include "client/cli/base/failure.h"
#include "client/cli/io/attend_file.h"
#include "tests/fuzz/target.h"

namespace attnd::fuzz {
namespace {

using Tensors = std::map<std::string, cli::StoredTensor>;

// An input that starts with a brace is a header, a line end and the data. It is given the header's
// size, which few changes would get right. Any other is a file as it stands.
std::string ToFile(std::string_view input) {
  if (!input.starts_with('{')) return std::string(input);
  const uint64_t size = std::min(input.find('\n'), input.size() - 1) + 1;
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)).append(input);
}

std::string InputOf(const Tensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    absl::StrAppend(&header, ",\"", name, R"(":{"dtype":")", tensor.dtype, R"(","shape":[)",
                    absl::StrJoin(tensor.shape, ","), R"(],"data_offsets":[)", data.size(), ",",
                    data.size() + tensor.data.size(), "]}");
    data += tensor.data;
  }
  return header + "}\n" + data;
}

// Changes a tensor's name, type or shape, and gives it the bytes that it then needs.
void Reshape(Tensors& tensors, std::minstd_rand& random) {
  constexpr std::array kNames = {
      "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "sinks", "alibi_slopes", "mask"};
  constexpr std::array<std::pair<const char*, int>, 7> kTypes = {
      {{"BOOL", 1}, {"F16", 2}, {"BF16", 2}, {"F32", 4}, {"I32", 4}, {"F64", 8}, {"I64", 8}}};
  constexpr std::array<int64_t, 10> kSizes = {0,        0, 1, 1, 2, 3, 4, 1 << 26, int64_t{1} << 32,
                                              INT64_MAX};
  const auto pick = [&](const auto& list) { return list[random() % list.size()]; };
  const size_t axis = random() % 5;
  const int64_t size = pick(kSizes);
  const size_t change = random() % 8;
  if (change == 0) tensors.erase(pick(kNames));
  if (change == 1) tensors[pick(kNames)] = tensors[pick(kNames)];
  if (change == 2) tensors[pick(kNames)].dtype = pick(kTypes).first;
  if (change == 3) tensors[pick(kNames)].shape.resize(axis, 1);
  for (auto& [name, tensor] : tensors) {
    if (change > 3 && axis < tensor.shape.size() && random() % 3 > 0) tensor.shape[axis] = size;
    double bytes = 0;
    for (const auto& [dtype, element] : kTypes) bytes += tensor.dtype == dtype ? element : 0;
    for (const int64_t each : tensor.shape) bytes *= static_cast<double>(each);
    if (bytes <= 512) tensor.data.resize(static_cast<size_t>(bytes));
  }
}

// Returns those that can be read.
Tensors TakeEach(cli::SafetensorsReader file) {
  Tensors tensors;
  for (const std::string& name : file.Unread()) {
    try {
      const cli::StoredTensor& taken = tensors.emplace(name, file.Take(name)).first->second;
      const v1::Tensor tensor = cli::ToMessage(name, taken);
      Require(tensor.data().empty() || client::IsWellFormed(tensor, tensor.shape_size()),
              "a tensor has the bytes of its shape", name);
    } catch (const cli::Failure& failure) {
      Require(*failure.what() != 0 || name.starts_with('\0'), "a failure names its cause");
    }
  }
  return tensors;
}

void ReadAsBatch(const std::string& path) {
  cli::SafetensorsReader file(path);
  v1::AttendRequest request;
  const std::optional<cli::DenseBatch> dense = cli::ReadRequest(file, request);
  if (!dense) return;
  // The output has q's rows, and goes back the way that q came.
  cli::StoredTensor back = cli::FromMessage(*request.mutable_q());
  dense->FromRagged(back);
  const cli::StoredTensor q = cli::SafetensorsReader(path).Take("q");
  Require(back.shape == q.shape && back.data == q.data, "the output has the layout of q");
}

}  // namespace

std::vector<std::string> Seeds() {
  const std::string eight = "abcdefgh";
  const cli::StoredTensor ragged{"F16", {2, 1, 2}, eight};
  const cli::StoredTensor dense{"BF16", {1, 2, 2, 1}, eight};
  const cli::StoredTensor empty{"F32", {2, 1, 0, 4}};
  const cli::StoredTensor bounds{"I32", {3}, std::string("\0\0\0\0\1\0\0\0\2\0\0\0", 12)};
  return {InputOf({{"q", ragged},
                   {"k", ragged},
                   {"v", ragged},
                   {"cu_seqlens_q", bounds},
                   {"cu_seqlens_k", bounds},
                   {"sinks", {"F64", {1}, eight}}}),
          InputOf({{"q", dense},
                   {"k", dense},
                   {"v", dense},
                   {"mask", {"BOOL", {1, 2, 2}, "\1\1\1\1"}},
                   {"alibi_slopes", {"F32", {2}, eight}},
                   {"extra", {"I64", {}, eight}}}),
          InputOf({{"q", empty}, {"k", empty}, {"v", empty}}),
          ToFile(InputOf({{"q", ragged}, {"k", ragged}, {"v", ragged}}))};
}

// Any exception but Failure is a finding.
bool Run(std::string_view input) {
  const std::string path = FileOf(ToFile(input));
  try {
    TakeEach(cli::SafetensorsReader(path));
    ReadAsBatch(path);
  } catch (const cli::Failure&) {
    return false;
  }
  return true;
}

// Few changes to the bytes leave shapes, offsets and data in agreement.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  if (random() % 2 == 0) return LLVMFuzzerMutate(data, size, most);
  char* const input = reinterpret_cast<char*>(data);
  Tensors tensors;
  try {
    tensors = TakeEach(cli::SafetensorsReader(FileOf(ToFile({input, size}))));
  } catch (const cli::Failure&) {
    const std::vector<std::string> seeds = Seeds();
    tensors = TakeEach(cli::SafetensorsReader(FileOf(ToFile(seeds[random() % seeds.size()]))));
  }
  for (size_t changes = 1 + random() % 3; changes > 0; --changes) Reshape(tensors, random);
  return InputOf(tensors).copy(input, most);
}

}  // namespace attnd::fuzz
