import numpy as np
import pytest
from gymnasium import spaces

import lookback
from lookback.interop.omnisafe import VectorOffPolicyBuffer
from lookback.interop.torch import to_torch

torch = pytest.importorskip("torch")


@pytest.mark.filterwarnings("error")
def test_to_torch_is_nested_and_shares_memory():
    array, text = np.zeros(3, np.float32), np.array(["a"], object)
    found = to_torch({"obs": (array, {1: array[::-1], "b": np.broadcast_to(1, 2)}), "text": text, "n": np.int64(2)})
    array[0] = 5
    assert (found["obs"][0].tolist(), found["obs"][1][1].tolist(), found["obs"][1]["b"].tolist()) == (
        [5, 0, 0],
        [0] * 3,
        [1, 1],
    )
    assert (found["text"] is text, found["n"].item()) == (True, 2)
    assert to_torch([{"a": array}], "meta")[0]["a"].device.type == "meta"


def step(t, **changes):
    envs = torch.arange(2.0)
    obs = {"x": (10 * t + envs)[:, None].double(), "n": torch.tensor([1, 2])}
    return {
        "obs": obs,
        "act": torch.zeros(2, 3),
        "reward": envs + t,
        "cost": envs,
        "done": envs > 0,
        "next_obs": obs,
    } | changes


def buffer_of(steps, **options):
    space = spaces.Dict(x=spaces.Box(0, 99, (1,), np.float64), n=spaces.Discrete(3))
    buffer = VectorOffPolicyBuffer(space, spaces.Box(-1, 1, (3,)), size=3, batch_size=50, num_envs=2, **options)
    for t in range(steps):
        buffer.store(**step(t))
    return buffer


def test_omnisafes_buffer_wraps_and_penalises():
    buffer = buffer_of(4, penalty_coefficient=0.5)
    assert (buffer.size, buffer.max_size, buffer.batch_size, buffer.num_envs, buffer.device.type) == (
        3,
        3,
        50,
        2,
        "cpu",
    )
    assert buffer.data["reward"].tolist() == [[3, 3.5], [1, 1.5], [2, 2.5]]
    assert (buffer.data["obs"]["x"].dtype, buffer.data["obs"]["n"].dtype, buffer.data["act"].shape) == (
        torch.float32,
        torch.int64,
        (3, 2, 3),
    )


def test_row_i_is_a_stored_step_of_env_i_mod_num_envs():
    buffer = buffer_of(2)
    batch = buffer.sample_batch()
    x = batch["obs"]["x"][:, 0]
    assert ((x % 10).tolist(), set(x.tolist())) == ([0, 1] * 50, {0, 1, 10, 11})
    assert torch.equal(batch["reward"], x // 10 + x % 10)
    assert len(buffer.sample_batch(4)["done"]) == 8
    assert buffer_of(1, device="meta").sample_batch()["act"].device.type == "meta"


def test_add_field_adds_a_key():
    buffer = buffer_of(1)
    buffer.add_field("logp", (2,), torch.float16)
    buffer.store(**step(1, logp=np.ones((2, 2))))
    assert (buffer.data["logp"][:2, 0].tolist(), buffer.data["logp"].dtype) == ([[0, 0], [1, 1]], torch.float16)


@pytest.mark.parametrize(
    "change",
    [
        {"cost": torch.zeros(3)},
        {"act": torch.zeros(2, 1)},
        {"other": 1},
        {"next_obs": {"x": np.ones((2, 1)), "n": [0.5, 1]}},
    ],
)
def test_a_bad_step_changes_nothing(change):
    buffer = buffer_of(3)
    with pytest.raises(ValueError, match=next(iter(change))):
        buffer.store(**step(9, **change))
    assert buffer.data["reward"].tolist() == [[0, 1], [1, 2], [2, 3]]
    with pytest.raises(ValueError, match="empty"):
        buffer_of(0).sample_batch()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array",
    [
        np.array([1, 2], ">f4"),
        np.array([(0, 1), (0, 2)], [("a", "u1"), ("b", "f8")])["b"],
        np.array([1, 2], np.longlong),
        np.array([1, 2], np.longdouble),
        lookback.InfiniteLookbackBuffer([1, 2**63]).get(),
    ],
    ids=["big-endian", "field", "longlong", "longdouble", "huge"],
)
def test_to_torch_copies_what_torch_cannot_share(array):
    assert to_torch(np.asarray(array)).tolist() == list(array)


def test_omnisafes_warm_up_gives_one_value_for_all_envs_and_may_leave_keys_out():
    buffer = buffer_of(0)
    buffer.store(**step(0, act=torch.tensor([[1.0, 2, 3]]), reward=torch.tensor(7.0)))
    buffer.store(cost=torch.tensor([4.0, 5]))
    assert buffer.data["act"][0].tolist() == [[1, 2, 3]] * 2
    assert (buffer.data["reward"][:2].tolist(), buffer.data["cost"][1].tolist()) == ([[7, 7], [0, 0]], [4, 5])
    assert buffer.size == 2


def test_float64_becomes_float32_on_apples_gpus(monkeypatch):
    """No such device is at hand, so tensors stay where they are, and refuse float64 as torch does there."""
    move = torch.Tensor.to

    def to(tensor, target):
        if isinstance(target, torch.dtype):
            return move(tensor, target)
        if tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError("MPS has no float64")
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", to)
    batch = {"a": np.ones(2), "b": [np.ones(2, complex), torch.ones(2, dtype=torch.float64)], "c": np.ones(2, int)}
    for device in ("mps", "mps:0", torch.device("mps")):
        found = to_torch(batch, device)
        dtypes = [tensor.dtype for tensor in (found["a"], *found["b"], found["c"])]
        assert dtypes == [torch.float32, torch.complex64, torch.float32, torch.int64]


def test_a_bfloat16_array_becomes_a_tensor():
    jax = pytest.importorskip("jax")
    assert to_torch(jax.device_get(jax.numpy.array([0.5], "bfloat16"))).tolist() == [0.5]
