#include "client/cpp/split/split_step.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "attnd/tensor.h"
#include "client/cpp/split/lists_and_bias.h"

namespace attnd::client {
namespace {

constexpr int64_t kMaxHeadDim = 576;

absl::Status CheckFused(const WholeStep& step) {
  const TensorView& hidden = step.tensors.q;
  const v1::StepBatch& batch = step.batch;
  if (step.tensors.k || step.tensors.v || step.request.want_lse()) {
    return Refuse("fused is set, so k, v and want_lse must not be");
  }
  if (hidden.shape.size() != 2 || hidden.shape[1] == 0) {
    return Refuse("fused.hidden must be [tokens, inputs]");
  }
  if (batch.has_positions() &&
      (!IsWellFormed(batch.positions(), 1) || batch.positions().shape(0) != hidden.rows())) {
    return Refuse("batch.positions must be [", hidden.rows(), "], with data of that size");
  }
  for (int i = 0; i < batch.sequences_size(); ++i) {
    const v1::StepSequence& sequence = batch.sequences(i);
    if (AppendedBy(sequence) == sequence.queries()) continue;
    return Refuse("batch.sequences[", i, "].appended is ", sequence.appended(),
                  ", but a fused step appends its ", sequence.queries(), " queries");
  }
  return absl::OkStatus();
}

absl::Status CheckStepBias(const WholeStep& step) {
  const TensorView& q = step.tensors.q;
  ScoreSizes scores = {step.batch.sequences_size(), q.shape.size() == 3 ? q.shape[1] : 0};
  for (const v1::StepSequence& sequence : step.batch.sequences()) {
    scores.Cover(step.Queries(sequence), step.Length(sequence));
  }
  return CheckBias(step.tensors.bias, q.dtype, scores);
}

absl::Status CheckTensors(const WholeStep& step) {
  const auto& [q, k, v, out, lse, indices, bias, weights] = step.tensors;
  const v1::StepBatch& batch = step.batch;
  const bool fused = step.request.has_fused();
  ATTND_TRY(fused ? CheckFused(step) : CheckTokens("q", q));
  ATTND_TRY(CheckTokens("k", k));
  ATTND_TRY(CheckTokens("v", v));
  if (!q && (indices || bias)) return Refuse(bias ? "bias" : "indices", " is given, but q is not");
  ATTND_TRY(CheckSelect(step.request, step.tensors));
  ATTND_TRY(CheckLists(indices, step.request.options(), q.rows(), 0));
  if (bias) ATTND_TRY(CheckStepBias(step));
  const int64_t keys = (fused ? q : k).rows();
  if (v && (!k || v.rows() != keys)) return Refuse("v has ", v.rows(), " tokens, but k has ", keys);
  for (int i = 0; i < batch.tables_size(); ++i) {
    const v1::GroupTables& tables = batch.tables(i);
    if (tables.has_block_table() && (!IsWellFormed(tables.block_table(), 2) ||
                                     tables.block_table().shape(0) != batch.sequences_size())) {
      return Refuse("batch.tables[", i, "].block_table must be [", batch.sequences_size(),
                    ", pages], with data of that size");
    }
    if (step.writes() && tables.has_slots() &&
        (!IsWellFormed(tables.slots(), 1) || tables.slots().shape(0) != keys)) {
      return Refuse("batch.tables[", i, "].slots must be [", keys, "], with data of that size");
    }
  }
  return absl::OkStatus();
}

// What one more sequence, query or row of k adds to the larger of a request and its response.
struct StepSizes {
  StepSizes(const WholeStep& step, PartLimits limits)
      : room(RoomIn(limits, step.request.options()) - step.batch.tables_size() * kSequenceBytes),
        key(RowBytes(step.tensors.k) + RowBytes(step.tensors.v)) {
    const auto& [q, k, v, out, lse, indices, bias, weights] = step.tensors;
    for (const v1::GroupTables& tables : step.batch.tables()) {
      sequence += RowBytes(tables.block_table());
      key += RowBytes(tables.slots());
    }
    if (step.request.has_fused()) {
      const int64_t answer = step.outputs.value_or(0) * ElementSize(q.dtype);
      query = std::max(RowBytes(q) + RowBytes(step.batch.positions()) + key, answer);
    } else if (step.request.has_select()) {
      query = std::max(RowBytes(q) + RowBytes(weights), RowBytes(OutputOf(step.request, q, 0)));
    } else if (q) {
      // A step that only attends does not say what Dv is.
      const int64_t values = step.outputs.value_or(k ? (v ? v : k).shape[2] : kMaxHeadDim);
      query = q.shape[1] * QueryHeadBytes(q, values);
    }
    query += RowBytes(indices);
  }

  int64_t room;
  int64_t key;
  int64_t sequence = kSequenceBytes;
  int64_t query = 0;
};

// It starts with the fields that all parts of the step share.
struct StepPart {
  StepPart(const WholeStep& step, v1::StepPhase phase)
      : whole(step.tensors), settings(step.request) {
    batch.set_pool(step.batch.pool());
    *batch.mutable_placement() = step.batch.placement();
    batch.set_phase(phase);
  }

  void TakeKeys(Range rows) {
    tensors.k = RowsOf(whole.k, rows);
    tensors.v = RowsOf(whole.v, rows);
  }

  void TakeQueries(Range rows) {
    for (const Member member : {kQ, kIndices, kWeights, kOut, kLse}) {
      tensors.*kMembers[member] = RowsOf(whole.*kMembers[member], rows);
    }
  }

  const Tensors& whole;
  v1::StepRequest settings;
  v1::StepBatch batch;
  Tensors tensors;
};

// Finds faults that the server would refuse in the whole step, but cannot see in any one part.
absl::Status CheckAcrossParts(const v1::StepBatch& batch) {
  std::vector<uint64_t> handles;
  for (int i = 0; i < batch.sequences_size() && batch.tables().empty(); ++i) {
    ATTND_TRY(CheckMaskWidth(batch.sequences(i), i));
    handles.push_back(batch.sequences(i).sequence());
  }
  std::ranges::sort(handles);
  if (const auto twice = std::ranges::adjacent_find(handles);
      twice != handles.end() && *twice != 0) {
    return Refuse("batch.sequences names sequence ", *twice, " twice");
  }
  for (int i = 0; i < batch.tables_size(); ++i) {
    std::vector<int64_t> slots = SortedIndices(batch.tables(i).slots());
    std::erase(slots, -1);
    if (const auto twice = std::ranges::adjacent_find(slots); twice != slots.end()) {
      return Refuse("batch.tables[", i, "].slots names slot ", *twice, " twice");
    }
  }
  return absl::OkStatus();
}

class StepSplitter {
 public:
  StepSplitter(const WholeStep& step, PartLimits limits, SendStep send, GrownSequences& grown)
      : step_(step),
        request_(step.request),
        batch_(step.batch),
        sizes_(step, limits),
        limits_(limits),
        send_(send),
        grown_(grown) {
    for (const v1::StepSequence& sequence : batch_.sequences()) {
      query_rows_.push_back(query_rows_.back() + step_.Queries(sequence));
      key_rows_.push_back(key_rows_.back() + step_.Keys(sequence));
    }
  }

  absl::StatusOr<v1::StepResponse> Run() {
    if (step_.writes()) ATTND_TRY(Prepare());
    // A fused step cannot only append, so a first round fills a caller's slots.
    if (request_.has_fused() && !batch_.tables().empty()) ATTND_TRY(SendAll());
    response_.clear_out();
    ATTND_TRY(SendAll());
    return std::move(response_);
  }

 private:
  // Has the server check the whole step before any part is stored.
  absl::Status Prepare() {
    ATTND_TRY(CheckAcrossParts(batch_));
    if (batch_.tables().empty()) {
      if (request_.has_fused()) ATTND_TRY(CheckCausal());
      return Announce(step_, v1::STEP_PHASE_RESERVE, limits_, send_, grown_);
    }
    return SendAll(v1::STEP_PHASE_CHECK);
  }

  absl::Status SendAll(v1::StepPhase phase = v1::STEP_PHASE_PART) {
    phase_ = phase;
    const bool has_slots = step_.tensors.k && !step_.owns_keys();
    if (has_slots) ATTND_TRY(FillSlots());
    const int count = has_slots && !step_.tensors.q ? 0 : batch_.sequences_size();
    for (int first = 0, end = 0; first < count; first = end) {
      int64_t bytes = BytesBesideBias(first);
      const bool too_large = BytesOf(first) > sizes_.room;
      for (end = first + 1; end < count && end - first < limits_.sequences; ++end) {
        bytes += BytesBesideBias(end);
        if (bytes + BiasFor({first, end + 1}).bytes() > sizes_.room) break;
      }
      ATTND_TRY(too_large ? SendByTokens(first) : SendWhole(first, end));
    }
    return absl::OkStatus();
  }

  bool checking() const { return phase_ == v1::STEP_PHASE_CHECK; }

  // A piece of a fused sequence attends before the later pieces are stored.
  absl::Status CheckCausal() const {
    const v1::AttentionOptions& options = request_.options();
    const bool causal =
        options.causal() || (options.has_window_right() && options.window_right() == 0);
    for (int i = 0; i < batch_.sequences_size(); ++i) {
      const v1::StepSequence& sequence = batch_.sequences(i);
      const bool ahead =
          sequence.has_query_position() && sequence.query_position() > sequence.position();
      if (BytesOf(i) <= sizes_.room || (causal && !ahead)) continue;
      return absl::ResourceExhaustedError(absl::StrCat(
          "batch.sequences[", i, "] takes ", BytesOf(i), " bytes, but a message has room for ",
          sizes_.room, ", and a fused step can be split only where no token sees a later one"));
    }
    return absl::OkStatus();
  }

  // One sequence needs only the rows of its `queries`, and the columns of its keys.
  TensorView BiasFor(Range sequences, Range queries = ScoreRanges::kAll) const {
    if (sequences.size() > 1) return BiasOf(step_.tensors.bias, {sequences});
    const v1::StepSequence& only = batch_.sequences(static_cast<int>(sequences.begin));
    queries.end = std::min(queries.end, only.queries());
    return BiasOf(step_.tensors.bias,
                  {.sequences = sequences, .queries = queries, .keys = {0, step_.Length(only)}});
  }

  int64_t BytesOf(int index) const {
    return BytesBesideBias(index) + BiasFor({index, index + 1}).bytes();
  }

  int64_t BytesBesideBias(int index) const {
    const v1::StepSequence& sequence = batch_.sequences(index);
    return sizes_.sequence + step_.Queries(sequence) * sizes_.query +
           step_.Keys(sequence) * sizes_.key + std::ssize(sequence.mask().data());
  }

  // How many items of `bytes` fit beside `taken` bytes. One that does not is left to the server to
  // refuse.
  int64_t Most(int64_t bytes, int64_t taken) const {
    return std::max<int64_t>(1, (sizes_.room - taken) / std::max<int64_t>(1, bytes));
  }

  void AddKeys(Range keys, StepPart& part) const { part.TakeKeys(checking() ? Range() : keys); }

  void AddQueries(Range queries, Range sequences, StepPart& part) const {
    const bool fused = request_.has_fused();
    part.TakeQueries(checking() ? Range() : queries);
    if (!checking())
      part.tensors.bias = BiasFor(sequences, queries.Plus(-query_rows_[sequences.begin]));
    if (fused && batch_.has_positions()) {
      *part.batch.mutable_positions() = RowsOf(batch_.positions(), queries);
    }
    for (const v1::GroupTables& whole : batch_.tables()) {
      v1::GroupTables& tables = *part.batch.add_tables();
      tables.set_group(whole.group());
      if (fused && whole.has_slots()) *tables.mutable_slots() = RowsOf(whole.slots(), queries);
      if (!whole.has_block_table()) continue;
      *tables.mutable_block_table() = RowsOf(whole.block_table(), sequences);
    }
  }

  // Any sequence of a caller's pool may read any slot, so all are written first.
  absl::Status FillSlots() {
    const int64_t count = step_.tensors.k.rows();
    Range keys;
    do {
      keys = {keys.end, std::min(count, keys.end + Most(sizes_.key, 0))};
      StepPart part(step_, phase_);
      AddKeys(keys, part);
      for (const v1::GroupTables& whole : batch_.tables()) {
        v1::GroupTables& tables = *part.batch.add_tables();
        tables.set_group(whole.group());
        if (whole.has_slots()) *tables.mutable_slots() = RowsOf(whole.slots(), keys);
      }
      ATTND_TRY(Send(std::move(part)));
    } while (keys.end < count);
    return absl::OkStatus();
  }

  absl::Status SendWhole(int first, int end) {
    StepPart part(step_, phase_);
    for (int i = first; i < end; ++i) *part.batch.add_sequences() = batch_.sequences(i);
    if (step_.owns_keys()) AddKeys({key_rows_[first], key_rows_[end]}, part);
    if (step_.tensors.q) AddQueries({query_rows_[first], query_rows_[end]}, {first, end}, part);
    return Send(std::move(part));
  }

  // All keys are stored before any query attends.
  absl::Status SendByTokens(int index) {
    const v1::StepSequence& whole = batch_.sequences(index);
    const int64_t queries = step_.Queries(whole);
    const int64_t keys = step_.Keys(whole);
    if (queries == 0 && keys == 0) return SendWhole(index, index + 1);
    for (Range run; run.end < keys;) {
      run = {run.end, std::min(keys, run.end + Most(sizes_.key, sizes_.sequence))};
      ATTND_TRY(SendPiece(index, {}, run));
    }
    const TensorView bias = BiasFor({index, index + 1});
    const int64_t bias_row = BiasOf(bias, {.queries = {0, 1}}).bytes();
    const bool has_one_row = bias_row == bias.bytes();
    const int64_t most = Most(sizes_.query + RowBytes(whole.mask()) + (has_one_row ? 0 : bias_row),
                              sizes_.sequence + (has_one_row ? bias_row : 0));
    for (Range run; run.end < queries;) {
      run = {run.end, std::min(queries, run.end + most)};
      ATTND_TRY(SendPiece(index, run, {}));
    }
    return absl::OkStatus();
  }

  // The ranges count from the sequence's own first rows.
  absl::Status SendPiece(int index, Range queries, Range keys) {
    const v1::StepSequence& whole = batch_.sequences(index);
    StepPart part(step_, phase_);
    v1::StepSequence& piece = *part.batch.add_sequences();
    piece.set_queries(queries.size());
    piece.set_keys(whole.keys());
    piece.set_sequence(whole.sequence());
    const int64_t length = step_.Length(whole);
    if (batch_.tables().empty()) {
      piece.set_position(keys.size() > 0 ? Moved(whole.position(), keys.begin) : length);
      piece.set_appended(keys.size());
    }
    if (keys.size() > 0) AddKeys(keys.Plus(key_rows_[index]), part);
    if (queries.size() > 0) {
      const int64_t first =
          whole.has_query_position() ? whole.query_position() : Moved(length, -whole.queries());
      piece.set_query_position(Moved(first, queries.begin));
      if (whole.has_mask()) *piece.mutable_mask() = RowsOf(whole.mask(), queries);
      AddQueries(queries.Plus(query_rows_[index]), {index, index + 1}, part);
    }
    if (!request_.has_fused() || !batch_.tables().empty()) return Send(std::move(part));
    AppendOwnTokens(whole, queries, piece);
    v1::Tensor lists;
    if (TensorView& indices = part.tensors.indices) {
      ATTND_ASSIGN(indices, CopyInto(indices, lists));
      ATTND_TRY(KeepEntries(indices, {0, queries.size()}, IndexBlockOf(request_.options()),
                            {{0, length}, {0, step_.Length(piece)}}));
    }
    return Send(std::move(part));
  }

  // The piece's keys then end with its last query, and so must its mask.
  static void AppendOwnTokens(const v1::StepSequence& whole, Range queries,
                              v1::StepSequence& piece) {
    piece.set_position(Moved(whole.position(), queries.begin));
    piece.clear_appended();
    if (!whole.has_mask()) return;
    const int64_t columns = whole.mask().shape(1) - (whole.queries() - queries.end);
    piece.clear_mask();
    if (columns > 0) *piece.mutable_mask() = Gather(whole.mask(), queries, {0, columns});
  }

  absl::Status Send(StepPart part) {
    if (!part.tensors.q) {
      part.settings.clear_want_lse();
      part.settings.clear_select();
      if (step_.tensors.indices) part.settings.mutable_options()->clear_index_block();
    }
    const Batch batch = std::make_shared<v1::StepBatch>(std::move(part.batch));
    ATTND_ASSIGN(const v1::StepResponse result, send_(batch, part.settings, part.tensors));
    if (checking()) return absl::OkStatus();
    if (result.has_out()) AppendRows(result.out(), *response_.mutable_out());
    if (result.has_lse()) AppendRows(result.lse(), *response_.mutable_lse());
    AddTimes(result.execution(), *response_.mutable_execution());
    return absl::OkStatus();
  }

  const WholeStep& step_;
  const v1::StepRequest& request_;
  const v1::StepBatch& batch_;
  const StepSizes sizes_;
  const PartLimits limits_;
  const SendStep send_;
  GrownSequences& grown_;
  std::vector<int64_t> query_rows_ = {0};  // Where each sequence starts, and the last one ends.
  std::vector<int64_t> key_rows_ = {0};
  v1::StepPhase phase_ = v1::STEP_PHASE_PART;
  v1::StepResponse response_;
};

}  // namespace

absl::Status CheckMaskWidth(const v1::StepSequence& sequence, int index) {
  const int64_t keys = Moved(sequence.position(), AppendedBy(sequence));
  const v1::Tensor& mask = sequence.mask();
  if (!sequence.has_mask() || (mask.dtype() == v1::DATA_TYPE_BOOL && mask.shape(1) <= keys))
    return absl::OkStatus();
  return Refuse("batch.sequences[", index, "].mask must be boolean [queries, at most ", keys, "]");
}

absl::Status CheckCuttable(const WholeStep& step) {
  constexpr int64_t kMostRows = int64_t{1} << 32;  // No sum of them overflows.
  ATTND_TRY(CheckTensors(step));
  int64_t queries = 0;
  int64_t keys = 0;
  for (int i = 0; i < step.batch.sequences_size(); ++i) {
    const v1::StepSequence& sequence = step.batch.sequences(i);
    const auto [least, most] = std::minmax({step.Queries(sequence), step.Keys(sequence)});
    if (least < 0 || most >= kMostRows) {
      return Refuse("batch.sequences[", i, "] takes ", step.Queries(sequence), " rows of q and ",
                    step.Keys(sequence), " of k, but must take 0 to ", kMostRows - 1);
    }
    if (sequence.has_mask() &&
        (!IsWellFormed(sequence.mask(), 2) || sequence.mask().shape(0) != sequence.queries())) {
      return Refuse("batch.sequences[", i, "].mask must be [queries, at most keys]");
    }
    queries += step.Queries(sequence);
    keys += step.Keys(sequence);
  }
  ATTND_TRY(
      CheckRowsTaken(step.request.has_fused() ? "hidden" : "q", queries, step.tensors.q.rows()));
  return CheckRowsTaken("k", keys, step.owns_keys() ? step.tensors.k.rows() : 0);
}

bool Fits(const WholeStep& step, PartLimits limits) {
  const v1::StepBatch& batch = step.batch;
  if (batch.sequences_size() > limits.sequences) return false;
  // A malformed request is sent whole, since the server gives the best error for it.
  if (!CheckCuttable(step).ok()) return BytesOf(step.tensors) <= limits.bytes;
  const StepSizes sizes(step, limits);
  int64_t bytes = batch.sequences_size() * sizes.sequence + step.tensors.q.rows() * sizes.query +
                  step.tensors.k.rows() * sizes.key + step.tensors.bias.bytes();
  for (const v1::StepSequence& sequence : batch.sequences()) {
    bytes += std::ssize(sequence.mask().data());
  }
  return bytes <= sizes.room;
}

absl::StatusOr<v1::StepResponse> StepInParts(const WholeStep& step, PartLimits limits,
                                             SendStep send, GrownSequences& grown) {
  ATTND_TRY(CheckCuttable(step));
  if (NeedsSelection(step.request)) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the step does not fit a message of ", limits.bytes,
        " bytes, and its parts cannot share a selection: use a channel, or send the indices"));
  }
  if (step.batch.sequences().empty() && step.tensors.k.rows() == 0) {
    return Refuse("the step has no sequences and no keys, yet does not fit ", limits.bytes,
                  " bytes");
  }
  return StepSplitter(step, limits, send, grown).Run();
}

absl::Status Announce(const WholeStep& step, v1::StepPhase phase, PartLimits limits, SendStep send,
                      GrownSequences& grown) {
  StepPart outline(step, phase);
  outline.TakeKeys({});
  outline.TakeQueries({});
  v1::StepBatch& batch = outline.batch;
  if (step.batch.has_positions()) {
    const std::vector<int64_t> rows = SortedIndices(step.batch.positions());
    *batch.mutable_positions() = rows.empty()
                                     ? step.batch.positions()
                                     : FromInts({2}, std::array{rows.front(), rows.back()});
  }
  const int64_t most = std::max<int64_t>(
      1, std::min(limits.sequences, RoomIn(limits, step.request.options()) / kSequenceBytes));
  for (int next = 0; next < step.batch.sequences_size(); batch.clear_sequences()) {
    while (next < step.batch.sequences_size() && batch.sequences_size() < most) {
      (*batch.add_sequences() = step.batch.sequences(next++)).clear_mask();
    }
    ATTND_TRY(
        send(std::make_shared<v1::StepBatch>(batch), outline.settings, outline.tensors).status());
    for (const v1::StepSequence& sequence : batch.sequences()) {
      if (AppendedBy(sequence) > 0) grown.emplace(sequence.sequence(), sequence.position());
    }
  }
  return absl::OkStatus();
}

bool Undo(Connection& connection, WriteNumbers& numbers, int64_t layer,
          const GrownSequences& grown) {
  const Budget budget({.timeout = absl::Seconds(5)});
  for (auto next = grown.begin(); next != grown.end();) {
    v1::TruncateSequencesRequest request;
    request.set_layer(layer);
    request.mutable_order()->set_number(numbers.Next());
    for (; next != grown.end() && request.sequences_size() < kAlwaysFits.sequences; ++next) {
      request.add_sequences(next->first);
      request.add_lengths(next->second);
    }
    v1::TruncateSequencesResponse response;
    if (!connection.Call("TruncateSequences", request, {response}, budget).ok()) return false;
  }
  return true;
}

}  // namespace attnd::client
