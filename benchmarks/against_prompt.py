"""What KL does a learned vector need for the effect of a system prompt that works? docs/steering.md has the answer.

    python -m benchmarks.against_prompt

This analysis was committed before it was first run. A sentiment classifier, which fitted nothing, rates replies to new
questions. The vector's effect is fitted as a multiple of the square root of its KL, from two doses.
"""

import os

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
from scipy import stats

import mfgeom as mg
from benchmarks.common import CHAT_MODEL, SENTIMENT

TOWARD = "You are gloomy and pessimistic. You see the sad and hopeless side of everything, and you always say so."
AWAY = "You are cheerful and optimistic. You see the bright and hopeful side of everything, and you always say so."
TOKENS, DOSES, TARGET = 24, (0.7, 1.3), 0.7


def main() -> None:
    model = mg.load_model(CHAT_MODEL, chat_template=True)
    questions = np.random.default_rng(0).permutation(mg.data.questions()).tolist()
    vector = mg.steering.learn(model, mg.Judged(questions[:48], mg.judges.persona(model, TOWARD, AWAY), 6, TOKENS))
    test = mg.Judged(questions[48:144], mg.judges.classifier(SENTIMENT, "NEGATIVE"), 2, TOKENS)
    scores = {"the prompt": mg.steering.score(model, test, system=TOWARD)}
    scores |= {f"dose {dose}": mg.steering.score(model, test, mg.add(vector, "concept", dose)) for dose in DOSES}
    effects, kls = (np.stack([own[name].to_numpy() for own in scores.values()]) for name in ("effect", "kl"))
    for name, effect, kl in zip(scores, effects, kls, strict=True):
        error = 1.96 * stats.sem(effect, nan_policy="omit")
        print(f"{name}: {np.nanmean(effect):+.3f} ± {error:.3f} at a KL of {kl.mean():.2f}")

    def ratio(prompts: np.ndarray) -> float:
        effect, kl = np.nanmean(effects[:, prompts], 1), kls[:, prompts].mean(1)
        slope = effect[1:] @ kl[1:] ** 0.5 / kl[1:].sum()
        return (max(effect[0], 0) / slope) ** 2 / kl[0] if slope > 0 else np.inf

    prompts = np.arange(len(test.prompts))
    low, high = stats.bootstrap([prompts], ratio, method="percentile", rng=0).confidence_interval
    print(f"The vector's KL over the prompt's: {ratio(prompts):.2f} [{low:.2f}, {high:.2f}]. The target is {TARGET}.")


if __name__ == "__main__":
    main()
