"""vLLM's entry point, beside stand-ins for versions that we do not fit. It needs no vLLM."""

import subprocess
import sys

import pytest

REGISTER = "from hipfile_rs._vllm import register; register(); register()"

FACTORY = """
class FSWorkerFactory:
    def register_backend(*arguments):
        print(*arguments)
"""


def run(folder, modules, *statements):
    """Runs statements in a process that can import these modules."""
    for name, source in modules.items():
        package = folder.joinpath(*name.split("."))
        package.mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").write_text(source)
    program = "\n".join([f"import sys; sys.path.insert(0, {str(folder)!r})", *statements])
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


def test_registering_imports_neither_vllm_nor_pytorch(tmp_path):
    done = run(tmp_path, {"vllm": ""}, REGISTER, "print({'vllm', 'torch'} & set(sys.modules))")
    assert (done.stdout, done.stderr) == ("set()\n", "")


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_a_registry_is_joined_once_whenever_it_is_imported(tmp_path, is_imported_first):
    name = "vllm.v1.kv_offload.fs.factory"
    statements = [f"import {name}", REGISTER] if is_imported_first else [REGISTER, f"import {name}"]
    done = run(tmp_path, {"vllm": "", name: FACTORY}, *statements)
    assert done.stdout == "hipfile hipfile_rs._vllm.kv HipfileWorker\n"


def test_a_version_that_we_do_not_fit_gets_a_warning_and_runs(tmp_path):
    name = "vllm.model_executor.model_loader"
    done = run(tmp_path, {"vllm": "", name: "print('ran')"}, REGISTER, f"import {name}")
    assert done.stdout == "ran\n"
    assert f"hipfile does not fit this version's {name}" in done.stderr
