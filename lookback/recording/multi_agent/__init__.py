"""Recording PettingZoo envs. Start at `pettingzoo`; `recorder` has what its two recorders share."""
