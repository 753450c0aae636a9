from graphlib import TopologicalSorter

import grimp


def test_no_module_is_in_an_import_cycle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph("tf_equivariant", cache_dir=None)
    imported = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "tf_equivariant.data.resizing" in imported["tf_equivariant.data.images"]
    TopologicalSorter(imported).prepare()  # This raises an error that lists the cycle.
