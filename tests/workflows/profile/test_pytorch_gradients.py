"""Gradients on PyTorch. Costs are planted as sleeps, so the right row and size are known."""

import time
from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

from spanbench.agents.gradients import GradientJob
from spanbench.agents.pytorch import gradients
from spanbench.errors import InputError
from tests.workflows.profile.gradient_checks import assert_planted, assigned_share, exact_time_ns

pytestmark = pytest.mark.slow


_naps_ms = defaultdict(list)
"""The naps that each autograd node has taken, by the node's number."""


def nap(milliseconds):
    _naps_ms[torch._C._current_autograd_node()._sequence_nr()].append(milliseconds)
    time.sleep(milliseconds / 1000)


@pytest.fixture
def exact_times(monkeypatch):
    measure = gradients._profiled

    def exact(run, device):
        _naps_ms.clear()
        events = measure(run, device)
        for event in events:
            naps_ms = _naps_ms[event.node_number]
            event.time_ns = exact_time_ns(event.time_ns, naps_ms.pop(0) if naps_ms else 0)
        return events

    monkeypatch.setattr(gradients, "_profiled", exact)


class _SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, milliseconds):
        context.milliseconds = milliseconds
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        nap(context.milliseconds)
        return gradient, None


class SlowBackward(nn.Module):
    def __init__(self, milliseconds):
        super().__init__()
        self.milliseconds = milliseconds

    def forward(self, x):
        return _SlowBackward.apply(x, self.milliseconds)


def timed(model, *inputs):
    return gradients.time_gradients(model, model, inputs, GradientJob(3, nullcontext))


class Branches(nn.Module):
    """Registered out of order, with a branch that runs between a layer and its activation."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2, bias=False)
        self.unused = nn.Parameter(torch.ones(3))
        self.table = nn.Embedding(10, 4)
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.after_table, self.after_left = SlowBackward(4), SlowBackward(8)
        parametrize.register_parametrization(self.right, "bias", SlowBackward(12))

    def forward(self, ids):
        x = self.frozen(self.after_table(self.table(ids)))
        left, right = self.left(x), self.right(x)
        return self.head(self.after_left(left) + right)


@pytest.mark.usefixtures("exact_times")
def test_each_cost_goes_to_its_tensor_by_the_graph():
    model = Branches()
    found = timed(model, torch.tensor([[1, 2, 3]]))

    right_bias = "right.parametrizations.bias.original"
    assert [row.name for row in found.tensors] == [
        *("table.weight", "left.weight", "left.bias", "right.weight", right_bias),
        *("head.weight", "unused"),
    ]
    assert_planted(found, t_dy={"table.weight": 4, "left.bias": 8}, t_dw={right_bias: 12})
    assert found.tensors[0].added_layers == ["after_table", "frozen"]
    assert (found.tensors[-1].t_dw_ns, found.tensors[-1].t_dy_ns) == (None, None)
    assert all(parameter.grad is None for parameter in model.parameters())


class _SlowConvolutions(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution_backward.default:
            for_input, for_weight, for_bias = args[-1]
            # As in oneDNN, the bias gradient is a by-product of the weight's.
            nap(4 * for_input + 8 * (for_weight or for_bias))
        return func(*args, **kwargs or {})


@pytest.mark.usefixtures("exact_times")
def test_one_operator_is_divided_between_input_weight_and_bias():
    model = nn.Sequential(nn.Conv2d(1, 2, 1, bias=False), nn.Conv2d(2, 2, 1))
    with _SlowConvolutions():
        found = timed(model, torch.ones(1, 1, 2, 2))
    assert_planted(found, t_dy={"1.weight": 4}, t_dw={"0.weight": 8, "1.weight": 8})


class _Normalise(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self._before_scaling = SlowBackward(5).forward

    def forward(self, x):
        return self._before_scaling(x) * self.scale


@pytest.mark.usefixtures("exact_times")
def test_what_a_layer_does_before_applying_its_weights_is_its_own():
    found = timed(nn.Sequential(nn.Linear(4, 4), _Normalise()), torch.ones(1, 4))
    assert_planted(found, t_dy={"1.scale": 5}, t_dw={})


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        return x * weight

    @staticmethod
    def backward(context, gradient):
        nap(5)
        return gradient, gradient.sum(0)


class _Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return _Product.apply(x, self.weight)


@pytest.mark.usefixtures("exact_times")
def test_time_that_cannot_be_divided_is_shown_and_not_guessed():
    found = timed(nn.Sequential(nn.Linear(4, 4), _Fused()), torch.ones(2, 4))
    fused = found.tensors[-1]
    assert (fused.name, fused.t_dw_ns, fused.t_dy_ns) == ("1.weight", None, None)
    assert found.unassigned_ns["_ProductBackward"] == pytest.approx(5e6, rel=0.01)
    assert assigned_share(found) < 0.01


@pytest.mark.full
@pytest.mark.alone
def test_every_parameter_of_a_transformer_has_times():
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=99)
    model = transformers.GPT2LMHeadModel(config)
    found = timed(model, torch.randint(99, (2, 8)))

    assert [row.name for row in found.tensors] == [name for name, _ in model.named_parameters()]
    assert all(row.t_dw_ns > 0 for row in found.tensors if len(row.shape) == 2)
    assert 0.95 <= assigned_share(found) <= 1.001


class _Labels(nn.Linear):
    def forward(self, x):
        return super().forward(x).argmax(1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (torch.relu, "torch.nn.Module"),
        (nn.Linear(4, 4).requires_grad_(False), "trainable"),
        (_Labels(4, 4), "labels"),
    ],
)
def test_a_model_with_no_gradients_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        timed(model, torch.ones(1, 4))


class _WritesASlice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.after, self.last = nn.Linear(8, 4), SlowBackward(4), nn.Linear(4, 2)

    def forward(self, x):
        padded = torch.zeros(1, 8)
        padded[:, :4] = x
        return self.last(self.after(self.first(padded)))


@pytest.mark.usefixtures("exact_times")
def test_data_written_into_a_slice_is_still_data():
    assert_planted(timed(_WritesASlice(), torch.ones(1, 4)), t_dy={"first.bias": 4}, t_dw={})


def test_a_fused_lstms_weights_get_no_times_and_say_why():
    found = timed(nn.LSTM(4, 4), torch.ones(3, 1, 4))
    assert {row.t_dw_ns for row in found.tensors} == {None}
    assert all("Rnn" in row.why_unmeasured for row in found.tensors)
