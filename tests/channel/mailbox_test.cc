// A client writes anything into its channel's shared memory. The server survives, gives back what
// the channel held, and keeps another identity's results right.
#include <cstddef>
#include <cstring>
#include <map>
#include <random>

#include <google/protobuf/text_format.h>

#include "tests/channel/bystander.h"
#include "tests/channel/raw_channel.h"

namespace attnd::test {
namespace {

using dataplane::Flags;
using dataplane::Mailbox;
using Requests = std::vector<v1::ChannelRequest>;

// Sound requests whose tensors all lie in one region, block tables and slots too.
class Script {
 public:
  Script(const client::Lease& lease, v1::PageOwner owner)
      : model_(lease, ModelSpec(owner)),
        region_(ValueOf(client::HostRegion::Create(lease, 1 << 18))),
        area_(ValueOf(region_.Bytes())) {}

  Model& model() { return model_; }
  std::span<char> used_area() const { return area_.first(used_); }

  // A step, and then two stateless calls. It writes their tensors anew.
  Requests Write(uint64_t number) {
    used_ = 0;
    const Tokens tokens = {5, 1, 2};
    Requests requests(1);
    v1::BeginStep& begin = *requests[0].mutable_begin();
    v1::StepBatch batch = *model_.BatchFor(tokens);
    for (v1::GroupTables& tables : *batch.mutable_tables()) {
      *tables.mutable_block_table() = Place(tables.block_table());
      *tables.mutable_slots() = Place(tables.slots());
      begin.mutable_order()->set_writer(1);
    }
    *begin.mutable_batch() = batch;
    begin.mutable_order()->set_number(number);
    for (const LayerCall& call : forward_) {
      v1::StepRequest& layer = *requests.emplace_back().mutable_layer() = call.settings;
      if (layer.layer() == 2) *layer.mutable_batch() = batch;
      PlaceAttention(call, layer);
    }
    requests.back().set_repeat(kModelLayers - 1);
    requests.emplace_back().mutable_end();

    v1::AttendRequest& attend = *requests.emplace_back().mutable_attend();
    MergeText("sequences { queries: 8 keys: 8 }", attend);
    PlaceAttention(forward_[1], attend);
    v1::ProjectRequest& project = *requests.emplace_back().mutable_project();
    *project.mutable_x() = Place(matrix_);
    *project.mutable_inline_weight() = Place(matrix_);
    *project.mutable_regions()->mutable_out() = Place(matrix_).slice();
    requests.emplace_back().mutable_end();
    for (size_t i = 0; i < requests.size(); ++i) requests[i].set_tag(i + 1);
    return requests;
  }

 private:
  v1::Tensor Place(v1::Tensor tensor) {
    const int64_t bytes =
        static_cast<int64_t>(tensor.data().copy(&area_[used_], std::string::npos));
    tensor.clear_data();
    *tensor.mutable_slice() = region_.Slice(used_, bytes);
    used_ += RoundUp<int64_t>(bytes, 16);
    return tensor;
  }
  void PlaceAttention(const LayerCall& call, auto& request) {
    *request.mutable_q() = Place(call.q);
    *request.mutable_k() = Place(call.k);
    *request.mutable_v() = Place(call.v);
    *request.mutable_regions()->mutable_out() = Place(call.out).slice();
    if (call.lse.shape_size() > 0)
      *request.mutable_regions()->mutable_lse() = Place(call.lse).slice();
  }

  Model model_;
  const Forward forward_ = RandomForward(model_.spec(), {8}, 1);
  const v1::Tensor matrix_ = RandomTensor({8, 8}, 1);
  client::HostRegion region_;
  std::span<char> area_;
  int64_t used_ = 0;
};

// Sends and posts a request, and waits for at most `patience`. Gives an answer's status.
absl::Status Play(RawMailbox& mailbox, const v1::ChannelRequest& request,
                  std::chrono::milliseconds patience = std::chrono::minutes(2)) {
  Mailbox& box = mailbox.box();
  const bool posted =
      request.has_layer() || request.has_repeat() || request.has_attend() || request.has_project();
  const uint32_t answers = box.answers;
  mailbox.Send(request);
  if (posted) mailbox.Post(request.tag());
  const auto over = [&] {
    return box.closed != 0 || (posted ? box.flags.ends_wait() : box.answers != answers);
  };
  for (const auto end = std::chrono::steady_clock::now() + patience; !over();) {
    if (std::chrono::steady_clock::now() > end) return absl::UnknownError("there is no answer");
    box.to_client.Sleep(over, std::chrono::milliseconds(1));
  }
  if (box.closed != 0) return absl::UnavailableError("the channel has closed");
  if (posted) return absl::OkStatus();
  box.flags.state = Flags::kDone;
  box.flags.released = 0;
  return StatusIn({box.answer.data(), std::min(box.answer_bytes.load(), Mailbox::kAnswerBytes)});
}

// Sets or clears one field, at any depth.
void Mutate(Message& message, std::span<const uint64_t> handles, std::mt19937& random) {
  using Field = google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& mirror = *message.GetReflection();
  std::vector<const Field*> fields;
  mirror.ListFields(message, &fields);
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  const Field* const field = fields.empty() || random() % 5 == 0
                                 ? type.field(static_cast<int>(random() % type.field_count()))
                                 : fields[random() % fields.size()];
  if (random() % 10 == 0) return mirror.ClearField(&message, field);
  const int size = field->is_repeated() ? mirror.FieldSize(message, field) : 0;
  const int index = static_cast<int>(random() % (size + 1));
  if (field->message_type() != nullptr) {
    return Mutate(!field->is_repeated() ? *mirror.MutableMessage(&message, field)
                  : index < size        ? *mirror.MutableRepeatedMessage(&message, field, index)
                                        : *mirror.AddMessage(&message, field),
                  handles, random);
  }
  constexpr std::array kOdd = {"-1", "1e30", "nan", "'cpu'", "''", "9223372036854775807"};
  const uint64_t power = uint64_t{1} << random() % 40;
  // A value that does not suit the field's type is drawn again.
  for (google::protobuf::LogSilencer quiet;;) {
    const std::array values = {absl::StrCat(random() % 10), absl::StrCat(power - random() % 2),
                               absl::StrCat(handles[random() % handles.size()]),
                               std::string(kOdd[random() % kOdd.size()])};
    if (google::protobuf::TextFormat::ParseFieldValueFromString(values[random() % values.size()],
                                                                field, &message)) {
      break;
    }
  }
  if (index == size) return;
  mirror.SwapElements(&message, field, index, size);
  mirror.RemoveLast(&message, field);
}

class HostileMailbox : public testing::Test {
 protected:
  static v1::PageOwner OwnerFor(uint32_t seed) {
    return seed % 2 == 0 ? v1::PAGE_OWNER_SERVER : v1::PAGE_OWNER_CALLER;
  }

  // The hostile channel has been closed.
  void ExpectNoHarm(Script& script) {
    ASSERT_TRUE(Eventually([&] { return OpenChannels(server_, Transport::kMemory) == 1; }))
        << server_.err();
    if (!script.model().sequences().empty()) {
      EXPECT_TRUE(script.model().ReleaseFreesAll());
    }
    ASSERT_TRUE(bystander_.GoesOn()) << server_.err();
  }

  const TempDir files_;
  ServerProcess server_{ServerArguments({"--token-file", files_.Write("tokens", "ann a\neve e")})};
  const Bystander bystander_{client::Client(server_.address(), {.token = "a"}), Transport::kMemory};
  const client::Lease lease_ =
      ValueOf(client::Lease::Open(client::Client(server_.address(), {.token = "e"})));
};

// Each seed's first step is left alone. In the others, bytes change under the server as it reads.
TEST_F(HostileMailbox, ArbitraryBytes) {
  for (uint32_t seed = 0; seed < 64 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Script script(lease_, OwnerFor(seed));
    RawMailbox mailbox(lease_);
    Mailbox& box = mailbox.box();
    {
      const ChannelStream stream(server_.address(), "e", lease_.handle(), mailbox.handle());
      ASSERT_OK(stream.status());
      for (const v1::ChannelRequest& request : script.Write(1)) ASSERT_OK(Play(mailbox, request));
      const auto bytes_of = [](auto& part, size_t size) {
        return std::span(reinterpret_cast<char*>(&part), size);
      };
      const std::span<char> area = script.used_area();
      const std::array targets = {bytes_of(box.flags, 16),
                                  bytes_of(box.to_server, 8),
                                  bytes_of(box.written, 8),
                                  bytes_of(box, offsetof(Mailbox, answer)),
                                  bytes_of(box.ring, 5 * mailbox.written()),
                                  bytes_of(box, sizeof(box)),
                                  area.first(1024),  // A caller's tables come first.
                                  area};
      const std::jthread scribbler(
          [&, target = targets[seed / 2 % targets.size()]](const std::stop_token& stop) {
            for (std::mt19937 random(seed); !stop.stop_requested();) {
              const size_t first = random() % target.size();
              const size_t count = std::min<size_t>(1 << random() % 3 * 3, target.size() - first);
              // A small number is more often taken for a tag, a count or a page.
              const uint32_t most = random() % 2 == 0 ? 4 : 256;
              for (char& byte : target.subspan(first, count))
                byte = static_cast<char>(random() % most);
              box.to_server.Ring();
              std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
            }
          });
      for (uint64_t number = 2; number <= 5; ++number) {
        script.model().Advance({5, 1, 2});
        for (const v1::ChannelRequest& request : script.Write(number)) {
          Play(mailbox, request, std::chrono::milliseconds(2)).IgnoreError();
        }
      }
    }
    ExpectNoHarm(script);
  }
}

TEST(StalledMailbox, LetsGoOfItsMemory) {
  const ServerProcess server(ServerArguments({"--stall-seconds", "0.2"}));
  const auto lease = ValueOf(client::Lease::Open(client::Client(server.address())));
  RawMailbox mailbox(lease);
  Mailbox& box = mailbox.box();
  const ChannelStream stream(server.address(), "", lease.handle(), mailbox.handle());
  ASSERT_OK(stream.status());

  v1::ChannelRequest never_posted;
  MergeText("tag: 1 attend { regions { out {} } }", never_posted);
  for (int i = 0; i < 10000; ++i) never_posted.mutable_attend()->add_sequences()->set_keys(1);
  mailbox.Send(never_posted);
  ASSERT_TRUE(Eventually([&] { return box.flags.released != 0; }));
  v1::ChannelRequest end;
  end.mutable_end();
  EXPECT_THAT(Play(mailbox, end), Fails(Code::kUnavailable, "--stall-seconds"));

  const uint32_t size_with_no_body = 1 << 20;
  std::memcpy(&box.ring.at(mailbox.written()), &size_with_no_body, sizeof(size_with_no_body));
  box.written += sizeof(size_with_no_body);
  box.to_server.Ring();
  ASSERT_TRUE(Eventually([&] { return box.closed != 0; }));
  EXPECT_THAT(StatusIn({box.farewell.data(), box.farewell_bytes}),
              Fails(Code::kUnavailable, "--stall-seconds"));
}

TEST_F(HostileMailbox, MutatedRequestsAreAnsweredOrRefused) {
  std::map<Code, int> codes;
  for (uint32_t seed = 0; seed < 40 && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    Script script(lease_, OwnerFor(seed));
    RawMailbox mailbox(lease_);
    std::vector<uint64_t> handles = bystander_.model().sequences();
    handles.insert(handles.end(), {bystander_.model().pool().handle(), mailbox.handle(),
                                   script.model().pool().handle(), lease_.handle()});
    {
      const ChannelStream stream(server_.address(), "e", lease_.handle(), mailbox.handle());
      ASSERT_OK(stream.status());
      for (uint64_t number = 1; number <= 25; ++number) {
        Requests requests = script.Write(number);
        requests[1 + kModelLayers].mutable_end()->set_undo(number < 25);
        v1::ChannelRequest& changed = requests[random() % (requests.size() - 1)];
        do Mutate(changed, handles, random);
        while (random() % 3 == 0);
        SCOPED_TRACE(testing::Message() << "seed " << seed << ": " << changed.ShortDebugString());
        for (const v1::ChannelRequest& request : requests) {
          const absl::Status status = Play(mailbox, request);
          if (!request.begin().token().empty()) {
            ASSERT_THAT(status, Fails(Code::kUnauthenticated, "the token is wrong"));
            continue;
          }
          ASSERT_THAT(status, testing::AnyOf(IsAnAnswerOrARefusal(), Fails(Code::kCancelled, ""),
                                             Fails(Code::kDeadlineExceeded, "")));
          if (request.has_end()) ++codes[status.code()];
        }
      }
    }
    ExpectNoHarm(script);
  }
  for (const Code code : {Code::kOk, Code::kInvalidArgument, Code::kNotFound}) {
    EXPECT_GT(codes[code], 0) << code;
  }
}

TEST_F(HostileMailbox, ABrokenRingClosesTheChannelAndSaysWhy) {
  const std::vector<std::tuple<std::string, uint64_t, Code>> cases = {
      {"", Mailbox::kRingBytes + 1, Code::kInvalidArgument},
      {"", UINT64_MAX, Code::kInvalidArgument},
      {"\xff\xff\xff\xff", 4, Code::kResourceExhausted},
      {std::string("\1\0\0\0\xff", 5), 5, Code::kInvalidArgument}};
  for (const auto& [bytes, count, code] : cases) {
    Script script(lease_, v1::PAGE_OWNER_SERVER);
    const std::string before = script.model().State();
    RawMailbox mailbox(lease_);
    Mailbox& box = mailbox.box();
    const ChannelStream stream(server_.address(), "e", lease_.handle(), mailbox.handle());
    const Requests requests = script.Write(1);
    for (int i = 0; i < 3; ++i) ASSERT_OK(Play(mailbox, requests[i]));
    bytes.copy(&box.ring[mailbox.written()], bytes.size());
    box.written += count;
    box.to_server.Ring();
    ASSERT_TRUE(Eventually([&] { return box.closed != 0 && box.flags.released != 0; }));
    EXPECT_THAT(StatusIn({box.farewell.data(), box.farewell_bytes}), Fails(code, ""));
    EXPECT_EQ(script.model().State(), before);
    ExpectNoHarm(script);
  }
}

}  // namespace
}  // namespace attnd::test
