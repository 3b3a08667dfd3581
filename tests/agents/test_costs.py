"""Each backend's FLOPs and bytes, against counts worked out by hand."""

from pathlib import Path

import numpy as np
import pytest

from spanbench.conf.inputs import InputSpec
from spanbench.models.artifact import Artifact
from tests.support import load_in_process

pytestmark = pytest.mark.slow

# Two images of 3x10x10 go through: a 3x3 convolution to 12 channels of 8x8, a 3x3 one in 3 groups
# to 12 of 6x6, a depthwise 3x3 one with stride 2 to 12 of 2x2, and a transposed 2x2 one with stride
# 2 to 5 of 4x4. A matrix product then takes those 80 values to 7.
NETWORK_FLOPS = [
    2 * 2 * (12 * 8 * 8) * (3 * 9),
    2 * 2 * (12 * 6 * 6) * (4 * 9),
    2 * 2 * (12 * 2 * 2) * 9,
    2 * 2 * (12 * 2 * 2) * (5 * 4),
    2 * 2 * 80 * 7,
]
LAST_BYTES = 4 * (2 * 80 + 80 * 7 + 2 * 7)
KERNELS = [(12, 3, 3, 3), (12, 4, 3, 3), (12, 1, 3, 3), (12, 5, 2, 2), (80, 7)]


def random(*shape, dtype=np.float32):
    return np.random.default_rng(0).uniform(1, 9, shape).astype(dtype)


def attributes_of(profiler, *inputs):
    with profiler.capture() as predict:
        predict(inputs)
    operators = sorted(profiler.results().operators, key=lambda each: each.start_ns)
    return [dict(each.attributes) for each in operators]


def values(operators, key):
    return [each[key] for each in operators if each.get(key)]


def unknown(operators):
    return [each["op.type"] for each in operators if "op.bytes" not in each]


def on_agent(backend, kind, path, x, entry=""):
    spec = InputSpec(name="x", shape=x.shape[1:], dtype=x.dtype.name)
    agent = load_in_process(backend, Artifact(kind, str(path), entry, (spec,)))
    return attributes_of(agent.operator_profiler(Path.cwd()), x)


def on_pytorch(call):
    import torch

    from spanbench.agents.pytorch.operators import KinetoProfiler

    predict = torch.inference_mode()(lambda _: call())
    return attributes_of(KinetoProfiler(predict, compiled=False), random(1))


def on_onnxruntime(nodes, x, weights):
    from onnx import helper

    from tests.onnx_files import save

    made = [helper.make_node(*node[:3], **dict(*node[3:])) for node in nodes]
    inputs = [("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)]
    path = save(Path("model.onnx"), made, inputs, [("y", 1)], weights)
    return on_agent("onnxruntime", "onnx", path, x)


def on_jax(function, *inputs):
    import jax

    from spanbench.agents.jax.hlo_costs import instruction_costs

    hlo = jax.jit(function).lower(*inputs).compile().as_text()
    entry = hlo[hlo.index("ENTRY") :]
    return [cost for name, cost in instruction_costs(hlo).items() if f"{name} = " in entry]


def test_pytorch_counts_every_kind_of_convolution():
    import torch
    from torch.nn import functional

    x, *weights = (torch.from_numpy(random(*shape)) for shape in [(2, 3, 10, 10), *KERNELS])

    def network():
        y = functional.conv2d(functional.conv2d(x, weights[0]).relu_(), weights[1], groups=3)
        y = functional.conv2d(y, weights[2], stride=2, groups=12)
        return functional.conv_transpose2d(y, weights[3], stride=2).flatten(1) @ weights[4]

    found = on_pytorch(network)
    assert values(found, "op.flops") == NETWORK_FLOPS
    moved = values(found, "op.bytes")
    assert moved[:2] == [4 * (600 + 324 + 1536), 4 * 2 * 1536]
    assert moved[-2:] == [4 * (96 + 240 + 160), LAST_BYTES]
    line, kernel = torch.ones(1, 2, 9), torch.ones(4, 2, 3)
    dilated = on_pytorch(lambda: functional.conv1d(line, kernel, dilation=2, padding="same"))
    assert values(dilated, "op.flops") == [2 * (4 * 9) * (2 * 3)]


def test_pytorch_counts_attention_look_ups_and_views_and_leaves_a_sort_unknown():
    import torch
    from torch.nn import functional

    query, key = torch.ones(2, 3, 5, 8), torch.ones(2, 3, 7, 8)
    found = on_pytorch(lambda: functional.scaled_dot_product_attention(query, key, key))
    assert values(found, "op.flops") == [2 * 2 * (2 * 3 * 5 * 7 * 8)]
    table, ids = torch.ones(1000, 16), torch.tensor([[1, 2, 3]])
    found = on_pytorch(lambda: functional.embedding(ids, table).view(-1).unsqueeze(0))
    assert values(found, "op.bytes") == [2 * 3 * 16 * 4]
    row = table[0]
    found = on_pytorch(lambda: torch.cat([table + row.expand(1000, 16), table]))
    assert values(found, "op.bytes") == [64_000 + 64 + 64_000, 4 * 64_000]
    assert "aten::sort" in unknown(on_pytorch(row.sort))


def test_pytorch_counts_recurrent_layers_and_products_of_narrow_types():
    import torch

    lstm, steps = torch.nn.LSTM(6, 5).eval(), torch.ones(4, 2, 6)
    assert sum(values(on_pytorch(lambda: lstm(steps)), "op.flops")) == 2 * 4 * 2 * 20 * (6 + 5)
    half, whole = torch.ones(32, 32, dtype=torch.bfloat16), torch.ones(32, 32, dtype=torch.int8)
    found = on_pytorch(lambda: (half @ half, torch._int_mm(whole, whole)))
    assert values(found, "op.dtype") == ["bfloat16", "int8"]
    assert values(found, "op.bytes") == [1024 * (2 + 2 + 2), 1024 * (1 + 1 + 4)]


def test_on_a_gpu_pytorchs_own_switches_say_which_products_are_tf32(request, monkeypatch):
    import torch

    from spanbench.agents.operator_costs import Cost
    from spanbench.agents.pytorch.cost_rules import on_gpu

    cost = Cost(8, 8, "float32")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    for allowed, expected in ((True, ["tf32", "float32"]), (False, ["float32", "tf32"])):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        torch.set_float32_matmul_precision("highest" if allowed else "high")
        assert [on_gpu(cost, name).dtype for name in ("aten::convolution", "aten::mm")] == expected


def test_onnxruntime_does_not_count_the_channels_that_it_pads():
    nodes = [
        ("Conv", ["x", "w0"], ["a"]),
        ("Relu", ["a"], ["r"]),
        ("Conv", ["r", "w1"], ["b"], {"group": 3}),
        ("Conv", ["b", "w2"], ["c"], {"group": 12, "strides": [2, 2]}),
        ("ConvTranspose", ["c", "w3"], ["d"], {"strides": [2, 2]}),
        ("Flatten", ["d"], ["e"]),
        ("MatMul", ["e", "w4"], ["y"]),
    ]
    weights = {f"w{at}": random(*shape) for at, shape in enumerate(KERNELS)}
    found = on_onnxruntime(nodes, random(2, 3, 10, 10), weights)
    assert values(found, "op.flops") == NETWORK_FLOPS
    assert (found[-1]["op.bytes"], unknown(found)) == (LAST_BYTES, [])


def test_onnxruntime_does_not_count_a_batch_norm_that_it_runs_as_a_convolution():
    nodes = [
        ("Conv", ["x", "w"], ["a"]),
        ("Relu", ["a"], ["r"]),
        ("BatchNormalization", ["r", "n", "n", "n", "n"], ["y"]),
    ]
    found = on_onnxruntime(nodes, random(1, 3, 4, 4), {"w": random(16, 3, 1, 1), "n": random(16)})
    assert values(found, "op.flops") == [2 * 16 * 16 * 3]


def test_onnxruntime_tells_unnamed_nodes_apart_after_a_constant():
    from onnx import numpy_helper

    nodes = [
        ("Constant", [], ["a"], {"value": numpy_helper.from_array(random(4, 5))}),
        ("MatMul", ["x", "a"], ["p"]),
        ("MatMul", ["p", "b"], ["q"]),
        ("MatMul", ["q", "c"], ["y"]),
    ]
    found = on_onnxruntime(nodes, random(2, 4), {"b": random(5, 6), "c": random(6, 7)})
    assert values(found, "op.weight_bytes") == [4 * 20, 4 * 30, 4 * 42]


def test_onnxruntime_counts_quantized_products_as_int8_and_leaves_top_k_unknown():
    quantized = ["scale", "zero"]
    nodes = [
        ("QLinearConv", ["x", *quantized, "w", "scale", "signed", *quantized], ["a"], {"group": 2}),
        ("Flatten", ["a"], ["b"]),
        ("QLinearMatMul", ["b", *quantized, "m", "scale", "signed", *quantized], ["c"]),
        ("MatMulInteger", ["c", "n"], ["d"]),
        ("TopK", ["d", "k"], ["e", "places"]),
        ("Cast", ["e"], ["y"], {"to": 1}),
    ]
    shapes = {"w": (6, 2, 3, 3), "m": (54, 10), "n": (10, 7)}
    weights = {name: random(*shape, dtype=np.int8) for name, shape in shapes.items()}
    weights |= {"scale": np.array(1, np.float32), "k": np.array([2])}
    weights |= {"zero": np.array(0, np.uint8), "signed": np.array(0, np.int8)}
    found = on_onnxruntime(nodes, random(2, 4, 5, 5, dtype=np.uint8), weights)
    assert values(found, "op.flops") == [2 * 2 * 54 * 18, 2 * 2 * 54 * 10, 2 * 2 * 10 * 7]
    assert values(found, "op.dtype") == ["int8"] * 3
    assert values(found, "op.weight_bytes") == [108, 540, 70]
    assert unknown(found) == ["TopK"]


def test_onnxruntime_counts_transposed_products_einsum_and_look_ups():
    nodes = [
        ("Gather", ["table", "x"], ["a"]),
        ("Einsum", ["a", "w"], ["b"], {"equation": "...sd,sde->...e"}),
        ("Gemm", ["b", "v"], ["y"], {"transA": 1, "transB": 1}),
    ]
    weights = {"table": random(1000, 16), "w": random(3, 16, 5), "v": random(9, 2)}
    found = on_onnxruntime(nodes, random(2, 3, dtype=np.int64), weights)
    assert found[0]["op.bytes"] == 2 * (2 * 3 * 16 * 4)
    assert values(found, "op.flops") == [2 * 2 * 3 * 16 * 5, 2 * 5 * 2 * 9]


def tensorflow_network():
    import tensorflow as tf

    def network(x):
        y = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, random(3, 3, 3, 12), 1, "VALID"), random(12)))
        y = tf.nn.conv2d(y, random(3, 3, 4, 12), 1, "VALID")
        y = tf.nn.depthwise_conv2d(y, random(3, 3, 12, 1), [1, 2, 2, 1], "VALID")
        y = tf.nn.conv2d_transpose(y, random(2, 2, 5, 12), [2, 4, 4, 5], 2, "VALID")
        y = tf.matmul(tf.reshape(y, [-1, 80]), random(7, 80), transpose_b=True)
        return tf.math.top_k(tf.einsum("bi,ijk->bjk", y, random(7, 3, 4)), 2).values

    return network


def test_tensorflow_counts_fused_and_grouped_convolutions_and_leaves_top_k_unknown():
    found = on_agent("tensorflow", "factory", __file__, random(2, 10, 10, 3), "tensorflow_network")
    products = [each for each in found if "op.flops" in each]
    assert values(products, "op.flops") == [*NETWORK_FLOPS, 2 * 2 * 7 * 3 * 4]
    assert (products[4]["op.bytes"], unknown(found)) == (LAST_BYTES, ["TopKV2"])


def test_jax_counts_the_products_inside_its_fusions():
    from jax import lax, nn

    def network(x, *weights):
        y = nn.relu(lax.conv(x, weights[0], (1, 1), "VALID"))
        y = lax.conv_general_dilated(y, weights[1], (1, 1), "VALID", feature_group_count=3)
        y = lax.conv_general_dilated(y, weights[2], (2, 2), "VALID", feature_group_count=12)
        y = lax.conv_transpose(y, weights[3], (2, 2), "VALID", None, ("NCHW", "IOHW", "NCHW"))
        return y.reshape(2, 80) @ weights[4]

    found = on_jax(network, *(random(*shape) for shape in [(2, 3, 10, 10), *KERNELS]))
    assert sum(cost.flops for cost in found) == sum(NETWORK_FLOPS)
    assert found[-1].moved_bytes == LAST_BYTES


def test_jax_counts_only_the_rows_of_a_look_up_and_leaves_a_sort_unknown():
    import jax.numpy as jnp

    found = on_jax(lambda table, ids: table[ids] + 1, random(1000, 16), np.array([1, 2, 3]))
    assert sum(cost.moved_bytes for cost in found) == pytest.approx(2 * 3 * 16 * 4, rel=0.15)
    assert None in on_jax(jnp.sort, random(100))
