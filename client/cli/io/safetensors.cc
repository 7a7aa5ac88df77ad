#include "client/cli/io/safetensors.h"

#include <cerrno>
#include <cstring>
#include <filesystem>

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "attnd/tensor.h"
#include "client/cli/base/failure.h"
#include "client/cli/base/names.h"
#include "client/cli/io/output_file.h"

namespace attnd::cli {
namespace {

namespace fs = std::filesystem;
using SortedJson = nlohmann::json;

// A file is the header's size in these bytes, little-endian, then the JSON header, then the data.
constexpr uint64_t kSizeBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

// 0 for the types that attnctl has no use for.
uint64_t ElementSizeOf(const std::string& dtype) {
  static const std::map<std::string, uint64_t> sizes = {
      {"BOOL", 1}, {"F16", 2}, {"BF16", 2}, {"F32", 4}, {"I32", 4}, {"F64", 8}, {"I64", 8}};
  return sizes.contains(dtype) ? sizes.at(dtype) : 0;
}

const std::map<std::string, v1::DataType>& FileTypes() {
  static const std::map<std::string, v1::DataType> types = {
      {"F32", v1::DATA_TYPE_F32}, {"F16", v1::DATA_TYPE_F16}, {"BF16", v1::DATA_TYPE_BF16}};
  return types;
}

std::vector<int64_t> Sizes(const SortedJson& array) {
  std::vector<int64_t> sizes;
  for (const SortedJson& size : array.get_ref<const SortedJson::array_t&>()) {
    sizes.push_back(size.is_number_unsigned() ? size.get<int64_t>() : -1);
  }
  return sizes;
}

}  // namespace

std::string Describe(const StoredTensor& tensor) {
  return absl::StrCat(tensor.dtype, " [", absl::StrJoin(tensor.shape, ", "), "]");
}

v1::Tensor ToMessage(const std::string& name, StoredTensor tensor) {
  if (!FileTypes().contains(tensor.dtype)) {
    throw Failure(name, " is ", tensor.dtype, ", but must be F32, F16 or BF16");
  }
  return client::MakeTensor(FileTypes().at(tensor.dtype), tensor.shape, std::move(tensor.data));
}

StoredTensor FromMessage(v1::Tensor& tensor) {
  return {NameOf(FileTypes(), tensor.dtype()),
          {tensor.shape().begin(), tensor.shape().end()},
          std::move(*tensor.mutable_data())};
}

SafetensorsReader::SafetensorsReader(const std::string& path) : path_(path) {
  std::error_code error;
  const uint64_t file_size = fs::file_size(path, error);
  if (error) throw Failure("cannot read ", path, ": ", error.message());
  file_.open(path, std::ios::binary);
  if (!file_) throw Failure("cannot read ", path, ": ", std::strerror(errno));

  uint64_t header_size = 0;
  if (file_size >= kSizeBytes) std::memcpy(&header_size, ReadAt(0, kSizeBytes).data(), kSizeBytes);
  if (header_size == 0 || header_size > std::min(kMaxHeaderBytes, file_size - kSizeBytes)) {
    throw Failure(path, " is not a safetensors file, or is cut short");
  }
  data_start_ = kSizeBytes + header_size;
  data_size_ = file_size - data_start_;
  const SortedJson header = SortedJson::parse(ReadAt(kSizeBytes, header_size), nullptr, false);
  if (!header.is_object())
    throw Failure(path, " is not a safetensors file: its header is not JSON");
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    try {
      const std::vector<int64_t> offsets = Sizes(entry.at("data_offsets"));
      entries_[name] = {entry.at("dtype").get<std::string>(), Sizes(entry.at("shape")),
                        static_cast<uint64_t>(offsets.at(0)), static_cast<uint64_t>(offsets.at(1))};
    } catch (const std::exception&) {
      throw Failure(path, ": tensor ", name, " lacks a valid dtype, shape or data_offsets");
    }
  }
}

StoredTensor SafetensorsReader::Take(const std::string& name) {
  const auto node = entries_.extract(name);
  if (node.empty()) {
    throw Failure(path_, " has no tensor named ", name, entries_.empty() ? "" : "; it does have ",
                  absl::StrJoin(Unread(), ", ").substr(0, 200));
  }
  const Entry& entry = node.mapped();
  uint64_t bytes = ElementSizeOf(entry.dtype);
  if (bytes == 0) throw Failure(path_, ": ", name, " has the unsupported type ", entry.dtype);
  if (entry.begin > entry.end || entry.end > data_size_) {
    throw Failure(path_, ": ", name, " lies outside the file, which may be cut short");
  }
  bool valid = true;
  for (const int64_t size : entry.shape) {
    valid = valid && size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
  }
  if (!valid || bytes != entry.end - entry.begin) {
    throw Failure(path_, ": ", name, " has ", entry.end - entry.begin, " bytes, which is not ",
                  entry.dtype, " [", absl::StrJoin(entry.shape, ", "), "]");
  }
  return {entry.dtype, entry.shape, ReadAt(data_start_ + entry.begin, bytes)};
}

std::vector<std::string> SafetensorsReader::Unread() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

void SafetensorsReader::PrintUnread() const {
  if (entries_.empty()) return;
  absl::PrintF("not used from %s: %s\n", path_, absl::StrJoin(Unread(), ", "));
}

std::string SafetensorsReader::ReadAt(uint64_t offset, uint64_t size) {
  std::string bytes(size, 0);
  file_.seekg(static_cast<std::streamoff>(offset));
  if (!file_.read(bytes.data(), static_cast<std::streamsize>(size))) {
    throw Failure("cannot read ", path_, ": ", std::strerror(errno));
  }
  return bytes;
}

void WriteSafetensors(const std::string& path, const std::map<std::string, StoredTensor>& tensors) {
  SortedJson header = SortedJson::object();
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + tensor.data.size()}}};
    offset += tensor.data.size();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');  // Keeps the data aligned for readers that map it.
  const uint64_t header_size = text.size();

  std::vector<std::string_view> pieces = {{reinterpret_cast<const char*>(&header_size), kSizeBytes},
                                          text};
  for (const auto& [name, tensor] : tensors) pieces.push_back(tensor.data);
  WriteWhole(path, pieces);
}

}  // namespace attnd::cli
