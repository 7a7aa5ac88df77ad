// Reads and writes safetensors files. Both throw Failure, with the file's name in the message.
#pragma once

#include <cstdint>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "attnd/v1/attnd.pb.h"

namespace attnd::cli {

struct StoredTensor {
  std::string dtype;  // As the format spells it: "F32", "BF16", "I64", "BOOL".
  std::vector<int64_t> shape;
  std::string data;
};

std::string Describe(const StoredTensor& tensor);
// These take f32, f16 and bf16, and move the data.
v1::Tensor ToMessage(const std::string& name, StoredTensor tensor);
StoredTensor FromMessage(v1::Tensor& tensor);

class SafetensorsReader {
 public:
  // Reads only the header.
  explicit SafetensorsReader(const std::string& path);

  bool Has(const std::string& name) const { return entries_.contains(name); }
  // The data has exactly the size that the type and shape call for. Takes the tensor off Unread().
  StoredTensor Take(const std::string& name);
  std::vector<std::string> Unread() const;
  // Names them on standard output, so that a misspelt tensor is noticed.
  void PrintUnread() const;

 private:
  struct Entry {
    std::string dtype;
    std::vector<int64_t> shape;
    uint64_t begin = 0;
    uint64_t end = 0;
  };

  std::string ReadAt(uint64_t offset, uint64_t size);

  std::string path_;
  std::ifstream file_;
  uint64_t data_start_ = 0;
  uint64_t data_size_ = 0;
  std::map<std::string, Entry> entries_;
};

// A regular file is replaced whole or not at all.
void WriteSafetensors(const std::string& path, const std::map<std::string, StoredTensor>& tensors);

}  // namespace attnd::cli
