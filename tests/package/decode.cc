// Decodes three tokens of a two-layer model on the server that argv[1] names. docs/clients.md shows
// the middle of it.
#include <iostream>
#include <vector>

#include <attnd/sequence.h>
#include <attnd/step_stream.h>
#include <attnd/tensor.h>

int main(int argc, char** argv) {
  using namespace attnd;
  const auto scalar = [](float value) {
    return client::FromFloats(v1::DATA_TYPE_F32, {1, 1, 1}, std::vector{value});
  };

  v1::PoolSpec spec;
  spec.set_owner(v1::PAGE_OWNER_SERVER);
  spec.set_dtype(v1::DATA_TYPE_F32);
  v1::LayerGroup& group = *spec.add_groups();
  for (const int layer : {0, 1}) group.add_layers(layer);
  group.set_kv_heads(1);
  group.set_key_dim(1);
  group.set_value_dim(1);
  group.set_page_size(16);
  group.set_pages(64);

  const client::Client server(argc > 1 ? argv[1] : "127.0.0.1:50051");
  const auto lease = client::Lease::Open(server).value();
  const auto pool = client::Pool::Create(lease, spec).value();
  const auto sequences = client::Sequence::Create(lease, pool, 1).value();
  client::StepStream stream(server);
  for (int token = 0; token < 3; ++token) {
    v1::StepRequest step;
    step.mutable_batch()->set_pool(pool.handle());
    v1::StepSequence& sequence = *step.mutable_batch()->add_sequences();
    sequence.set_sequence(sequences[0].handle());
    sequence.set_position(token);
    sequence.set_queries(1);
    for (const int layer : {0, 1}) {
      step.set_layer(layer);
      *step.mutable_q() = *step.mutable_k() = scalar(0);
      *step.mutable_v() = scalar(2.0F * token + layer);
      std::cout << client::ToFloats(stream.Step(step).value().out())[0];  // 011223
      step.clear_batch();  // The stream keeps it for the next layer.
    }
  }
}
