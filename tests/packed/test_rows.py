"""`rows` holds the steps that `sample` would draw."""

import pickle

import numpy as np
import pytest
from hypothesis import given

from lookback import Dataset, Episodes, SingleAgentEpisode
from tests.list_model import episode_lists, steps_in, transition_options
from tests.plain import plain


def counting(start, steps):
    numbers = np.arange(start, start + steps + 1)
    return SingleAgentEpisode(
        observations=numbers, actions=numbers[1:], rewards=numbers[1:], t_started=start, len_lookback_buffer=0
    )


def test_a_step_whose_history_is_gone_is_not_among_the_rows(tmp_path):
    dataset = Dataset(tmp_path, "a")
    dataset.add([counting(0, 2), counting(10, 3), counting(20, 2)])
    rows = pickle.loads(pickle.dumps(dataset.rows(offsets={"obs": [-1, 0]})))
    assert len(rows) == 5
    assert [row["obs"].tolist() for row in rows] == [[0, 0], [0, 1], [10, 11], [11, 12], [20, 21]]
    assert [row["id"] for row in dataset.rows(stack=3)] == [0, 1, 4]


@given(episode_lists(False), transition_options())
def test_the_rows_are_the_steps_that_can_be_read(episodes, options):
    expected = [model.transition(t, **options) for model, t in steps_in(episodes)]
    assert [row["id"] for row in Episodes(episodes).rows(**options)] == [row["id"] for row in expected if row]


def test_the_options_are_read_once():
    offsets = {"action": [0, 1]}
    rows = Episodes(counting(0, 3)).rows(keys=iter(["obs"]), offsets=offsets)
    offsets["action"].append(2)
    assert plain(rows[1]["obs"]) == 1
    assert plain(rows[1]["action"]) == [2, 3]


def test_tensors_serve_as_indices():
    torch = pytest.importorskip("torch")
    episodes = Episodes([counting(0, 3), counting(0, 1)])
    subset = torch.utils.data.Subset(episodes.rows(), torch.tensor([2, 0, 1]))
    assert next(iter(torch.utils.data.DataLoader(subset, batch_size=3)))["obs"].tolist() == [2, 0, 1]
    assert len(episodes[torch.tensor(1)]) == 1
    assert episodes[0].actions[torch.tensor(-1)] == 3
    assert episodes[0][torch.tensor(1)]["action"] == 2
    with pytest.raises(TypeError, match="index: expected an integer"):
        episodes.rows()[torch.tensor(True)]
