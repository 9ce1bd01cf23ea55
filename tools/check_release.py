"""Checks the committed tree before a release: `make check-release`.

It installs the wheel, the sdist and a git URL outside the checkout, with and without a compiler, and runs the main jobs
from each. Then it runs the examples in each earlier release's docs, unchanged, against this code.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EARLIER_RELEASES = {"0.1.0": "37b9b67"}
BLOCK = re.compile(r"(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)```", re.S)
NO_COMPILER = {"CC": "/nonexistent"}
# The frameworks' own loaders are the oracles.
IN_FRAMEWORKS = """
import sys, paddle, torch, safetensors.torch, xframe_ckpt as xc
assert xc.__file__.startswith(sys.prefix)
key = "model.layers.0.self_attn.q_proj.weight"
expected = safetensors.torch.load_file("tiny-llama/model.safetensors")[key].float()
assert (paddle.load("llama.pdparams")[key].astype("float32").numpy() == expected.T.numpy()).all()
ours, theirs = torch.nn.Linear(8, 8), paddle.nn.Linear(8, 8)
assert xc.load(theirs, ours).ok and (theirs.weight.numpy() == ours.weight.T.detach().numpy()).all()
"""


def run(*command, cwd, **environment):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, **output)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stdout}")
    return result.stdout.strip()


def build(folder, environment):
    """The wheel is built from the sdist, so a file that the sdist lacks shows in both."""
    run("git", "clone", ROOT, folder, cwd=ROOT)
    run(sys.executable, "-m", "build", cwd=folder, **environment)
    return next(folder.glob("dist/*.whl")), next(folder.glob("dist/*.tar.gz"))


def install_and_run(package, environment):
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "venv", "venv", cwd=folder)
        run("venv/bin/pip", "install", "--no-cache-dir", package, cwd=folder, **environment)
        shutil.copytree(ROOT / "examples" / "tiny-llama", Path(folder, "tiny-llama"))
        for job in (
            "convert tiny-llama llama.pdparams",
            "convert llama.pdparams back.safetensors",
            "compare tiny-llama back.safetensors",
            "convert tiny-llama for-paddlenlp --to paddle --recipe paddlenlp",
        ):
            run("venv/bin/xframe-ckpt", *job.split(), cwd=folder)
        run("venv/bin/python", "-c", IN_FRAMEWORKS, cwd=folder, PYTHONPATH=sysconfig.get_path("purelib"))
        return run("venv/bin/xframe-ckpt", "--version", cwd=folder).replace("\n", ", ")


def as_program(page):
    """A page's examples, in order, as one Python program."""
    lines = []
    for mark, language, text in BLOCK.findall(page.read_text("utf-8")):
        if mark == "not run":
            continue
        if language == "python":
            lines.append(text)
        elif language == "toml":
            lines.append(f"__import__('pathlib').Path({mark.removeprefix('file: ')!r}).write_text({text!r})")
        for command in re.findall(r"^\$ xframe-ckpt (.*)", text, re.M):
            arguments = [sys.executable, "-m", "xframe_ckpt", *shlex.split(command)]
            lines.append(f"__import__('subprocess').run({arguments}, check=True)")
    return "\n".join(lines)


def run_old_examples(commit, folder):
    run("git", "clone", ROOT, folder, cwd=ROOT)
    run("git", "checkout", commit, cwd=folder)
    programs = list(filter(None, map(as_program, [folder / "README.md", *folder.glob("docs/*.md")])))
    scripts = list(folder.glob("examples/*.py"))
    for arguments in [*(("-c", program) for program in programs), *((script,) for script in scripts)]:
        with tempfile.TemporaryDirectory() as empty:
            for name in ("examples", "tests"):
                Path(empty, name).symlink_to(folder / name)
            run(sys.executable, *arguments, cwd=empty, PYTHONPATH=f"{ROOT}{os.pathsep}{ROOT / 'adapters'}")
    return f"{len(programs)} pages and {len(scripts)} scripts ran"


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name, environment in (("with a compiler", {}), ("without a compiler", NO_COMPILER)):
            wheel, sdist = build(Path(scratch, name.replace(" ", "-")), environment)
            for kind, package in (("wheel", wheel), ("sdist", sdist), ("git URL", f"git+{ROOT.as_uri()}")):
                version = install_and_run(package, environment)
                print(f"{kind}, {name}: {version}", flush=True)
                if ("numpy" in version) != bool(environment):
                    sys.exit("That install has the wrong kernels.")
        for release, commit in EARLIER_RELEASES.items():
            print(f"The examples of {release}: {run_old_examples(commit, Path(scratch, release))}")


if __name__ == "__main__":
    main()
