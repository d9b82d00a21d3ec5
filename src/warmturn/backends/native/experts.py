"""Recording a mixture of experts."""

from collections.abc import Sequence

from warmturn.backends.native import operations as op
from warmturn.backends.native.layout import CELL_BYTES, TILE, Buffer, Packed, Tensor, count_chunks
from warmturn.backends.native.recorder import PRODUCT_SCRATCH, Recorder
from warmturn.backends.native.weights import Weight
from warmturn.models.ops import ClampedSwiglu, Experts

_BATCH_BYTES = 384 << 10  # kBatchBytes in csrc/kernels/experts.h.


def mix_experts(recorder: Recorder, x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    count, active = len(experts.down), experts.active
    assert logits.width == count >= active and x.width == experts.gate_up[0].inputs
    gate_ups = recorder.weights.alike(experts.gate_up, gated=True)
    downs = recorder.weights.alike(experts.down)
    routes = op.Routes(
        count,
        active,
        choices=Buffer(row_bytes=12, rows_per_token=active),
        row_of_slot=Buffer(row_bytes=4, rows_per_token=active),
        batches=Buffer(row_bytes=16, rows_per_token=active),
        num_batches=Buffer(fixed_bytes=4),
    )
    cells = recorder.pack(x, gate_ups[0].panels.format)
    recorder.record(op.Route(routes, logits, experts.normalize, experts.scales))
    recorder.record(op.SortByExpert(routes, cells))
    recorder.program.need_scratch(4 * count)

    # Each expert may leave its last tile partly empty.
    chunks = count_chunks(downs[0].panels.inputs)
    room = Buffer(chunks * CELL_BYTES, count * TILE * chunks * CELL_BYTES, rows_per_token=active)
    hidden = Packed(room, downs[0].panels.format, chunks)
    gate = _product(recorder, routes, cells, gate_ups)
    gate.packed = hidden
    if isinstance(swiglu := experts.activation, ClampedSwiglu):
        gate.gate = op.ACTIVATIONS["silu"]
        gate.alpha, gate.limit = float(swiglu.alpha), float(swiglu.limit)
    else:
        gate.gate = op.ACTIVATIONS[swiglu]

    outputs = Tensor.empty(downs[0].outputs)
    outputs.buffer.rows_per_token = active
    _product(recorder, routes, hidden, downs).out = outputs
    return recorder.produce(outputs.width, lambda out: op.MixExperts(routes, outputs, out))


def _product(
    recorder: Recorder, routes: op.Routes, x: Packed, weights: Sequence[Weight]
) -> op.Linear:
    """Records the experts' products, and returns the first one's for the caller to complete."""
    first = weights[0]
    offsets = [weight.panels.region.offset - first.panels.region.offset for weight in weights]
    stride = offsets[1] if len(weights) > 1 else 0
    assert offsets == [index * stride for index in range(len(weights))]
    product = op.Linear(x, first.panels, first.bias, gate=0, slots=None, lora=None, out=None)
    recorder.record(op.ExpertLinear(routes, product, stride))
    batch_bytes = max(_BATCH_BYTES, 4 * TILE * x.chunks * CELL_BYTES)
    recorder.program.need_scratch(batch_bytes + PRODUCT_SCRATCH)
    return product
