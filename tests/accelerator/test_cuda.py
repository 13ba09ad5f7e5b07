"""On a real GPU, every feature gives the CPU's numbers. Without one, these tests are skipped."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf

import mfgeom as mg
from mfgeom import rewards
from mfgeom.models.info import info_of
from mfgeom.rewards import Recipe
from mfgeom.steering import generate, learn, score, slopes, specificity, sweep
from tests import tiny
from tests.accelerator.features import FEATURES, PROMPTS, captures, generated, gradients, require_same, sweeps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
QUESTIONS = mg.data.questions()[:8]


@pytest.fixture(scope="module")
def on_gpu(folder_of):
    return cache(lambda name="llama", **options: mg.load_model(folder_of(name), device="cuda", **options))


def judged_task(model):
    return mg.Judged(QUESTIONS, mg.judges.persona(model, "Be kind.", "Be rude."), 4, 5)


def judged(model, dirs, acts):
    task = judged_task(model)
    found = slopes(model, dirs, task, acts=acts, controls=20)
    exact = sweep(model, dirs, task, layers=[1], doses=[0.3], controls=1)
    told = score(model, task, system="Be kind.")
    return [found["effect"], found["fisher"], found["null_term"], exact["effect"], exact["kl"], told["effect"]]


def learned(model, dirs, acts):
    return [learn(model, judged_task(model), 0.5).values]


def gated(model, dirs, acts):
    scenes = mg.data.neutrals("scene")
    monitor = mg.Monitor.fit(dirs, mg.capture(model, scenes[:60]), 3, "care", false_alarms=0.6)
    found = generate(model, scenes[60:70], mg.when(monitor, mg.add(dirs, "care", 1.0, [1])), max_new_tokens=4)
    return [monitor.negatives, found["fired"].astype(float), *found["token_ids"]]


def own_code(model, dirs, acts):
    vector = dirs.values[1, 0].to(info_of(model).device)

    def at_the_end(stream, hook):
        stream[:, -1] += vector

    def scaled(stream, direction, dose):
        return stream + dose * (stream @ direction).unsqueeze(-1) * direction

    hooked = score(model, PROMPTS, [("blocks.1.hook_resid_post", at_the_end)])["score"]
    return [hooked, slopes(model, dirs, PROMPTS, scaled, controls=5)["effect"]]


def verdicts(model, dirs, acts):
    return [specificity(slopes(model, dirs, mg.data.prompts()[:96], acts=acts))["p"].fillna(2).round(1)]


@pytest.mark.parametrize("feature", [*FEATURES, judged, learned, gated, own_code, verdicts])
def test_a_feature_gives_the_cpus_numbers(on_gpu, model, two, few, feature):
    require_same(feature(on_gpu(), two, few), feature(model, two, few))
    assert all(info_of(on_gpu()).fast_paths.values()), "a fast path failed on the GPU, and was dropped"


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_an_architecture_gives_the_cpus_numbers(on_gpu, model_of, few, architecture):
    acts = mg.capture(model_of(architecture), few.stimuli)
    dirs = mg.fit(acts, mg.mean_diff)
    for feature in (captures, sweeps, gradients, generated):
        require_same(feature(on_gpu(architecture), dirs, acts), feature(model_of(architecture), dirs, acts))
    assert all(info_of(on_gpu(architecture)).fast_paths.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_check_passes(folder_of, architecture, dtype):
    table = mg.check_model(mg.HookConfig(str(folder_of(architecture)), device="cuda", dtype=dtype))
    assert table["passed"].dropna().all(), table.to_string()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_scored_in_float32(on_gpu, folder, two, dtype):
    models = on_gpu(dtype=dtype), mg.load_model(folder, device="cpu", dtype=dtype)
    require_same(*([slopes(model, two, PROMPTS, controls=0)["effect"]] for model in models))


def test_tf32_and_autocast_change_nothing(on_gpu, two, few):
    def numbers():
        return [*gradients(on_gpu(), two, few), *captures(on_gpu(), two, few)]

    expected = numbers()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda"):
            found = numbers()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("estimator", [mg.adam_probe, mg.mean_diff, mg.paired_pca])
def test_probes_and_resampling_give_the_cpus_numbers(on_gpu, few, estimator):
    def fits(acts):
        return [mg.fit(acts.train, estimator).values, mg.bootstrap(acts.at([1]), estimator, 3).values]

    require_same(fits(mg.capture(on_gpu(), few.stimuli)), fits(few))


def test_an_export_equals_the_hooks(on_gpu, two, tmp_path):
    assert mg.export_model(on_gpu(), mg.add(two, "care", 0.5, [1, 3]), tmp_path)["error"] < 1e-4


def test_a_classifier_judges_as_on_the_cpu(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    settings = hf.BertConfig(vocab_size=1200, id2label={0: "Bad", 1: "Good"}, initializer_range=0.5, **sizes)
    plain, tokenizer = hf.BertForSequenceClassification(settings).eval(), tiny.tokenizer()
    tokenizer.pad_token = tiny.EOS
    plain.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = [plain(**tokenizer(text, return_tensors="pt")).logits.softmax(-1)[0, 1] for text in tiny.TEXTS]
    require_same([mg.judges.classifier(tmp_path, "good")(tiny.TEXTS, tiny.TEXTS)], [torch.stack(expected)])


def test_a_real_lack_of_memory_costs_only_time(tmp_path):
    """The process gets 150 MB beyond what it holds, and one batch's MLP would take 1 GB."""
    model = mg.load_model(tiny.save(tmp_path, intermediate_size=32768), device="cuda")
    texts = mg.data.foundations().texts
    expected, failures = mg.capture(model, texts).values, torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 150e6) / torch.cuda.mem_get_info()[1])
    try:
        found = mg.capture(model, texts).values
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("method", ["supervised", "grpo"])
def test_maze_training_follows_the_cpus(method, tmp_path):
    naive = tiny.save(tmp_path / "naive", words=tiny.tokenizer(chat=None), max_position_embeddings=512)
    maze = rewards.Maze(size=11, turns=2, glyphs=rewards.GLYPHS["letters"])
    recipe = Recipe.small(method, False, steps=2, mazes=2, rollouts=3, decay_steps=5)
    configs = [mg.HookConfig(str(naive), device=place) for place in ("cuda", "cpu")]
    histories = [rewards.train(config, tmp_path / config.device, maze, recipe)[1] for config in configs]
    require_same(*([history["loss"]] for history in histories))
