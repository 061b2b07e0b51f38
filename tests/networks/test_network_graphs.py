"""The decoder's step as a CUDA graph: on a host model of capture, and on a device."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from ctrlfast._networks.sequential import SequentialGame  # noqa: E402

X, y = cf.datasets.make_subspaces(20, 8, (2, 2, 1), random_state=0)
QUICK = {
    "warmup_epochs": 1,
    "hidden_size": 6,
    "batch_size": 16,
    "epochs": 2,
    "decoder_steps": 3,
    "random_state": 0,
}
HOST_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Recording(TorchDispatchMode):
    """What a graph is: a list of operators on fixed tensors, replayed with no Python between."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in HOST_READS:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls:
            fresh = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    """Send fits on the CPU through the graph code. Holds the graphs that they capture."""
    made, watch = [], []

    def new_graph():
        made.append(Recording())
        return made[-1]

    def set_sync_debug_mode(mode):
        if mode == "error":
            watch.append(Recording().__enter__())
        else:
            watch.pop().__exit__(None, None, None)

    stream = SimpleNamespace(wait_stream=lambda other: None)
    fakes = {
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "CUDAGraph": new_graph,
        "graph": lambda graph, stream, capture_error_mode: graph,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": set_sync_debug_mode,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(SequentialGame, "devices_with_graphs", ("cpu",))
    return made


def assert_same_fit(found, expected, atol=1e-12):
    pairs = [(found.history_[name], expected.history_[name]) for name in "QC"]
    pairs.append([m.inverse_transform(m.transform(X)) for m in (found, expected)])
    for a, b in pairs:
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False)


def noisy_decoder():
    torch.manual_seed(0)
    layers = nn.Linear(8, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 8)
    return nn.Sequential(*layers).double()


def waiting(batch):
    error = (batch.Z - batch.Z_hat).square().sum()
    return -error / max(1.0, error.item())


@pytest.mark.parametrize("decoder", [lambda: None, noisy_decoder])
def test_one_capture_serves_every_batch_and_equals_plain_steps(graphs, decoder):
    replayed = cf.CTRLSG(decoder=decoder(), **QUICK).fit(X, y)
    plain = cf.CTRLSG(decoder=decoder(), cuda_graph=False, **QUICK).fit(X, y)
    assert [graph.replays for graph in graphs] == [2 * 4 * 3]
    assert_same_fit(replayed, plain)


def test_a_step_that_waits_for_the_device_runs_without_a_graph(graphs):
    with pytest.warns(RuntimeWarning, match="cannot be replayed") as caught:
        fallen = cf.CTRLSG(consistency=waiting, **QUICK).fit(X, y)
    assert len(caught) == 1
    assert not graphs
    assert_same_fit(fallen, cf.CTRLSG(consistency=waiting, cuda_graph=False, **QUICK).fit(X, y))


def test_a_resumed_fit_captures_anew(graphs, tmp_path):
    settings = QUICK | {"decoder": noisy_decoder()}
    cf.CTRLSG(**settings | {"epochs": 1}, checkpoint=tmp_path / "fit").fit(X, y)
    resumed = cf.CTRLSG(**settings, checkpoint=tmp_path / "fit").fit(X, y)
    assert [graph.replays for graph in graphs] == [12, 12]
    assert_same_fit(resumed, cf.CTRLSG(**settings).fit(X, y), atol=0)


def test_a_loss_that_is_not_finite_within_a_replay_stops_the_fit(graphs):
    def consistency(batch):
        overflow = np.inf if batch.decoder.training else 0.0
        return overflow - (batch.Z - batch.Z_hat).square().sum()

    with pytest.warns(RuntimeWarning, match="not finite at step 5"):
        cf.CTRLSG(consistency=consistency, **QUICK).fit(X, y)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.filterwarnings("error:.*(replayed|slower reference)")
@pytest.mark.parametrize("game", ["CTRLSG", "CTRL"])
def test_gpu_fit_equals_cpu_fit_and_loads_on_the_host(game, tmp_path):
    settings = {name: QUICK[name] for name in QUICK if name != "decoder_steps"}
    on_gpu = getattr(cf, game)(device="cuda", **settings).fit(X, y)
    assert next(on_gpu.decoder_.parameters()).is_cuda
    assert_same_fit(on_gpu, getattr(cf, game)(**settings).fit(X, y), atol=1e-6)
    cf.save(on_gpu, tmp_path / "model")
    assert_same_fit(cf.load(tmp_path / "model"), on_gpu)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.filterwarnings("error:.*replayed")
def test_gpu_replay_equals_plain_steps_and_resumes(tmp_path):
    settings = QUICK | {"decoder": noisy_decoder(), "device": "cuda"}
    whole = cf.CTRLSG(**settings).fit(X, y)
    assert_same_fit(whole, cf.CTRLSG(**settings, cuda_graph=False).fit(X, y), atol=1e-6)
    cf.CTRLSG(**settings | {"epochs": 1}, checkpoint=tmp_path / "fit").fit(X, y)
    assert_same_fit(cf.CTRLSG(**settings, checkpoint=tmp_path / "fit").fit(X, y), whole, atol=0)


@pytest.mark.gpu
@needs_gpu
def test_gpu_step_that_waits_runs_without_a_graph():
    with pytest.warns(RuntimeWarning, match="cannot be replayed"):
        fallen = cf.CTRLSG(consistency=waiting, device="cuda", **QUICK).fit(X, y)
    assert_same_fit(fallen, cf.CTRLSG(consistency=waiting, **QUICK).fit(X, y), atol=1e-6)


@pytest.mark.gpu
@needs_gpu
def test_gpu_fit_follows_cupy_input():
    cupy = pytest.importorskip("cupy")
    rows = cupy.asarray(X)
    model = cf.CTRLSG(**QUICK).fit(rows, cupy.asarray(y))
    assert next(model.encoder_.parameters()).is_cuda
    Z = model.transform(rows).get()
    np.testing.assert_allclose(Z, model.transform(X), rtol=0, atol=1e-12, equal_nan=False)
