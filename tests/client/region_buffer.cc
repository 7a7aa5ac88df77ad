#include "tests/client/region_buffer.h"

#include <string>

#include "client/cli/base/failure.h"

namespace attnd::test {

using cli::Check;
using cli::Failure;

client::TensorView RegionBuffer::At(const v1::RegionSlice& slice) const {
  if (slice.offset() < 0 || slice.size() < 0 || slice.size() > used_ - slice.offset()) {
    throw Failure("the server answered with a tensor that is not in the region");
  }
  auto view =
      client::BytesView({shared_.memory.get() + slice.offset(), static_cast<size_t>(slice.size())});
  view.gpu = shared_.gpu;
  return view;
}

v1::RegionSlice RegionBuffer::Reserve(int64_t size) {
  const int64_t offset = (used_ + kAlignment - 1) / kAlignment * kAlignment;
  if (offset + size > region().size()) throw Failure("the region has no room for ", size, " bytes");
  used_ = offset + size;
  return region().Slice(offset, size);
}

void RegionBuffer::Place(v1::Tensor& tensor) {
  const v1::RegionSlice slice = Reserve(std::ssize(tensor.data()));
  Check(client::Copy(client::BytesView(tensor.data()), At(slice)));
  *tensor.mutable_slice() = slice;
}

void RegionBuffer::Spoil(const v1::RegionSlice& slice) {
  Check(client::Copy(client::BytesView(std::string(slice.size(), '\xff')), At(slice)));
}

v1::Tensor RegionBuffer::Fetch(v1::Tensor tensor) const {
  const client::TensorView stored = At(tensor.slice());
  tensor.set_data(std::string(stored.bytes(), 0));
  Check(client::Copy(stored, client::BytesView(tensor.data())));
  return tensor;
}

v1::Tensor RegionBuffer::Take(const v1::Tensor& tensor) {
  v1::Tensor fetched = Fetch(tensor);
  Spoil(tensor.slice());
  return fetched;
}

}  // namespace attnd::test
