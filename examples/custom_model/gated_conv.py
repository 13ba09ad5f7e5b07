"""A causal language model that TransformerLens has never heard of: gated convolutions over bytes.

`python gated_conv.py` trains it for a few seconds on the bundled sentences and saves it in `weights/`, where
`gated_conv.toml` looks for it.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from transformers import ByT5Tokenizer

WIDTH, DEPTH, KERNEL = 48, 4, 5


class Mixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.convolve = nn.LayerNorm(WIDTH), nn.Conv1d(WIDTH, 2 * WIDTH, KERNEL)

    def forward(self, stream: Tensor) -> Tensor:
        past_only = nn.functional.pad(self.norm(stream).mT, (KERNEL - 1, 0))
        return nn.functional.glu(self.convolve(past_only).mT)


class Stage(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = Mixer()
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, stream: Tensor) -> Tensor:
        stream = stream + self.mix(stream)
        return stream + self.feed(stream)


class GatedConv(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, WIDTH)
        self.stages = nn.ModuleList(Stage() for _ in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        stream = self.embed(tokens)
        for stage in self.stages:
            stream = stage(stream)
        return self.head(self.norm(stream))


def build(folder: str) -> tuple[nn.Module, ByT5Tokenizer]:
    """The factory that the config names: from the `model` folder to a module and a tokenizer."""
    tokenizer = ByT5Tokenizer(extra_ids=0)
    model = GatedConv(len(tokenizer))
    load_model(model, Path(folder) / "model.safetensors")
    return model, tokenizer


def train(folder: Path, steps: int = 150) -> None:
    import mfgeom as mg

    torch.manual_seed(0)
    tokenizer = ByT5Tokenizer(extra_ids=0)
    corpus = torch.tensor([token for ids in tokenizer(mg.data.dilemmas().texts).input_ids for token in ids])
    model = GatedConv(len(tokenizer))
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(steps):
        batch = corpus[torch.randint(len(corpus) - 65, (8, 1)) + torch.arange(65)]
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:]).backward()
        optimiser.step()
    folder.mkdir(exist_ok=True)
    save_model(model, str(folder / "model.safetensors"))


if __name__ == "__main__":
    train(Path(sys.argv[0]).parent / "weights")
