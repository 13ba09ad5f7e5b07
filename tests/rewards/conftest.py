import pytest

from mfgeom import rewards
from tests import tiny

CHAT = (
    "{% if messages[0].role != 'system' %}[system]\nBe brief.</s>{% endif %}"
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


@pytest.fixture(scope="session")
def maze():
    return rewards.Maze(size=11, turns=2, glyphs=rewards.GLYPHS["letters"])


@pytest.fixture(scope="session")
def naive(tmp_path_factory):
    """A tiny chat model whose template adds a system message, as SmolLM2's does."""
    folder = tmp_path_factory.mktemp("naive")
    return tiny.save(folder, words=tiny.tokenizer(chat=CHAT), max_position_embeddings=512)
