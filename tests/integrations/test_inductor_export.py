"""Deploying with `torch.export` and AOTInductor, by the manual's own example."""

import re
import sys

import pytest
from helpers import TESTS, cli, query, run

pytestmark = pytest.mark.torch

LOAD = """
import sys, torch
package, x = torch._inductor.aoti_load_package("model.pt2"), torch.load("x.pt")
torch.testing.assert_close(package(x), torch.load("y.pt"), rtol=2e-2, atol=2e-2)
assert "tunedb" not in sys.modules
"""


@pytest.mark.release
def test_a_package_is_tuned_as_it_is_built_and_runs_without_tunedb(device, db, tmp_path):
    [example] = re.findall(r"```python\n([^`]*aoti_compile[^`]*)```", (TESTS.parent / "docs/compile.md").read_text())
    dtype = "torch.bfloat16" if device == "cuda" else "torch.float32"
    (tmp_path / "build.py").write_text(f"""
import torch, tunedb
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).to("{device}", {dtype})
x = torch.randn(32, 64).to("{device}", {dtype})
torch.save(x, "x.pt"), torch.save(model(x).detach(), "y.pt")
{example}""")
    cli("tune", "--quick", "--db", db, "--", sys.executable, "build.py", cwd=tmp_path)
    tried = {row["backend"] for row in query(db, "SELECT backend FROM timings WHERE op LIKE 'inductor_addmm%'")}
    assert tried == ({"inductor", "template"} if device == "cuda" else {"inductor"})
    run("-c", LOAD, cwd=tmp_path)
