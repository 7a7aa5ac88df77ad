#include "client/cpp/split/split_attend.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "attnd/merge.h"
#include "attnd/tensor.h"
#include "client/cpp/base/workers.h"
#include "client/cpp/split/lists_and_bias.h"

namespace attnd::client {
namespace {

// Some whole sequences, or a piece of one. Queries and keys are rows of the whole batch.
struct Part {
  Range sequences;
  Range kv_heads;
  Range queries;
  Range keys;
};

// The one estimate of size. Fits and the splitter must agree, or a sequence would be sent whole
// when alone and cut when in a batch.
struct Sizes {
  Sizes(const v1::AttendRequest& request, const Tensors& tensors, PartLimits limits)
      : room(RoomIn(limits, request.options())),
        query_head(QueryHeadBytes(tensors.q, ValueDimOf(request, tensors))),
        key_head(CellBytes(tensors.k) + CellBytes(tensors.v)) {}

  int64_t room;        // For tensors and sequences, in one message.
  int64_t query_head;  // One head of one query.
  int64_t key_head;    // One head of one key and its value.
};

class Splitter {
 public:
  Splitter(const v1::AttendRequest& request, const Tensors& tensors, PartLimits limits,
           Pipeline pipeline, SendAttend send)
      : request_(request),
        tensors_(tensors),
        send_(send),
        group_(tensors.q.shape[1] / tensors.k.shape[1]),
        sizes_(request, tensors, limits),
        wanted_(std::min(sizes_.room, pipeline.part_bytes)) {
    only_sequence_.set_queries(tensors.q.rows());
    only_sequence_.set_keys(tensors.k.rows());
    const int64_t count = std::max(1, request.sequences_size());
    for (int64_t i = 0; i < count; ++i) {
      query_rows_.push_back(query_rows_.back() + SequenceAt(i).queries());
      key_rows_.push_back(key_rows_.back() + SequenceAt(i).keys());
    }
    for (int64_t first = 0, end = 0; first < count; first = end) {
      int64_t bytes = BytesBesideBias(Whole({first, first + 1}));
      for (end = first + 1; end < count && end - first < limits.sequences; ++end) {
        bytes += BytesBesideBias(Whole({end, end + 1}));
        if (bytes + BiasFor(Whole({first, end + 1})).bytes() > wanted_) break;
      }
      end - first > 1 ? parts_.push_back(Whole({first, end})) : Cut(Whole({first, end}));
    }
    // Parts that could not be made small would multiply the memory.
    const int64_t largest =
        BytesOf(std::ranges::max(parts_, {}, [&](const Part& part) { return BytesOf(part); }));
    in_flight_ = std::clamp(pipeline.parts * wanted_ / largest, int64_t{1},
                            std::min(pipeline.parts, std::ssize(parts_)));
  }

  absl::StatusOr<v1::Execution> Run(const CallOptions& options) {
    std::atomic<size_t> next = 0;
    const auto work = [&](size_t /*thread*/) {
      absl::Status status;
      for (size_t index = 0; status.ok() && (index = next++) < parts_.size();) {
        const Part& part = parts_[index];
        const bool fits = part.sequences.size() > 1 || BytesOf(part) <= sizes_.room;
        status = fits ? Send(Build(part), TensorsOf(part)) : AttendByKeys(part);
      }
      if (!status.ok()) next = parts_.size();
      return status;
    };
    for (const absl::Status& status : Together(in_flight_, options, work)) ATTND_TRY(status);
    return execution_;
  }

 private:
  const v1::Sequence& SequenceAt(int64_t index) const {
    return request_.sequences().empty() ? only_sequence_
                                        : request_.sequences(static_cast<int>(index));
  }

  Part Whole(Range sequences) const {
    return {sequences,
            {0, tensors_.k.shape[1]},
            {query_rows_[sequences.begin], query_rows_[sequences.end]},
            {key_rows_[sequences.begin], key_rows_[sequences.end]}};
  }

  // These count from the first of a part's first sequence.
  Range OwnQueries(const Part& part) const {
    return part.queries.Plus(-query_rows_[part.sequences.begin]);
  }
  Range OwnKeys(const Part& part) const { return part.keys.Plus(-key_rows_[part.sequences.begin]); }

  TensorView ListsFor(const Part& part) const {
    return ListsOf(RowsOf(tensors_.indices, part.queries), part.kv_heads);
  }

  TensorView BiasFor(const Part& part) const {
    if (part.sequences.size() > 1) return BiasOf(tensors_.bias, {part.sequences});
    return BiasOf(tensors_.bias,
                  {part.sequences, part.kv_heads.Times(group_), OwnQueries(part), OwnKeys(part)});
  }

  // The next five functions count the mask of a part's first sequence only.
  int64_t MaskKeys(const Part& part) const {
    const v1::Sequence& sequence = SequenceAt(part.sequences.begin);
    return sequence.has_mask() ? sequence.mask().shape(1) : 0;
  }

  int64_t QueryBytes(const Part& part) const {
    return kSequenceBytes +
           part.queries.size() * part.kv_heads.size() * group_ * sizes_.query_head +
           ListsFor(part).bytes();
  }

  int64_t BytesPerKey(const Part& part) const { return part.kv_heads.size() * sizes_.key_head; }

  int64_t BytesBesideBias(const Part& part) const {
    return QueryBytes(part) + part.keys.size() * BytesPerKey(part) +
           part.queries.size() * MaskKeys(part);
  }

  int64_t BytesOf(const Part& part) const { return BytesBesideBias(part) + BiasFor(part).bytes(); }

  // Whether most of a part is lists and a bias that all heads share, but each query has its own of.
  bool IsMostlyShared(const Part& part) const {
    const TensorView lists = ListsFor(part);
    const TensorView bias = BiasFor(part);
    const int64_t shared = (lists.shape.size() == 2 ? lists.bytes() : 0) +
                           (bias && bias.shape[1] == 1 && bias.shape[2] > 1 ? bias.bytes() : 0);
    return shared > BytesOf(part) / 2;
  }

  // Only a part that does not fit a message is cut by anything but heads.
  void Cut(const Part& part) {
    const bool keys_fit = part.keys.size() * BytesPerKey(part) <= sizes_.room / 2;
    Range Part::* axis = &Part::kv_heads;
    if (BytesOf(part) > sizes_.room && part.queries.size() > 1 && IsMostlyShared(part)) {
      axis = &Part::queries;
    } else if (part.kv_heads.size() == 1 || BytesOf(part) <= wanted_) {
      if (BytesOf(part) <= sizes_.room || part.queries.size() <= 1 ||
          (!keys_fit && QueryBytes(part) <= sizes_.room / 2)) {
        return parts_.push_back(part);
      }
      axis = &Part::queries;
    }
    const auto [begin, end] = part.*axis;
    for (const Range half : {Range{begin, (begin + end) / 2}, Range{(begin + end) / 2, end}}) {
      Part piece = part;
      piece.*axis = half;
      Cut(piece);
    }
  }

  absl::Status AttendByKeys(const Part& part) {
    const Tensors whole = TensorsOf(part);
    const int64_t per_key = BytesPerKey(part) + (MaskKeys(part) > 0 ? part.queries.size() : 0) +
                            BiasOf(whole.bias, {.keys = {0, 1}}).bytes();
    const int64_t step = std::max<int64_t>(1, (sizes_.room - QueryBytes(part)) / per_key);
    v1::AttendResponse range;
    Tensors partial = whole;
    AllocateOutputs(whole.out.shape[2], true, range, partial);
    Merger merger;
    Part piece = part;
    do {
      piece.keys.end = std::min(piece.keys.begin + step, part.keys.end);
      v1::AttendRequest request = Build(piece);
      if (piece.keys.begin != part.keys.begin) request.mutable_options()->clear_sinks();
      Tensors own = TensorsOf(piece);
      own.out = partial.out;
      own.lse = partial.lse;
      v1::Tensor lists;
      if (own.indices) {
        ATTND_ASSIGN(own.indices, CopyInto(own.indices, lists));
        ATTND_TRY(KeepEntries(own.indices, {0, part.queries.size()},
                              IndexBlockOf(request.options()),
                              {PositionsOf(part), PositionsOf(piece)}));
      }
      ATTND_TRY(Send(request, own));
      ATTND_TRY(merger.Add(range));
      piece.keys.begin = piece.keys.end;
    } while (piece.keys.begin < part.keys.end);
    return merger.Write(whole.out, whole.lse);
  }

  // Of its keys.
  Range PositionsOf(const Part& part) const {
    const int64_t first = SequenceAt(part.sequences.begin).key_position();
    return {Moved(first, OwnKeys(part).begin), Moved(first, OwnKeys(part).end)};
  }

  Tensors TensorsOf(const Part& part) const {
    const auto of_queries = [&](const TensorView& whole) {
      return ColumnsOf(RowsOf(whole, part.queries), part.kv_heads.Times(group_));
    };
    const auto of_keys = [&](const TensorView& whole) {
      return ColumnsOf(RowsOf(whole, part.keys), part.kv_heads);
    };
    return {of_queries(tensors_.q),
            of_keys(tensors_.k),
            of_keys(tensors_.v),
            of_queries(tensors_.out),
            of_queries(tensors_.lse),
            ListsFor(part),
            BiasFor(part)};
  }

  v1::AttendRequest Build(const Part& part) const {
    v1::AttendRequest request;
    if (request_.has_v_dim_in_k()) request.set_v_dim_in_k(request_.v_dim_in_k());
    *request.mutable_placement() = request_.placement();
    KeepHeads(part.kv_heads.Times(group_), *request.mutable_options() = request_.options());
    for (int64_t i = part.sequences.begin; i < part.sequences.end; ++i) {
      *request.add_sequences() = part.sequences.size() > 1 ? SequenceAt(i) : PieceOfSequence(part);
    }
    return request;
  }

  v1::Sequence PieceOfSequence(const Part& part) const {
    const v1::Sequence& whole = SequenceAt(part.sequences.begin);
    const Range queries = OwnQueries(part);
    const Range keys = OwnKeys(part);
    const int64_t first_query = whole.has_query_position()
                                    ? whole.query_position()
                                    : Moved(whole.key_position(), whole.keys() - whole.queries());
    v1::Sequence piece;
    piece.set_queries(queries.size());
    piece.set_keys(keys.size());
    piece.set_query_position(Moved(first_query, queries.begin));
    piece.set_key_position(PositionsOf(part).begin);
    const Range columns = keys.Plus(MaskKeys(part) - whole.keys());
    if (columns.end > 0) {
      *piece.mutable_mask() =
          Gather(whole.mask(), queries, {std::max<int64_t>(columns.begin, 0), columns.end});
    }
    return piece;
  }

  absl::Status Send(const v1::AttendRequest& request, const Tensors& tensors) {
    ATTND_ASSIGN(const v1::Execution part, send_(request, tensors));
    const std::lock_guard lock(mutex_);
    AddTimes(part, execution_);
    return absl::OkStatus();
  }

  const v1::AttendRequest& request_;
  const Tensors& tensors_;
  const SendAttend send_;
  const int64_t group_;
  const Sizes sizes_;
  const int64_t wanted_;  // The most bytes of a part, where sequences and heads allow.
  v1::Sequence only_sequence_;
  std::vector<int64_t> query_rows_ = {0};  // Where each sequence starts, and the last one ends.
  std::vector<int64_t> key_rows_ = {0};
  std::vector<Part> parts_;
  int64_t in_flight_;
  std::mutex mutex_;
  v1::Execution execution_;
};

}  // namespace

absl::Status CheckCuttable(const v1::AttendRequest& request, const Tensors& tensors) {
  const auto& [q, k, v, out, lse, indices, bias, weights] = tensors;
  if (!q || !k || request.has_v_dim_in_k() == static_cast<bool>(v)) {
    return Refuse("the call needs q, k, and either v or v_dim_in_k");
  }
  for (const auto& [name, tensor] : {std::pair{"q", &q}, {"k", &k}, {"v", &v}}) {
    ATTND_TRY(CheckTokens(name, *tensor));
  }
  if (q.shape[1] % k.shape[1] != 0) {
    return Refuse("k has ", k.shape[1], " heads, which does not divide q's ", q.shape[1]);
  }
  if (v && (v.rows() != k.rows() || v.shape[1] != k.shape[1])) {
    return Refuse("v has shape [", absl::StrJoin(v.shape, ", "), "], but must have k's ", k.rows(),
                  " tokens and ", k.shape[1], " heads");
  }
  if (!v && (request.v_dim_in_k() < 1 || request.v_dim_in_k() > k.shape[2])) {
    return Refuse("v_dim_in_k is ", request.v_dim_in_k(), ", but must be 1 to ", k.shape[2]);
  }
  ATTND_TRY(CheckPerHead(request.options(), q.shape[1]));
  ATTND_TRY(CheckLists(indices, request.options(), q.rows(), k.shape[1]));
  if (request.sequences().empty()) {
    return CheckBias(bias, q.dtype, {1, q.shape[1], q.rows(), k.rows()});
  }
  ScoreSizes scores = {request.sequences_size(), q.shape[1]};
  int64_t queries = 0;
  int64_t keys = 0;
  for (int i = 0; i < request.sequences_size(); ++i) {
    const v1::Sequence& sequence = request.sequences(i);
    if (sequence.queries() < 0 || sequence.queries() > q.rows() || sequence.keys() < 0 ||
        sequence.keys() > k.rows()) {
      return Refuse("sequences[", i, "] has ", sequence.queries(), " queries and ", sequence.keys(),
                    " keys, but must have 0 to ", q.rows(), " and 0 to ", k.rows());
    }
    const v1::Tensor& mask = sequence.mask();
    if (sequence.has_mask() && (!IsWellFormed(mask, 2) || mask.shape(0) != sequence.queries() ||
                                mask.shape(1) > sequence.keys())) {
      return Refuse("sequences[", i, "].mask must be [queries, at most keys]");
    }
    queries += sequence.queries();
    keys += sequence.keys();
    scores.Cover(sequence.queries(), sequence.keys());
  }
  ATTND_TRY(CheckBias(bias, q.dtype, scores));
  ATTND_TRY(CheckRowsTaken("q", queries, q.rows()));
  return CheckRowsTaken("k", keys, k.rows());
}

bool Fits(const v1::AttendRequest& request, const Tensors& tensors, PartLimits limits) {
  const Sizes sizes(request, tensors, limits);
  int64_t bytes = std::max(1, request.sequences_size()) * kSequenceBytes +
                  tensors.q.rows() * tensors.q.shape[1] * sizes.query_head +
                  tensors.k.rows() * tensors.k.shape[1] * sizes.key_head + tensors.indices.bytes() +
                  tensors.bias.bytes();
  for (const v1::Sequence& sequence : request.sequences()) {
    bytes += std::ssize(sequence.mask().data());
  }
  return bytes <= sizes.room && request.sequences_size() <= limits.sequences;
}

absl::StatusOr<v1::Execution> AttendInParts(const v1::AttendRequest& request,
                                            const Tensors& tensors, PartLimits limits,
                                            Pipeline pipeline, SendAttend send,
                                            const CallOptions& options) {
  return Splitter(request, tensors, limits, pipeline, send).Run(options);
}

}  // namespace attnd::client
