"""What the files in version_1/ hold. Those files are the record of the format: never write them again."""

from collections import deque

import numpy as np
from gymnasium import spaces

from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode


def values():
    box, two = spaces.Box(0, 9, (2,), np.float32), spaces.Discrete(2, start=1)
    every_space = spaces.Tuple(
        [
            spaces.Dict(box=box, two=two),
            spaces.MultiDiscrete([2, 3]),
            spaces.MultiBinary(2),
            spaces.Text(3, charset="ab"),
            spaces.Sequence(two),
            spaces.Graph(box, None),
            spaces.OneOf([two, box]),
        ]
    )
    graph = spaces.GraphInstance(np.ones((1, 2), np.float32), None, None)
    item = ({"box": np.float32([1, 2]), "two": 1}, [1, 2], np.int8([0, 1]), "ab", (1, 2), graph, (0, 1))
    episode = SingleAgentEpisode(
        "single",
        observations=[np.float32([t, 0]) for t in range(4)],
        observation_space=box,
        infos=[{}, {"x": 0.5}, {3: (1, "a")}, {}],
        actions=[1, 2, 1],
        rewards=[0, 0.5, 1],
        extra_model_outputs={"v": [1.5, 2.5, 3.5]},
        truncated=True,
        t_started=4,
        len_lookback_buffer=1,
    )
    episode.custom_data["env_index"] = 2
    multi = MultiAgentEpisode("multi", observation_space={"a": two}, agent_module_ids={"a": "p"})
    multi.add_env_reset(observations={"a": 1, 7: 1})
    multi.add_env_step({"a": 2}, {"a": 0, 7: 1}, {"a": 1.0, 7: 2.0, "late": 3.0}, terminateds={"a": True})
    multi.add_env_step({"b": 1}, {}, {})
    multi.add_env_step({"b": 2}, {}, {})
    replay = ReplayBuffer(4, box, alpha=0.5, seed=0)
    replay.add(episode)
    for t in range(3):
        replay.add_step(np.float32([t, 1]), 1, 1.0, np.float32([t + 1, 1]), False, False, v=0.5)
    replay.update_priorities([1, 2], [4, 9])
    return {
        "buffer": InfiniteLookbackBuffer([item, item], 1, every_space),
        "single": episode,
        "multi": multi.slice(slice(1, None), len_lookback_buffer=1).finalize(),
        "replay": replay,
        "plain": [
            None,
            True,
            -1,
            2**70,
            0.5,
            1j,
            "é",
            b"\0",
            {1},
            frozenset({2}),
            deque([1], 3),
            np.int8(3),
            np.eye(2),
            tuple(range(65)),
            dict.fromkeys(range(65)),
        ],
    }
