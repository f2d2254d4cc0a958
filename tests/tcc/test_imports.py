"""What import-linter's layers cannot say: no modules import each other in a circle, even inside functions."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
IN_ORDER = """
import graphlib, grimp
graph = grimp.build_graph("tcc", exclude_type_checking_imports=True, cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
print(*graphlib.TopologicalSorter(imports).static_order())  # or else it raises, and names a circle
"""


def test_no_modules_import_each_other_in_a_circle(tmp_path):
    # grimp cannot follow setup.py's mapping, so it is shown the package as a tree of links.
    (package := tmp_path / "tcc").mkdir()
    for path in (*(ROOT / "python/tcc").iterdir(), ROOT / "frontend", ROOT / "relay_ir", ROOT / "codegen"):
        (package / path.name).symlink_to(path)
    settings = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", IN_ORDER], env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    order = result.stdout.split()
    assert order.index("tcc.relay_ir.graph") < order.index("tcc.codegen.target") < order.index("tcc.compiler")
