"""What the reads should give, worked out one step at a time on plain lists."""

import numpy as np
from gymnasium.spaces import Box
from hypothesis import strategies as st

from lookback import SingleAgentEpisode
from tests.plain import plain, rows
from tests.strategies import ENDS, FIXED, VARYING, nested_spaces

GONE = object()
LARGE = Box(0, 2, (125,), np.int64)  # It is compressed, where that is asked for.
KEYS = ["obs", "action", "reward", "terminated", "truncated", "cost", "t", "episode", "step_id"]


class Model:
    """One chunk. Each field is a dict by time; `first_id` is the id of its first step."""

    def __init__(self, episode, number, first_id, blank):
        back, self.start, self.stop, self.blank = episode.actions.lookback, episode.t_started, episode.t, blank
        self.earliest = self.start - back
        # The time of the step whose successor is unknown, if there is one and that matters.
        self.blind = self.stop - 1 if episode.last_obs_unknown and not episode.is_terminated else None
        buffers = {"obs": episode.observations, "action": episode.actions, "reward": episode.rewards}
        self.fields = {
            key: dict(enumerate(rows(buffer.get(slice(-back, None), neg_index_as_lookback=True)), self.earliest))
            for key, buffer in (buffers | episode.extra_model_outputs).items()
        }
        times = range(self.earliest, self.stop)
        for key, flag in (("terminated", episode.is_terminated), ("truncated", episode.is_truncated)):
            self.fields[key] = {t: flag and t == self.stop - 1 for t in times}
        self.fields["t"] = {t: t for t in times}
        self.fields["episode"] = dict.fromkeys(times, number)
        self.fields["step_id"] = {t: first_id + t - self.start if t >= self.start else -1 for t in times}

    def zero(self, key):
        return self.blank if key == "obs" else -1 if key == "step_id" else 0

    def nothing(self, stack):
        """The observation of a step that is padding."""
        return self.blank if stack == 1 else stacked([self.blank] * stack, self.blank)

    def real(self, key):
        """A field less the observation that only repeats the one before."""
        is_cut = key == "obs" and self.blind is not None
        return {t: value for t, value in self.fields[key].items() if not (is_cut and t == self.stop)}

    def value(self, key, t, pad):
        known = self.real(key)
        if t < self.earliest and self.earliest > 0 and (t >= 0 or pad == "repeat"):
            return GONE
        if t in known or pad == "repeat":
            return known[min(max(t, self.earliest), max(known))]
        return self.zero(key)

    def frames(self, t, stack, pad):
        """GONE if any frame is."""
        if self.earliest > 0 and t + 1 - stack < self.earliest:
            return GONE
        return (
            self.fields["obs"][t]
            if stack == 1
            else stacked(
                [*(self.value("obs", s, pad) for s in range(t + 1 - stack, t)), self.fields["obs"][t]], self.blank
            )
        )

    def transition(self, t, n_step=1, gamma=0.5, summed=(), stack=1, pad="zeros", keys=None, offsets=None):
        """None if the step cannot be read."""
        needs_successor = self.blind is not None and (n_step > 1 or keys is None or "next_obs" in keys)
        m = min(n_step, self.stop - needs_successor - t)
        if not m:
            return None
        row = {key: values[t] for key, values in self.fields.items()}
        row |= {key: self.fields[key][t + m - 1] for key in ("terminated", "truncated")}
        row |= {key: sum(gamma**k * self.fields[key][t + k] for k in range(m)) for key in ("reward", *summed)}
        row |= {"obs": self.frames(t, stack, pad), "next_obs": self.frames(t + m, stack, pad)}
        around = {key: [self.value(key, t + k, pad) for k in own] for key, own in (offsets or {}).items()}
        if row["obs"] is GONE or any(value is GONE for own in around.values() for value in own):
            return None
        given = {"discount": 0 if row["terminated"] else gamma**m, "id": row["step_id"]}
        if offsets:
            given |= {key: stacked(own, self.zero(key)) for key, own in around.items()}
            given["valid"] = {key: [t + k in self.real(key) for k in own] for key, own in offsets.items()}
        return {key: row[key] for key in ([*KEYS[:6], "next_obs"] if keys is None else keys)} | given

    def sequence(self, t, length, burn_in=0, stack=1, pad="zeros", keys=None):
        """None if the step cannot be read."""
        if self.frames(t, stack, pad) is GONE:
            return None
        times = range(t - burn_in, t + length + 1)
        seen = [s for s in times if s in self.fields["obs"] and self.frames(s, stack, pad) is not GONE]
        valid = [s in seen and s < self.stop for s in times[:-1]]
        nothing = self.nothing(stack)
        row = {
            key: [values[s] if is_real else self.zero(key) for s, is_real in zip(times, valid, strict=False)]
            for key, values in self.fields.items()
        }
        row["obs"] = stacked([self.frames(s, stack, pad) if s in seen else nothing for s in times], self.blank)
        mask = [is_real and s >= t and s != self.blind for s, is_real in zip(times, valid, strict=False)]
        given = {"valid": valid, "mask": mask, "id": self.fields["step_id"][t]}
        return {key: row[key] for key in (KEYS[:6] if keys is None else keys)} | given


def stacked(items, like):
    """Plain items as one structure of lists."""
    if isinstance(like, dict):
        return {key: stacked([item[key] for item in items], like[key]) for key in like}
    if isinstance(like, tuple):
        return tuple(stacked([item[place] for item in items], part) for place, part in enumerate(like))
    return items


def blank_of(space):
    parts = getattr(space, "spaces", None)
    if isinstance(parts, dict):
        return {key: blank_of(part) for key, part in parts.items()}
    if type(space).__name__ == "Tuple":
        return tuple(map(blank_of, parts))
    return 0 if space.shape is None else plain(np.zeros(space.shape, int))


def steps_in(episodes):
    """A model and a time for each step, in the order of their ids."""
    steps = []
    for number, episode in enumerate(episodes):
        if len(episode):
            model = Model(episode.fork().finalize(), number, len(steps), blank_of(episode.observation_space))
            steps += [(model, t) for t in range(model.start, model.stop)]
    return steps


@st.composite
def episode_lists(draw, whole=False, leaves=(*FIXED, *VARYING, LARGE), unknown=True):
    """Episodes of one space, some empty. Unless `whole`, they may be chunks with any lookback.

    With `unknown`, some have an unknown last observation. The first always has a step that replay stores.
    """
    space, episodes = draw(nested_spaces(leaves)), []
    for _ in range(draw(st.integers(1, 4))):
        episode, steps = SingleAgentEpisode(observation_space=space), draw(st.integers(int(not episodes), 6))
        episode.add_env_reset(space.sample(), draw(st.sampled_from([None, {"n": steps}])))
        for t in range(steps):
            extras = {"cost": np.float32(draw(st.integers(0, 9)))}
            episode.add_env_step(
                space.sample(), t + 1, draw(st.sampled_from([1, -0.5, 4.0])), extra_model_outputs=extras
            )
        episode.is_terminated, episode.is_truncated = draw(ENDS)
        if unknown and steps > (not episodes) and draw(st.booleans()):
            episode.set_observations(new_data=episode.get_observations(-2), at_indices=-1)
            episode.last_obs_unknown = True
        episode.custom_data.update(draw(st.sampled_from([{}, {"env_index": 3}, {"env_index": "x", 1: [2]}])))
        if not whole:
            start = draw(st.integers(0, steps - (not episodes)))
            episode = episode.slice(slice(start, None), len_lookback_buffer=draw(st.integers(0, 3)))
        episodes.append(episode.finalize() if draw(st.booleans()) else episode)
    return episodes


STACKS = {"stack": st.integers(1, 3), "pad": st.sampled_from(["zeros", "repeat"])}
SEQUENCES = st.fixed_dictionaries(
    {"length": st.integers(1, 4)},
    optional={"burn_in": st.integers(0, 3), "keys": st.lists(st.sampled_from(KEYS), min_size=1), **STACKS},
)


@st.composite
def transition_options(draw, one_step=False):
    optional = {"keys": st.lists(st.sampled_from([*KEYS, "next_obs"]), min_size=1), **STACKS}
    if not one_step:
        optional |= {"n_step": st.integers(1, 4), "summed": st.just(["cost"])}
    options = draw(st.fixed_dictionaries({} if one_step else {"gamma": st.just(0.5)}, optional=optional))
    made = {"obs"} if options.get("stack", 1) > 1 else set()
    if options.get("n_step", 1) > 1:
        made |= {"reward", "terminated", "truncated", *options.get("summed", ())}
    names, ks = (
        st.sampled_from([key for key in KEYS if key not in made]),
        st.lists(st.integers(-4, 8), min_size=1, max_size=4),
    )
    return options | draw(st.just({}) | st.fixed_dictionaries({"offsets": st.dictionaries(names, ks, min_size=1)}))
