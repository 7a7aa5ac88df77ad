// The request target's input: a list of unary calls and of one StepStream's requests, each with its
// bytes on the wire.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <google/protobuf/message.h>

#include "server/rpc/handlers/call.h"

namespace attnd::fuzz {

using Message = google::protobuf::Message;
using FieldType = google::protobuf::FieldDescriptor;

struct Call {
  std::string_view name() const;
  // Null if the bytes do not parse.
  std::unique_ptr<Message> Request() const;
  std::unique_ptr<Message> Response(const std::string& reply) const;

  size_t method = 0;       // In Methods().
  bool cancelled = false;  // Before the server has seen it.
  // The server draws handles at random, so n stands for the nth that the input has been given.
  std::string bytes;
};

const std::vector<rpc::Method>& Methods();

// A call is a byte for its method and `cancelled`, two for its size, and its bytes. Any input is a
// list of calls.
std::vector<Call> Decode(std::string_view input);
std::string Encode(const std::vector<Call>& calls);

// `message` and all those within it.
std::vector<Message*> PartsOf(Message& message);

// Puts change(value) in the place of each value of the 64-bit fields that `picks`, at any depth.
void ChangeNumbers(Message& message, bool (*picks)(const FieldType&),
                   const std::function<uint64_t(uint64_t)>& change);
bool IsHandle(const FieldType& field);

// Gives each tensor the bytes that its shape needs, unless those are many. Returns whether all had
// them.
bool FitTensors(Message& message);

}  // namespace attnd::fuzz
