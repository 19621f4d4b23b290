import io
import json

import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from foredraft.cli import run


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_plot_has_every_contender_and_takes_names_as_text(serve, tmp_path):
    prompts = tmp_path / "prompts.json"
    prompts.write_text(json.dumps([{"prompt": "a b c", "category": "$\\broken$ 中\x1b"}]))
    contenders = ["--peer", f"$\\frac$={serve().url}", "--peer", f"_b={serve().url}"]
    assert run(["bench", *contenders, "--prompts", str(prompts), "--out", str(tmp_path)]) == 0
    pixels = imread(io.BytesIO((tmp_path / "results.png").read_bytes()))[..., :3]
    shares = [(abs(pixels - to_rgb(f"C{number}")) < 0.01).all(axis=-1).mean() for number in range(3)]
    assert min(shares[:2]) > 0.002
    assert shares[2] == 0
