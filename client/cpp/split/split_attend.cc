#include "client/cpp/split/split_attend.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "attnd/merge.h"
#include "attnd/tensor.h"

namespace attnd::client {
namespace {

// Some whole sequences, or a piece of one. Queries and keys are rows of the whole batch.
struct Part {
  Range sequences;
  Range kv_heads;
  Range queries;
  Range keys;
};

int64_t ValueDimOf(const v1::AttendRequest& request) {
  if (request.has_v_dim_in_k()) return request.v_dim_in_k();
  return request.v().shape_size() == 3 ? request.v().shape(2) : 0;
}

// Checks the fields that splitting relies on. The server checks the others in each part.
absl::Status CheckCuttable(const v1::AttendRequest& request) {
  const v1::Tensor& q = request.q();
  const v1::Tensor& k = request.k();
  const v1::Tensor& v = request.has_v_dim_in_k() ? k : request.v();
  for (const auto& [name, tensor] : {std::pair{"q", &q}, {"k", &k}, {"v", &v}}) {
    if (absl::Status status = CheckTokens(name, *tensor); !status.ok()) return status;
  }
  if (q.shape(1) % k.shape(1) != 0) {
    return Refuse("k has ", k.shape(1), " heads, which does not divide q's ", q.shape(1));
  }
  if (v.shape(0) != k.shape(0) || v.shape(1) != k.shape(1)) {
    return Refuse("v must have k's ", k.shape(0), " tokens and ", k.shape(1), " heads");
  }
  if (ValueDimOf(request) < 1 || ValueDimOf(request) > v.shape(2)) {
    return Refuse("v_dim_in_k is ", request.v_dim_in_k(), ", but must be 1 to ", k.shape(2));
  }
  if (absl::Status status = CheckPerHead(request.options(), q.shape(1)); !status.ok()) {
    return status;
  }
  int64_t queries = q.shape(0);
  int64_t keys = k.shape(0);
  for (int i = 0; i < request.sequences_size(); ++i) {
    const v1::Sequence& sequence = request.sequences(i);
    if (sequence.queries() < 0 || sequence.queries() > queries || sequence.keys() < 0 ||
        sequence.keys() > keys) {
      return Refuse("sequences[", i, "] has ", sequence.queries(), " queries and ", sequence.keys(),
                    " keys, but only 0 to ", queries, " and 0 to ", keys, " are left in q and k");
    }
    const v1::Tensor& mask = sequence.mask();
    if (sequence.has_mask() && (!IsWellFormed(mask, 2) || mask.shape(0) != sequence.queries() ||
                                mask.shape(1) > sequence.keys())) {
      return Refuse("sequences[", i, "].mask must be [queries, at most keys]");
    }
    queries -= sequence.queries();
    keys -= sequence.keys();
  }
  if (request.sequences_size() > 0 && (queries != 0 || keys != 0)) {
    return Refuse("sequences leave ", queries, " rows of q and ", keys, " rows of k unused");
  }
  return absl::OkStatus();
}

// The one estimate of size. Fits and the splitter must agree, or a sequence would be sent whole
// when alone and cut when in a batch.
struct Sizes {
  Sizes(const v1::AttendRequest& request, PartLimits limits)
      : room(RoomIn(limits, request.options())),
        query_head(QueryHeadBytes(request.q(), ValueDimOf(request))),
        key_head(CellBytes(request.k()) + CellBytes(request.v())) {}

  int64_t room;        // For tensors and sequences, in one message.
  int64_t query_head;  // One head of one query.
  int64_t key_head;    // One head of one key and its value.
};

class Splitter {
 public:
  Splitter(const v1::AttendRequest& request, PartLimits limits, const SendAttend& send)
      : request_(request),
        send_(send),
        group_(request.q().shape(1) / request.k().shape(1)),
        max_sequences_(limits.sequences),
        sizes_(request, limits) {
    only_sequence_.set_queries(request.q().shape(0));
    only_sequence_.set_keys(request.k().shape(0));
    for (int64_t i = 0; i < std::max(1, request.sequences_size()); ++i) {
      query_rows_.push_back(query_rows_.back() + SequenceAt(i).queries());
      key_rows_.push_back(key_rows_.back() + SequenceAt(i).keys());
    }
  }

  absl::StatusOr<v1::AttendResponse> Run() {
    const v1::Tensor& q = request_.q();
    const int64_t rows = q.shape(0) * q.shape(1);
    const int64_t dim = ValueDimOf(request_);
    *response_.mutable_out() = MakeTensor(q.dtype(), {q.shape(0), q.shape(1), dim},
                                          std::string(rows * dim * ElementSize(q.dtype()), 0));
    *response_.mutable_lse() = MakeTensor(v1::DATA_TYPE_F32, {q.shape(0), q.shape(1)},
                                          std::string(rows * sizeof(float), 0));
    const int64_t count = std::ssize(query_rows_) - 1;
    for (int64_t first = 0, end = 0; first < count; first = end) {
      int64_t bytes = BytesOf(Whole({first, first + 1}));
      for (end = first + 1; end < count && end - first < max_sequences_; ++end) {
        bytes += BytesOf(Whole({end, end + 1}));
        if (bytes > sizes_.room) break;
      }
      const Part part = Whole({first, end});
      if (absl::Status status = end - first > 1 ? Attend(part) : Cut(part); !status.ok()) {
        return status;
      }
    }
    return std::move(response_);
  }

 private:
  const v1::Sequence& SequenceAt(int64_t index) const {
    return request_.sequences().empty() ? only_sequence_
                                        : request_.sequences(static_cast<int>(index));
  }

  Part Whole(Range sequences) const {
    return {sequences,
            {0, request_.k().shape(1)},
            {query_rows_[sequences.begin], query_rows_[sequences.end]},
            {key_rows_[sequences.begin], key_rows_[sequences.end]}};
  }

  // The next four functions need a part that lies within one sequence.
  int64_t MaskKeys(const Part& part) const {
    const v1::Sequence& sequence = SequenceAt(part.sequences.begin);
    return sequence.has_mask() ? sequence.mask().shape(1) : 0;
  }

  int64_t QueryBytes(const Part& part) const {
    return kSequenceBytes + part.queries.size() * part.kv_heads.size() * group_ * sizes_.query_head;
  }

  int64_t BytesPerKey(const Part& part) const { return part.kv_heads.size() * sizes_.key_head; }

  int64_t BytesOf(const Part& part) const {
    return QueryBytes(part) + part.keys.size() * BytesPerKey(part) +
           part.queries.size() * MaskKeys(part);
  }

  absl::Status Cut(const Part& part) {
    if (BytesOf(part) <= sizes_.room) return Attend(part);
    const bool keys_fit = part.keys.size() * BytesPerKey(part) <= sizes_.room / 2;
    Range Part::* axis = nullptr;
    if (part.kv_heads.size() > 1) {
      axis = &Part::kv_heads;
    } else if (part.queries.size() > 1 && (keys_fit || QueryBytes(part) > sizes_.room / 2)) {
      axis = &Part::queries;
    } else {
      return AttendByKeys(part);
    }
    for (const Range half : {(part.*axis).FirstHalf(), (part.*axis).SecondHalf()}) {
      Part piece = part;
      piece.*axis = half;
      if (absl::Status status = Cut(piece); !status.ok()) return status;
    }
    return absl::OkStatus();
  }

  absl::Status Attend(const Part& part) { return Keep(part, Send(Build(part))); }

  absl::Status AttendByKeys(const Part& part) {
    const int64_t per_key = BytesPerKey(part) + (MaskKeys(part) > 0 ? part.queries.size() : 0);
    const int64_t step = std::max<int64_t>(1, (sizes_.room - QueryBytes(part)) / per_key);
    Merger merger;
    Part piece = part;
    do {
      piece.keys.end = std::min(piece.keys.begin + step, part.keys.end);
      v1::AttendRequest request = Build(piece);
      if (piece.keys.begin != part.keys.begin) request.mutable_options()->clear_sinks();
      const absl::StatusOr<v1::AttendResponse> result = Send(request);
      if (absl::Status status = result.ok() ? merger.Add(*result) : result.status(); !status.ok()) {
        return status;
      }
      piece.keys.begin = piece.keys.end;
    } while (piece.keys.begin < part.keys.end);
    return Keep(part, merger.Result());
  }

  v1::AttendRequest Build(const Part& part) const {
    const Range heads = part.kv_heads.Times(group_);
    v1::AttendRequest request;
    *request.mutable_q() = Gather(request_.q(), part.queries, heads);
    *request.mutable_k() = Gather(request_.k(), part.keys, part.kv_heads);
    if (request_.has_v_dim_in_k()) {
      request.set_v_dim_in_k(request_.v_dim_in_k());
    } else {
      *request.mutable_v() = Gather(request_.v(), part.keys, part.kv_heads);
    }
    *request.mutable_placement() = request_.placement();
    KeepHeads(heads, *request.mutable_options() = request_.options());
    for (int64_t i = part.sequences.begin; i < part.sequences.end; ++i) {
      *request.add_sequences() = part.sequences.size() > 1 ? SequenceAt(i) : PieceOfSequence(part);
    }
    return request;
  }

  v1::Sequence PieceOfSequence(const Part& part) const {
    const v1::Sequence& whole = SequenceAt(part.sequences.begin);
    const Range queries = part.queries.Plus(-query_rows_[part.sequences.begin]);
    const Range keys = part.keys.Plus(-key_rows_[part.sequences.begin]);
    const int64_t first_query = whole.has_query_position()
                                    ? whole.query_position()
                                    : Moved(whole.key_position(), whole.keys() - whole.queries());
    v1::Sequence piece;
    piece.set_queries(queries.size());
    piece.set_keys(keys.size());
    piece.set_query_position(Moved(first_query, queries.begin));
    piece.set_key_position(Moved(whole.key_position(), keys.begin));
    const Range columns = keys.Plus(MaskKeys(part) - whole.keys());
    if (columns.end > 0) {
      *piece.mutable_mask() =
          Gather(whole.mask(), queries, {std::max<int64_t>(columns.begin, 0), columns.end});
    }
    return piece;
  }

  absl::StatusOr<v1::AttendResponse> Send(const v1::AttendRequest& request) {
    absl::StatusOr<v1::AttendResponse> result = send_(request);
    if (result.ok()) AddTimes(result->execution(), *response_.mutable_execution());
    return result;
  }

  absl::Status Keep(const Part& part, const absl::StatusOr<v1::AttendResponse>& result) {
    if (!result.ok()) return result.status();
    const Range heads = part.kv_heads.Times(group_);
    absl::Status status = Scatter(result->out(), part.queries, heads, *response_.mutable_out());
    status.Update(Scatter(result->lse(), part.queries, heads, *response_.mutable_lse()));
    return status;
  }

  const v1::AttendRequest& request_;
  const SendAttend& send_;
  const int64_t group_;
  const int64_t max_sequences_;
  const Sizes sizes_;
  v1::Sequence only_sequence_;
  std::vector<int64_t> query_rows_ = {0};  // Where each sequence starts, and the last one ends.
  std::vector<int64_t> key_rows_ = {0};
  v1::AttendResponse response_;
};

}  // namespace

bool Fits(const v1::AttendRequest& request, PartLimits limits) {
  if (request.sequences_size() > limits.sequences) return false;
  const v1::Tensor& q = request.q();
  const v1::Tensor& k = request.k();
  // A malformed request is sent whole, since the server gives the best error for it.
  if (!CheckCuttable(request).ok())
    return std::cmp_less_equal(request.ByteSizeLong(), limits.bytes);
  const Sizes sizes(request, limits);
  int64_t bytes = std::max(1, request.sequences_size()) * kSequenceBytes +
                  q.shape(0) * q.shape(1) * sizes.query_head +
                  k.shape(0) * k.shape(1) * sizes.key_head;
  for (const v1::Sequence& sequence : request.sequences()) {
    bytes += std::ssize(sequence.mask().data());
  }
  return bytes <= sizes.room;
}

absl::StatusOr<v1::AttendResponse> AttendInParts(const v1::AttendRequest& request,
                                                 PartLimits limits, const SendAttend& send) {
  if (absl::Status status = CheckCuttable(request); !status.ok()) return status;
  return Splitter(request, limits, send).Run();
}

}  // namespace attnd::client
