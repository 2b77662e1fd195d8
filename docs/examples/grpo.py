"""GRPO on a game of several turns, with a small transformer. Run it as `python grpo.py [SEED]`.

The model guesses a number from 0 to 15. Each turn it writes two digits, or one and a full stop, and is told "higher" or
"lower". It has four guesses, with which a binary search finds 15 of the 16 numbers.
"""

import sys

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import lookback
from lookback.interop.torch import to_torch

STOP, START, HIGHER, LOWER, UNREADABLE = range(10, 15)  # The tokens from 0 to 9 are the digits.
NUMBERS, GUESSES, LONGEST, WIDTH = 16, 4, 2, 64
PROMPTS, GROUP = 16, 8
TOKENS = spaces.Sequence(spaces.Discrete(15), stack=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(15, WIDTH), nn.Embedding(GUESSES * (LONGEST + 1) + 1, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, STOP + 1)

    def forward(self, tokens):
        """For each place, the distribution of the token after it."""
        count = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(count)
        hidden = self.layers(self.tokens(tokens) + self.places.weight[:count], mask, is_causal=True)
        return torch.distributions.Categorical(logits=self.head(hidden))


def hint(secret, answer):
    """The token that the game replies with; None if the answer is right."""
    digits = "".join(str(token) for token in answer if token != STOP)
    if not digits:
        return UNREADABLE
    return None if int(digits) == secret else HIGHER if int(digits) < secret else LOWER


def generate(model, contexts):
    """An answer to each context, and the log-probability of each of its tokens."""
    answers, logps = [[] for _ in contexts], [[] for _ in contexts]
    for _ in range(LONGEST):
        rows = [torch.tensor(context + answer) for context, answer in zip(contexts, answers, strict=True)]
        logits = model(nn.utils.rnn.pad_sequence(rows, batch_first=True)).logits
        policy = torch.distributions.Categorical(logits=logits[range(len(rows)), [len(row) - 1 for row in rows]])
        drawn = policy.sample()
        for answer, own, token, logp in zip(answers, logps, drawn.tolist(), policy.log_prob(drawn), strict=True):
            if STOP not in answer:
                answer.append(token), own.append(logp.item())
    return answers, logps


@torch.no_grad()
def play(model, secrets):
    """An episode for each secret, labelled with it. Each goes on at its own pace, until it is won or lost."""
    collector = lookback.Collector(len(secrets), TOKENS, TOKENS, autoreset_mode="Disabled", ragged=["logp"])
    collector.reset([[START]] * len(secrets))
    collector.label(secret=secrets)
    contexts = {game: [START] for game in range(len(secrets))}
    for guess in range(1, GUESSES + 1):
        games = list(contexts)
        answers, logps = generate(model, list(contexts.values()))
        hints = [hint(secrets[game], answer) for game, answer in zip(games, answers, strict=True)]
        replies, is_won = [[] if own is None else [own] for own in hints], np.equal(hints, None)
        is_over = is_won | (guess == GUESSES)
        collector.step(answers, replies, 1.0 * is_won, is_over, np.zeros_like(is_won), envs=games, logp=logps)
        turns = zip(games, answers, replies, is_over, strict=True)
        contexts = {game: contexts[game] + answer + reply for game, answer, reply, over in turns if not over}
        if not contexts:
            break
    return collector.drain(packed=True)


def train(seed=0, updates=400):
    torch.manual_seed(seed)
    rng, model, every = np.random.default_rng(seed), Model(), np.arange(NUMBERS).repeat(32)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    untrained = play(model, every).returns.mean()

    for update in range(1, updates + 1):
        episodes = play(model, rng.permutation(NUMBERS)[:PROMPTS].repeat(GROUP))
        returns, advantages = episodes.returns, np.zeros(len(episodes))
        for secret in set(episodes.labels["secret"]):  # Each rollout is compared with the others of its prompt.
            group = episodes.labels["secret"] == secret
            advantages[group] = (returns[group] - returns[group].mean()) / (returns[group].std() + 1e-6)
        episodes.labels["advantage"] = advantages

        batch = to_torch(lookback.tokens(episodes, keys=["logp", "labels.advantage"]))
        mask, advantage = batch["mask"][:, 1:], batch["labels"]["advantage"][:, None]
        for _ in range(2):
            policy = model(batch["tokens"][:, :-1])  # Place t predicts token t + 1.
            ratio = (policy.log_prob(batch["tokens"][:, 1:] * mask) - batch["logp"][:, 1:]).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.05 * policy.entropy()
            optimizer.zero_grad()
            (-gain[mask].mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        if update % 20 == 0:
            print(f"update {update}: it won {returns.mean():.0%} of its games")

    trained = play(model, every).returns.mean()
    print(f"it wins {trained:.0%} of {len(every)} games, and won {untrained:.0%} before training")
    return trained, untrained


if __name__ == "__main__":
    train(*map(int, sys.argv[1:2]))
