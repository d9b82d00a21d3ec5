"""FP8, GPTQ, AWQ, compressed-tensors and MXFP4 weights appear as the values they stand for."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from warmturn.checkpoints import open_checkpoint
from warmturn.errors import ModelError

OUTPUTS, INPUTS = 48, 128
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@pytest.fixture
def load(tmp_path):
    def load(config, tensors, name="m.weight"):
        stored = {f"m.{n}": np.array(t, order="C") for n, t in tensors.items()}
        save_file(stored, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        checkpoint = open_checkpoint(tmp_path)
        assert list(checkpoint.shapes()) == [name] and not checkpoint.config
        return checkpoint.tensor(name, checkpoint.shapes()[name])

    return load


def check(tensor, expected, format=None):
    np.testing.assert_allclose(np.vstack([tensor.read(0, 13), tensor.read(13, 48)]), expected, 1e-6)
    assert (tensor.quantization and tensor.quantization.format) == format
    if format:
        decoded = tensor.quantization.decode(tensor.read_codes(5, 40))
        np.testing.assert_allclose(decoded, expected[5:40], 1e-6)


def pack(values, bits, order=None):
    """Along the last axis, the first value in the lowest bits."""
    count = 32 // bits
    words = np.zeros((len(values), values.shape[1] // count), np.uint32)
    for place, source in enumerate(order or range(count)):
        words |= values[:, source::count].astype(np.uint32) << place * bits
    return words.view(np.int32)


def integers(bits=4, size=64, symmetric=False, shuffled=False):
    """Codes, zeros and scales by output, each input's group, and the weights they make."""
    rng, groups = np.random.default_rng(0), np.arange(INPUTS) // size
    groups = (rng.permutation(groups) if shuffled else groups).astype(np.int32)
    codes = rng.integers(1 << bits, size=(OUTPUTS, INPUTS))
    zeros = rng.integers(1 << bits, size=(OUTPUTS, groups.max() + 1))
    if symmetric:
        zeros[:] = 1 << bits - 1
    scales = rng.uniform(0.01, 0.1, zeros.shape).astype(np.float16)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales[:, groups]


def gptq(bits=4, size=64, symmetric=False, shuffled=False, version="gptq"):
    codes, zeros, scales, groups, weights = integers(bits, size, symmetric, shuffled)
    less = pack(np.ones_like(zeros.T), bits) if version == "gptq" else 0
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric}
    config |= {"desc_act": shuffled, "checkpoint_format": version}
    stored = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T, bits) - less}
    return config, {**stored, "scales": scales.T, "g_idx": groups}, weights


@pytest.mark.parametrize(
    ("settings", "format"),
    [
        ({"symmetric": True}, "q4"),
        ({}, "q4_min"),
        ({"version": "gptq_v2"}, "q4_min"),
        ({"size": 96}, "q4_min"),
        ({"bits": 2, "symmetric": True}, "q4_min"),
        ({"shuffled": True}, None),
        ({"bits": 8}, None),
        ({"size": 16}, None),
    ],
    ids=str,
)
def test_gptq(load, settings, format):
    config, tensors, weights = gptq(**settings)
    check(load(config, tensors), weights, format)


@pytest.mark.parametrize(
    ("claim", "message"), [({"sym": True}, "not symmetric"), ({"desc_act": False}, "act-order")]
)
def test_gptq_weights_that_contradict_their_config_are_refused(load, claim, message):
    config, tensors, _ = gptq(shuffled="desc_act" in claim)
    with pytest.raises(ModelError, match=rf"m\.weight .* {message}"):
        load(config | claim, tensors).read_codes(0, OUTPUTS)


def test_awq(load):
    codes, zeros, scales, _, weights = integers()
    stored = {"qweight": pack(codes.T, 4, AWQ_ORDER), "qzeros": pack(zeros.T, 4, AWQ_ORDER)}
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
    check(load(config, {**stored, "scales": scales.T}), weights, "q4_min")


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("bits", "symmetric", "shuffled", "format"),
    [
        (4, True, False, "q4"),
        (4, False, False, "q4_min"),
        (4, True, True, None),
        (8, True, False, None),
    ],
)
def test_compressed_integers(load, bits, symmetric, shuffled, format):
    codes, zeros, scales, groups, weights = integers(bits, 64, symmetric, shuffled)
    stored = {"weight_packed": pack(codes, bits), "weight_scale": scales}
    stored |= {"weight_shape": np.array(codes.shape)}
    stored |= {} if symmetric else {"weight_zero_point": pack(zeros.T, bits).T}
    stored |= {"weight_g_idx": groups} if shuffled else {}
    config = compressed("pack-quantized", num_bits=bits, group_size=64)
    check(load(config, stored), weights, format)


def fp8(*shape):
    return np.random.default_rng(0).normal(0, 50, shape).astype(ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("config", "name", "grid", "block"),
    [
        ({"quant_method": "fp8"}, "weight_scale", (), (48, 128)),
        (compressed("float-quantized"), "weight_scale", (48, 1), (1, 128)),
        ({"quant_method": "fbgemm_fp8"}, "weight_scale", (48,), (1, 128)),
        (
            {"quant_method": "fp8", "weight_block_size": [32, 96]},
            "weight_scale_inv",
            (2, 2),
            (32, 96),
        ),
        (compressed("float-quantized", block_structure=[32, 32]), "weight_scale", (2, 4), (32, 32)),
    ],
    ids=["tensor", "channel", "flat channel", "block", "compressed block"],
)
def test_fp8(load, config, name, grid, block):
    values = fp8(OUTPUTS, INPUTS)
    scales = np.random.default_rng(1).uniform(1, 2, grid).astype(np.float32)
    by_value = np.kron(scales.reshape(-(-OUTPUTS // block[0]), -1), np.ones(block))
    expected = values.astype(np.float32) * by_value[:OUTPUTS, :INPUTS]
    check(load(config, {"weight": values, name: scales}), expected)


def test_stacked_fp8_experts(load):
    values, scales = fp8(3, OUTPUTS, INPUTS), np.arange(1, 7, dtype=np.float32).reshape(3, 1, 2)
    config = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    tensor = load(config, {"down_proj": values, "down_proj_scale_inv": scales}, "m.down_proj")
    check(tensor.select(2), values[2].astype(np.float32) * np.repeat([5, 6], 64))


def test_mxfp4_matches_transformers(load):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(3, OUTPUTS, 4, 16), dtype=np.uint8)
    scales = rng.integers(115, 130, size=(3, OUTPUTS, 4), dtype=np.uint8)
    expected = convert_moe_packed_tensors(
        torch.from_numpy(blocks), torch.from_numpy(scales), dtype=torch.float32
    ).numpy()
    stored = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    tensor = load({"quant_method": "mxfp4"}, stored, "m.down_proj")

    np.testing.assert_array_equal(tensor.floats(), expected)
    check(tensor.select(1).transposed(), expected[1].T, "q4_table")


FP8 = {"quant_method": "fp8"}
GPTQ, PACKED, _ = gptq()
FAULTS = {
    "quantised with bitsandbytes": ({"quant_method": "bitsandbytes"}, {}),
    "format nvfp4-pack-quantized": (compressed("nvfp4-pack-quantized"), {}),
    "rotated weights": (compressed("pack-quantized") | {"transform_config": {"a": 1}}, {}),
    "AWQ's gemv layout": ({"quant_method": "awq", "version": "gemv"}, {}),
    "GPTQ's marlin layout": (GPTQ | {"checkpoint_format": "marlin"}, {}),
    "3-bit GPTQ": (GPTQ, PACKED | {"qzeros": np.zeros((2, 5), np.int32)}),
    "does not name": (None, PACKED),
    r"m\.qweight .* wrong shape": (GPTQ, PACKED | {"qweight": PACKED["qweight"].T}),
    r"m\.weight_scale .* is missing": (FP8, {"weight": fp8(4, 4)}),
    "do not tile": (FP8, {"weight": fp8(4, 4), "weight_scale": np.ones((3, 3), np.float32)}),
    "quantization_config .* not valid": (FP8 | {"weight_block_size": [0, 0]}, {}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_we_cannot_read_is_named(load, message):
    with pytest.raises(ModelError, match=message):
        load(*FAULTS[message])
