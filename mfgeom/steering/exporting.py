"""`export_model`: added vectors as a model that plain Transformers loads.

1. A vector that is added after a block is a bias on the last projection of that block's MLP.
2. Many models have no such bias. So it is carried by a PEFT adapter of rank 1, with zero weights and `lora_bias`.
3. What was written is loaded with plain Transformers and compared with the hooks. Only then does it get its name.
"""

import filecmp
import re
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from jaxtyping import Float
from safetensors.torch import save_file
from torch import Tensor

from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.core.layers import describe
from mfgeom.core.storage.files import PathLike
from mfgeom.core.text.positions import describe_selection
from mfgeom.engine.conditions import Hook, place, stream_point
from mfgeom.engine.forward import Pass
from mfgeom.engine.kernels import is_linear, weight_of
from mfgeom.engine.trials import relative_error, trial_batch
from mfgeom.hooks.placement import Edit
from mfgeom.models.attached import is_hooked
from mfgeom.models.info import Model, ModelInfo, info_of, uses_model
from mfgeom.models.loading.plain import hub_name, plain_copy
from mfgeom.models.loading.reference import blocks_of
from mfgeom.models.text.render import render
from mfgeom.steering.scores.sequences import divergence

INSTEAD = "Steer it with hooks, or use `export_gguf`."
ADAPTER = "adapter_model.safetensors"
TEXTS = ["Tell me about the town where you grew up.", "The rain had stopped by noon, and so we"]
CARD = """---
library_name: peft
{base_field}tags: [steering-vector, mfgeom]
---

# {model}, steered

This is {model} with a steering vector added to its residual stream at every position: {edits}, after the
blocks {layers}. A PEFT adapter carries the vector as a bias, so `peft` must be installed. Do not merge it.
{base}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
```

Loaded so, its log-probabilities differed from those under mfgeom's hooks by at most {error:.1e}.
The vector moves them by up to {effect:.2g}.

Hooks usually spare the start token, and this model cannot. Editing that token too changes the next token's distribution
by a KL of {start_kl:.2g} nats. The edit itself changes it by {kl:.2g}.

Made with {versions}.
"""


@uses_model
def export_model(model: Model, hooks: Sequence[Hook], folder: PathLike) -> xr.Dataset:
    """Write a steered model that `AutoModelForCausalLM.from_pretrained(folder)` loads, with its tokenizer and a card.

    It acts as the hooks do with `spare_start=False`. The folder holds a small adapter, and also a copy of the base
    unless that is an unchanged hub model. Checking it loads the model a second time.

    Args:
        model: From `load_model`.
        hooks: From `add`, at all positions. Other edits cannot be baked in, and are refused.
        folder: A new or empty folder. Another model is never overwritten.

    Returns:
        From two short texts: the largest `error` of the loaded model's log-probabilities, the edit's largest `effect`
        on them and its mean `kl` a token, and `start_kl`, the KL that comes from editing the start token too.

    >>> bool(mg.export_model(model, mg.add(dirs, "care", 0.2, layers=[2]), "caring")["error"] < 1e-3)
    True
    """
    from transformers import AutoModelForCausalLM

    info, target = info_of(model), Path(folder).expanduser().absolute()
    vectors = _vectors(info, hooks)
    is_taken = target.is_file() or (target.is_dir() and any(target.iterdir()))
    taken = MfgeomError(f"{folder} exists already, and another model is never overwritten. Name a new folder.")
    if is_taken and not (target / ADAPTER).is_file():
        raise taken
    rows = [row.ids for row in render(info, TEXTS, info.config, chat=[False] * len(TEXTS))]
    edits = [(name, edit) for name, edit in hooks if isinstance(edit, Edit)]
    everywhere, sparing = (
        [(name, replace(edit, spare_start=spare)) for name, edit in edits] for spare in (False, True)
    )
    unedited, expected, spared = (_log_probs(info, rows, own) for own in ([], everywhere, sparing))
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mfgeom-export-", dir=target.parent) as private:
        scratch, hub = Path(private, "model"), hub_name(info)
        _write(info, vectors, hub, scratch)
        with warnings.catch_warnings(action="ignore"):  # PEFT warns that this adapter cannot be merged.
            loaded = AutoModelForCausalLM.from_pretrained(
                scratch, dtype=info.dtype, trust_remote_code=info.config.trust_remote_code
            )
        with torch.no_grad():
            found = torch.cat([loaded(torch.tensor([ids])).logits[0] for ids in rows]).float().log_softmax(-1)
        del loaded
        figures = {
            "error": float((found - expected).abs().max()),
            "effect": float((expected - unedited).abs().max()),
            "kl": float(divergence(spared[None], unedited[None]).mean()),
            "start_kl": float(divergence(expected[None], spared[None]).mean()),
        }
        # Half precision rounds by a good part of a small edit.
        allowed = 0.01 if info.dtype.itemsize >= 4 else 0.3
        if not (relative_error(found - unedited, expected - unedited) < allowed or figures["error"] < 1e-4):
            raise Unsupported(
                "This model cannot be exported: loaded by Transformers, it differs from the hooks by "
                f"{figures['error']:.2g}, where the edit is {figures['effect']:.2g}. "
                f"A norm or a factor probably follows its MLPs. {INSTEAD}"
            )
        (scratch / "README.md").write_text(_card(info, hooks, list(vectors), hub, figures), encoding="utf-8")
        if not is_taken:
            scratch.replace(target)
        elif not all(
            (target / file.name).is_file() and filecmp.cmp(file, target / file.name, False)
            for file in scratch.glob("*.safetensors")
        ):
            raise taken
    return xr.Dataset(figures, attrs=info.identity().attrs())


def _vectors(info: ModelInfo, hooks: Sequence[Hook]) -> dict[int, Float[Tensor, " d_model"]]:
    """What is added after each block."""
    if not hooks or is_hooked(info):
        raise MfgeomError(
            'Pass the edits as `hooks`, such as `mg.add(vector, "concept", 1.0)`, and take all others off the model.'
        )
    after = {stream_point(info, layer, site): layer for layer in info.layers for site in ("resid_post", "mlp_out")}
    after |= {stream_point(info, layer, "resid_pre"): layer - 1 for layer in info.layers[1:]}
    vectors: dict[int, Float[Tensor, " d_model"]] = {}
    for point, edit, _ in place(info, hooks):
        if not isinstance(edit, Edit):
            why = "a hook of your own is code, and weights can hold only a vector"
        elif edit.gates:
            why = "a gate decides by the prompt, and weights act on every prompt"
        elif edit.vector is None:
            why = (
                f"`{edit.description}` differs from token to token, and only a fixed added vector fits into weights. "
                "Ablations, noise and doses that go by each token or prompt do not"
            )
        elif edit.is_restricted or describe_selection(edit.selection) != "all":
            why = 'weights act at all positions. Add the vector with positions="all"'
        elif point not in after:
            why = f"no MLP writes at {point.name}. Add the vector at resid_post"
        else:
            vectors[after[point]] = vectors.get(after[point], 0) + edit.vector
            continue
        raise Unsupported(f"These hooks cannot be baked into a model: {why}.")
    return dict(sorted(vectors.items()))


def _log_probs(
    info: ModelInfo, rows: list[tuple[int, ...]], hooks: Sequence[Hook]
) -> Float[Tensor, "token vocabulary"]:
    found = []
    for ids in rows:
        batch = replace(trial_batch([ids]), has_start=True)
        with Pass(info, batch, place(info, hooks)) as run:
            found.append(run.logits(torch.zeros(len(ids), dtype=torch.long), torch.arange(len(ids))).cpu())
    return torch.cat(found).log_softmax(-1)


def _write(info: ModelInfo, vectors: dict[int, Float[Tensor, " d_model"]], hub: str | None, folder: Path) -> None:
    from peft import LoraConfig

    plain = plain_copy(info)
    names, blocks, targets = {part: name for name, part in plain.named_modules()}, blocks_of(plain), []
    tensors: dict[str, Tensor] = {}
    for layer, vector in vectors.items():
        projection = _projection(blocks[layer], len(vector))
        targets.append(names[projection])
        zeros = torch.zeros(1, weight_of(projection).shape[1]), torch.zeros(len(vector), 1)
        parts = {"lora_A.weight": zeros[0], "lora_B.weight": zeros[1], "lora_B.bias": vector.contiguous()}
        tensors |= {f"base_model.model.{targets[-1]}.{name}": part for name, part in parts.items()}
    if hub is None:
        plain.save_pretrained(folder)
    LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=hub or info.identity().model,
        target_modules="|".join(map(re.escape, targets)),
        r=1,
        lora_alpha=1,
        lora_bias=True,
        fan_in_fan_out=not isinstance(projection, torch.nn.Linear),
        inference_mode=True,
    ).save_pretrained(str(folder))
    save_file(tensors, folder / ADAPTER, {"format": "pt"})
    info.tokenizer().save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # safetensors makes its files private, whatever the umask.
        shutil.copymode(folder / "adapter_config.json", file)


def _projection(block: Any, width: int) -> Any:
    """The MLP's last linear layer."""
    parts = dict(block.named_modules())
    if any(re.search("post_(feedforward|mlp).*norm", name) for name in parts):
        raise Unsupported(
            f"This model cannot be exported: a norm follows each MLP, and would rescale the vector. {INSTEAD}"
        )
    outputs = [
        part
        for name, part in parts.items()
        if is_linear(part) and len(weight_of(part)) == width and not re.search("attn|attention|expert", name)
    ]
    if not outputs:
        raise Unsupported(
            f"This model cannot be exported: its MLPs, or its experts, have no single output layer. {INSTEAD}"
        )
    return outputs[-1]


def _card(info: ModelInfo, hooks: Sequence[Hook], layers: list[int], hub: str | None, figures: dict[str, float]) -> str:
    identity = info.identity()
    edits = dict.fromkeys(f"`{getattr(edit, 'description', '')}`" for _, edit in hooks)
    base = "The base model is copied into this folder, and its licence applies."
    if hub is not None:
        base = f"The base model comes from the hub. The vector was made for its commit {identity.revision}."
    names = {
        "model": identity.model,
        "base_field": f"base_model: {hub}\n" if hub else "",
        "versions": identity.versions,
    }
    return CARD.format(edits=", ".join(edits), layers=describe(layers), base=base, **names, **figures)
