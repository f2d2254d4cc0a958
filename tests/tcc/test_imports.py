"""What import-linter's layers cannot say: no modules import each other in a circle, even inside functions."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("tcc", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # or else it raises, and names a circle
    assert order.index("tcc.relay_ir.graph") < order.index("tcc.codegen.target") < order.index("tcc.compiler")
