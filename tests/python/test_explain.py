"""`sessile explain`: its JSON, its text, and its page in a real browser."""

import html
import json
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import sessile
from sessile._cli import main
from sessile._explain import page, terminal
from support import SMALL_NETWORK, make_model

ODD_NAME = "</script></title><img src=x onerror=\"document.title='code'\">&amp;'\x1b[2J\u202e"
ODD_NAME_SHOWN = ODD_NAME.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
LAYERS, KINDS = 336, 16

# It uses the page as a reader would, and leaves what it saw in the document.
READER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const column = (number) => all("#kernels tbody tr")
  .filter((row) => row.offsetHeight > 0).map((row) => row.cells[number].dataset.number);
const type = (text) => {
  all("input")[0].value = text;
  all("input")[0].dispatchEvent(new Event("input"));
};
const seen = {
  title: document.title,
  text: document.body.textContent,
  images: all("img").length,
  requests: performance.getEntriesByType("resource").length,
  height: document.body.scrollHeight,
  overflows: document.documentElement.scrollWidth > innerWidth,
  bars: all("svg rect").length,
  times: column(2),
};
all("#kernels .more")[0].click();
seen.launches = column(1);
all("#kernels th button")[4].click();
seen.floors = column(4);
all("#kernels th button")[4].click();
seen.reversed_floors = column(4);
type('matmul "PRODUCT_17"');
seen.filtered = column(1);
type("nothing_has_this_name");
seen.unmatched = column(1);
all("svg a")[40].dispatchEvent(new MouseEvent("click"));
seen.revealed = document.getElementById("launch-40").checkVisibility();
document.body.textContent = JSON.stringify(seen);
</script>"""


def deep_model():
    """Over a thousand nodes, in layers of a few different widths."""
    nodes, weights, x = [], {}, ODD_NAME
    random = np.random.default_rng(0)
    widths = [4 + layer % KINDS for layer in range(LAYERS + 1)]
    for layer in range(LAYERS):
        weights[f"w{layer}"] = random.random((widths[layer + 1], widths[layer]), np.float32) / 8
        nodes += [
            make_node("Transpose", [x], [f"t{layer}"], f"turn_{layer}" if layer else ODD_NAME),
            make_node("MatMul", [f"w{layer}", f"t{layer}"], [f"p{layer}"], f"product_{layer}"),
            make_node("Transpose", [f"p{layer}"], [x := f"x{layer}"], f"return_{layer}"),
        ]
    nodes.append(make_node("Concat", [ODD_NAME] * 2, ["twice"], f"{ODD_NAME} again", axis=0))
    outputs = {x: ("float32", [8, widths[-1]]), "twice": ("float32", [16, 4])}
    return make_model(nodes, {ODD_NAME: ("float32", [8, 4])}, outputs, weights)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("explain")


@pytest.fixture(scope="module")
def explanation(folder):
    onnx.save(deep_model(), path := folder / "<deep> & wide.onnx")
    words = ["--seconds=0.01", "--no-fuse-contractions", "--json", "--html", folder / "page.html"]
    with pytest.MonkeyPatch.context() as patch, (folder / "out.json").open("w") as out:
        patch.setattr("sys.stdout", out)
        assert main(["explain", str(path), *map(str, words)]) == 0
    return json.loads((folder / "out.json").read_text())


def test_json(explanation):
    kernels, peaks = explanation["kernels"], explanation["peaks"]
    origins = {origin for kernel in kernels for origin in kernel["origins"]}
    assert {f'MatMul "product_{layer}"' for layer in range(LAYERS)} <= origins
    for kernel in kernels:
        limits = [
            kernel["flops"] / peaks["flops_per_second"],
            kernel["bytes"] / peaks["bytes_per_second"],
        ]
        assert kernel["floor_seconds"] == max(limits) > 0
        assert kernel["seconds"] > 0
        assert kernel["live_workspace_bytes"] <= explanation["workspace_bytes"]
    weights = sum((4 + layer % KINDS) * (4 + (layer + 1) % KINDS) for layer in range(LAYERS))
    assert explanation["least_flops"] == 2 * 8 * weights
    assert explanation["least_bytes"] == 4 * (weights + 8 * 4 + 8 * 4 + 16 * 4)
    copy = next(each for each in explanation["copies"] if "output" in each["reason"])
    assert f'Concat "{ODD_NAME} again"' in kernels[copy["kernel"]]["origins"]
    tensor = next(each for each in explanation["virtual_tensors"] if ODD_NAME in each["origin"])
    assert (tensor["shape"], tensor["map"]) == ([4, 8], f'input "{ODD_NAME}"[i1, i0]')


def test_text_is_short_and_printable(explanation):
    short, complete = (terminal.describe(explanation, 120, choice) for choice in (False, True))
    assert len(short.splitlines()) < 100
    assert "more rows: see --all" in short
    assert all(f'MatMul "product_{layer}"' in complete for layer in range(LAYERS))
    assert ODD_NAME_SHOWN in complete
    assert (short + complete).replace("\n", "").isprintable()


def test_the_page_in_a_browser(explanation, folder):
    assert shutil.which("chromium"), "needs Debian's chromium, which `make check` installs"
    path = folder / "read.html"
    path.write_text((folder / "page.html").read_text("utf-8") + READER, "utf-8")
    command = [
        *("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *(f"--user-data-dir={folder / 'browser'}", "--window-size=1280,900", "--dump-dom"),
    ]
    document = subprocess.run(
        [*command, path.as_uri()],
        env={**os.environ, "HOME": str(folder)},
        capture_output=True,
        check=True,
        timeout=120,
    ).stdout.decode()
    seen = json.loads(html.unescape(document.partition("<body>")[2].rpartition("</body>")[0]))

    def numbers(key):
        return [float(number) for number in seen[key]]

    assert seen["title"] == "<deep> & wide.onnx: explained by Sessile"
    assert (seen["images"], seen["requests"], seen["overflows"]) == (0, 0, False)
    for shown in (f'Transpose "{ODD_NAME_SHOWN}"', f"Inputs: {ODD_NAME_SHOWN}[8, 4]"):
        assert shown in seen["text"]
    assert seen["height"] < 3000
    assert seen["bars"] == sum(numbers("launches")) == len(explanation["kernels"])
    assert len(seen["times"]) == 12 < len(seen["launches"]) < 4 * KINDS
    assert numbers("times") == sorted(numbers("times"), reverse=True)
    assert numbers("floors")[::-1] == numbers("reversed_floors") == sorted(numbers("floors"))
    assert (len(seen["filtered"]), seen["unmatched"], seen["revealed"]) == (1, [], True)


def test_a_target_with_no_measured_peaks(explanation):
    kernels = [{**kernel, "floor_seconds": None} for kernel in explanation["kernels"]]
    unmeasured = {**explanation, "kernels": kernels, "peaks": None, "floor_seconds": None}
    assert "no floor" in terminal.describe(unmeasured, 80, False)
    assert "no floor" in page.render(unmeasured)


def test_the_switch_turns_virtual_tensors_into_copies(capsys):
    def explain(*flags):
        assert main(["explain", str(SMALL_NETWORK), "--seconds=0.01", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    on, off = explain(), explain("--no-virtual-tensors")
    assert 'Concat "joined"' in [tensor["origin"] for tensor in on["virtual_tensors"]]
    assert off["virtual_tensors"] == []
    assert any(kernel["reason"] for kernel in on["kernels"])
    assert all(copy["reason"] for copy in on["copies"] + off["copies"])
    joined = [copy for copy in off["copies"] if copy["tensor"] == 'Concat "joined"']
    assert sum(copy["bytes"] for copy in joined) == 2 * 4 * 32 * 16 * 16
    assert {copy["reason"] for copy in joined} == {"virtual tensors are switched off"}


def test_a_model_with_no_kernels(tmp_path, capsys):
    ports = [{name: ("float32", [3])} for name in "xy"]
    onnx.save(make_model([make_node("Identity", "x", "y")], *ports), path := tmp_path / "m.onnx")
    words = ["explain", str(path), "--donate=x", "--seconds=0.01", "--html"]
    assert main([*words, str(tmp_path / "page.html")]) == 0
    assert "Updated in place: x as y." in (tmp_path / "page.html").read_text()
    assert "Kernels: none." in capsys.readouterr().out
    assert main([*words, str(tmp_path / "absent/page.html")]) == 1
    assert "cannot write" in capsys.readouterr().err


def test_the_least_arithmetic_is_direct_whatever_the_algorithm():
    nodes = [
        make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4),
        make_node("Conv", ["y", "w"], ["unused"], pads=[1] * 4),
    ]
    ports = [{name: ("float32", [1, 64, 56, 56])} for name in "xy"]
    source = make_model(nodes, *ports, {"w": np.ones((64, 64, 3, 3), np.float32)})
    assert sessile.compile(source).report()["least_flops"] == 2 * 64 * 56 * 56 * 64 * 9
