// The operations a plan is made of. backends/native/operations.py mirrors them field by field.
//
// A row operation reads and writes only its own row, so neighbouring ones run as one stage,
// with no barrier between them. Any other operation is a stage by itself, and its kernel says
// how many items it splits into. Items split outputs, never a sum.
#pragma once

#include "layout.h"

namespace wt {

enum class Activation { none, silu, gelu, gelu_tanh, relu, sigmoid, tanh };

// Row operations.

struct Embed {
  Matrix table;
  bool by_position;
  Tensor out;
};

// Takes the row that the step's token names.
struct Gather {
  Tensor x, out;
};

struct Add {
  Tensor x, y, out;
};

struct Multiply {
  Tensor x, y, out;
};

struct Scale {
  Tensor x;
  float factor;
  Tensor out;
};

struct Activate {
  Tensor x;
  Activation activation;
  Tensor out;
};

// Over each run of `size` columns. With a bias it is a layer norm, which also centres.
struct Norm {
  Tensor x;
  const float* weight;
  const float* bias;
  int size;
  float eps;
  Tensor out;
};

// The cosines, then the sines, of a row's position.
struct Angles {
  const float* frequencies;
  float magnitude;
  Tensor out;
};

struct Rotate {
  Tensor x, angles;
  int head_dim;
  Tensor out;
};

struct Pack {
  Tensor x;
  bool adapted_only;
  Packed out;
};

struct StoreKV {
  Tensor keys, values;
  Cache cache;
};

// Whole-stage operations.

// One slot's adapter for one matrix: two f32 matrices with `chunks` chunks between them.
struct LoraSlot {
  char* down;
  char* up;
  int64_t chunks;
};

// The first half of each row's adapter. `Linear` adds the second.
struct LoraDown {
  Packed x;
  const LoraSlot* slots;
  Packed out;
};

// With a gate, even panels are gates and odd ones are what they multiply. Outputs are optional.
struct Linear {
  Packed x;
  Matrix weights;
  const float* bias;
  Activation gate;
  const LoraSlot* slots;
  Packed lora;
  Tensor out;
  Packed packed;
  Packed packed_if_adapted;
};

struct Attend {
  Tensor queries;
  Cache cache;
  float scale;
  const float* sinks;
  Tensor out;
  int* first_item;  // By span, and one past the last; then whether sequences are split.
  float* partials;  // Results by item, of sequences split across threads.
  int max_partials;
};

// The row operation that joins the partial results of the `Attend` before it.
struct MergeAttention {
  Attend attend;
};

#define WT_OPERATIONS(X)                                                                           \
  X(Embed)                                                                                         \
  X(Gather) X(Add) X(Multiply) X(Scale) X(Activate) X(Norm) X(Angles) X(Rotate) X(Pack) X(StoreKV) \
      X(LoraDown) X(Linear) X(Attend) X(MergeAttention)

}  // namespace wt
