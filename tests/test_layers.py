import ast

from making import ROOT

ORDER = [
    "storage",
    "format",
    "sources",
    "transforms",
    "models",
    "pipeline",
    "job",
    "dataset",
    "training",
    "tpu",
    "cli",
]


def test_imports_point_up_the_architectures_list_only():
    upward = set()
    for rank, package in enumerate(ORDER):
        for path in (ROOT / "jaxenc" / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                parts = (node.module or "").split(".") if isinstance(node, ast.ImportFrom) else []
                if parts[:1] == ["jaxenc"] and set(parts[1:2]) & set(ORDER[rank + 1 :]):
                    upward.add((str(path.relative_to(ROOT)), node.module))
    assert upward == set()
