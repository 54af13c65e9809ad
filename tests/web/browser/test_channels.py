import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.torch import load_file

from tests.appserver import running_app
from tests.helpers import as_float64, model_files, tiny_llama
from tests.web.browser.steps import field, figure, press

pytestmark = pytest.mark.browser
DOWN, OUT = "model.layers.2.mlp.down_proj.weight", "model.layers.1.self_attn.o_proj.weight"


def assert_two_clicks_reach_the_worst_channel(page, tensors):
    candidates = []
    for name, tensor in tensors.items():
        matrix = as_float64(tensor)
        for lines in (matrix, matrix.T) if tensor.ndim == 2 else ():
            peaks = np.abs(lines).max(axis=1)
            candidates.append((peaks.max() / np.median(peaks), name, lines[peaks.argmax()].tolist()))
    ratio, name, values = max(candidates)
    press(page, "Scan")
    expect(page.locator("#verdict")).to_contain_text("100% of")
    page.get_by_label("worst channel", exact=True).check()
    expect(page.locator("#worst-channels td.number").first).to_have_text(f"{ratio:.3g}")
    page.locator("#worst-channels button").first.click()
    expect(page.locator("#heading")).to_contain_text(name)
    expect(page.locator("#values td")).to_have_text([f"{value:.5g}" for value in values])


def test_from_the_health_map_to_a_channel_and_from_a_profile_to_a_head(visit, publish):
    tensors, config = tiny_llama()
    size = config["hidden_size"] // config["num_attention_heads"]
    tensors[DOWN][:, 9] *= 40
    tensors[OUT][37] *= 8
    page = visit(source=publish(model_files(tensors, config)), tab="health")
    assert_two_clicks_reach_the_worst_channel(page, tensors)

    field(page, "search").fill(OUT)
    expect(page.locator("#names .wi-row")).to_have_count(1)
    page.locator("#names .wi-row").click()
    values = as_float64(tensors[OUT])
    expect(figure(page, "std")).to_have_text(f"{values.std(ddof=1):.6g}")
    bar = page.locator(".wi-histogram .wi-bars span").nth(32)
    bar.hover()
    assert f": {np.histogram(values, 64)[0][32]:,} value" in bar.evaluate(
        "bar => getComputedStyle(bar, '::after').content"
    )
    expect(page.locator(".wi-edge")).to_have_count(0)
    press(page, "Profile the rows and columns")
    expect(page.locator(".wi-boundaries.columns i")).to_have_count(config["num_attention_heads"] - 1)
    page.locator(".wi-edge.rows .high").click()
    expect(page.locator("#values td")).to_have_text([f"{value:.5g}" for value in values[37]])
    press(page, "Zoom out")
    page.locator(".wi-bands span").nth(2).click()
    expect(field(page, "slice")).to_have_value(f"0:{len(values)}, {2 * size}:{3 * size}")
    expect(figure(page, "L2 norm")).to_have_text(f"{np.linalg.norm(values[:, 2 * size : 3 * size]):.6g}")


@pytest.mark.hub
def test_two_clicks_from_the_health_map_of_smollm2_to_its_worst_channel(chromium, visit, tmp_path, real_file):
    path = real_file("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    with running_app(tmp_path) as server:
        assert_two_clicks_reach_the_worst_channel(visit(server, source=path, tab="health"), load_file(path))
