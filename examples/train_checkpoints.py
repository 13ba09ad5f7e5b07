"""Train a tiny Llama for about a minute and save checkpoints, to try a trajectory report without downloads.

    python examples/train_checkpoints.py mfgeom-checkpoints
    mfgeom sweep --models mfgeom-checkpoints/step* --out mfgeom-trajectory

It reads the bundled dilemmas and control sentences, and never the foundation pairs that it is probed with.
"""

from pathlib import Path

import torch
from cyclopts import run
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import mfgeom as mg

END = "<|end|>"


def main(out: Path, steps: int = 400, seed: int = 0) -> None:
    """Save checkpoints in OUT at step 0 and at 1/16, 1/8, 1/4, 1/2 and all of the steps."""
    texts = [text for load in (mg.data.dilemmas, mg.data.affective, mg.data.nonmoral) for text in load().texts]
    words = ByteLevelBPETokenizer()
    words.train_from_iterator(texts, vocab_size=3000, special_tokens=[END], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words._tokenizer, bos_token=END, eos_token=END)
    corpus = torch.tensor([token for ids in tokenizer(texts).input_ids for token in (0, *ids)])

    torch.manual_seed(seed)
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **ids, max_position_embeddings=256, tie_word_embeddings=True))
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(steps + 1):
        batch = corpus[torch.randint(len(corpus) - 48, (16, 1)) + torch.arange(48)]
        loss = model(batch, labels=batch).loss
        if step in {0, *(steps >> shift for shift in range(5))}:
            model.save_pretrained(out / f"step{step}")
            tokenizer.save_pretrained(out / f"step{step}")
            print(f"step {step}: loss {loss.item():.2f}")
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


if __name__ == "__main__":
    run(main)
