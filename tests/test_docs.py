import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import typer
from PIL import Image

import fsslab
from fsslab.cli import app

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```python" in text])
def test_the_examples_run(page, shots, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", PAGES[page], re.S)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for name, image, mask in zip("ab", *shots, strict=False):
        for folder in (tmp_path, tmp_path / "photos"):
            Image.fromarray(image).save(folder / f"{name}.jpg")
        Image.fromarray(mask).save(f"{name}_mask.png")
    for name, image in zip(("cat", "dog", "c", "d"), shots[0], strict=True):
        Image.fromarray(image).save(f"{name}.jpg")
    namespace = {"fsslab": fsslab}
    for example in examples:
        exec(example, namespace)
    assert examples


def test_the_commands_parse():
    blocks = re.findall(r"```sh\n(.*?)```", "".join(PAGES.values()).replace("\\\n", ""), re.S)
    lines = re.findall(r"(?:^|-m )fsslab ([^$\n]*)", "".join(blocks), re.M)
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        command = typer.main.get_command(app).commands[name]
        if name == "data":
            command = command.commands[words.pop(0)]
        command.make_context(name, words)
    assert len(lines) > 15


def test_every_public_name_is_documented():
    packages = "", ".data", ".segmentation", ".classification", ".evaluation", ".training", ".labelling", ".studies"
    names = {
        name for package in (*packages, ".optim", ".analysis") for name in import_module(f"fsslab{package}").__all__
    }
    assert not [name for name in names if not re.search(rf"`{name}[`(]", PAGES["api.md"] + PAGES["analysis.md"])]


def test_every_link_leads_somewhere(pytestconfig):
    for page in [pytestconfig.rootpath / "README.md", *pytestconfig.rootpath.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], page.name
