"""The hash of a model's weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import mfgeom as mg
from mfgeom.models.identity.fingerprint import fingerprint


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_one_bit_of_any_weight_changes_it(folder_of, name):
    model = mg.load_model(folder_of(name), device="cpu")
    before = fingerprint(model)
    assert before == fingerprint(mg.load_model(folder_of(name), device="cpu"))
    for weight in model.parameters():
        bits, last = weight.data.view(torch.int32), (-1,) * weight.ndim
        bits[last] ^= 1
        assert fingerprint(model) != before
        bits[last] ^= 1
    assert fingerprint(model) == before


def test_dtypes_shapes_and_stored_buffers_count():
    def holding(tensor):
        module = torch.nn.Module()
        module.register_buffer("scale", tensor)
        return fingerprint(module)

    zeros = torch.zeros(2, 3, dtype=torch.float16)
    others = [zeros.bfloat16(), zeros.T, zeros + 1, zeros[0, 0], zeros[:0], zeros.to("meta")]
    assert len({holding(tensor) for tensor in [zeros, *others]}) == 7


def test_offloaded_weights_are_read_from_the_disk(folder, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    offloaded = AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path)
    assert fingerprint(offloaded) == fingerprint(AutoModelForCausalLM.from_pretrained(folder))
    assert offloaded.lm_head.weight.is_meta
