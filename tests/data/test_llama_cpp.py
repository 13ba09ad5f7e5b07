"""llama.cpp applies an exported vector where our hook does. Needs `llama-debug` on the PATH."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

import mfgeom as mg
from mfgeom.data.exchange.gguf import export_gguf

pytestmark = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on the PATH")

WIDTH, HEADS, LAYERS = 64, 4, 4
TOKENS = ["<unk>", "<s>", "</s>", "\u2581", *"abcdefghijkl"]


def save_model(folder):
    """One tiny random Llama, saved both for Hugging Face and as GGUF."""
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS}
    config = LlamaConfig(vocab_size=len(TOKENS), **sizes, num_attention_heads=HEADS, initializer_range=0.15)
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder)
    vocabulary = Tokenizer(models.BPE({token: n for n, token in enumerate(TOKENS)}, [], unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=vocabulary, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    save_gguf(model, folder / "model.gguf")


def save_gguf(model, path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs, not the two halves.
            weight = weight.reshape(HEADS, 2, -1, WIDTH).swapaxes(1, 2).reshape(WIDTH, WIDTH)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run_llama_cpp(folder, *options):
    """The prompt's tokens, and the log-probabilities of the next one."""
    command = ["llama-debug", "-m", folder / "model.gguf", "-p", "abc def ghi", "-t", "1", "-fa", "off"]
    command += ["-ctk", "f32", "-ctv", "f32", "--save-logits", "--logits-output-dir", folder, *options]
    subprocess.run(command, check=True, capture_output=True, timeout=60)
    tokens = np.fromfile(folder / "llamacpp-model-tokens.bin", np.int32)
    logits = np.fromfile(folder / "llamacpp-model.bin", np.float32)
    return torch.from_numpy(tokens).long()[None], torch.from_numpy(logits).log_softmax(-1)


def test_llama_cpp_shifts_probabilities_as_the_hook_does_and_not_one_layer_off(tmp_path):
    save_model(tmp_path)
    model = mg.load_model(tmp_path)
    same_at_every_layer = torch.randn(WIDTH).expand(LAYERS, 1, WIDTH)
    dirs = replace(mg.Directions.from_tensor(same_at_every_layer, ["c"]), norms=torch.full((LAYERS,), 20.0))
    export_gguf(dirs, "c", tmp_path / "vector.gguf", dose=0.5, layers=[2])
    tokens, plain = run_llama_cpp(tmp_path)
    _, steered = run_llama_cpp(tmp_path, "--control-vector", tmp_path / "vector.gguf")

    def gap(theirs, hooks):
        with torch.no_grad(), model.hooks(fwd_hooks=hooks):
            return (model(tokens)[0, -1].cpu().log_softmax(-1) - theirs).abs().max().item()

    gaps = {layer: gap(steered, mg.add(dirs, "c", 0.5, [layer], spare_start=False)) for layer in (1, 2, 3)}
    assert max(gap(plain, []), gaps[2]) < 1e-3
    assert min(gaps[1], gaps[3], gap(steered, [])) > 0.1


def test_a_learned_vector_acts_in_llama_cpp_as_under_hooks(tmp_path):
    save_model(tmp_path)
    model = mg.load_model(tmp_path)
    task = mg.Judged(["abc", "def", "ghi", "jkl"], lambda _, replies: [r.count("a") for r in replies], max_new_tokens=8)
    vector = mg.steering.learn(model, task, kl=1.0)
    export_gguf(vector, "concept", tmp_path / "vector.gguf", dose=1.0)
    tokens, steered = run_llama_cpp(tmp_path, "--control-vector", tmp_path / "vector.gguf")
    with torch.no_grad(), model.hooks(fwd_hooks=mg.add(vector, "concept", 1.0, spare_start=False)):
        assert (model(tokens)[0, -1].log_softmax(-1) - steered).abs().max() < 1e-3
    assert (run_llama_cpp(tmp_path)[1] - steered).abs().max() > 0.1
