"""papermill only warns of a parameter that a notebook lacks, and the run then succeeds with the default."""

import ast
from itertools import pairwise

from IPython import get_ipython
from IPython.core.inputtransformer2 import TransformerManager

from fsslab.errors import require_choice


def check_parameters() -> None:
    """Fail if the cell that papermill injected sets a name that the ``parameters`` cell before it does not."""
    for declared, injected in pairwise(get_ipython().user_ns["In"]):
        if injected.startswith("# Parameters\n"):
            for name in list_assigned_names(injected):
                require_choice("parameter", name, list_assigned_names(declared))


def list_assigned_names(source: str) -> list[str]:
    """Return the names that the notebook cell ``source`` assigns or annotates. It may contain IPython magics."""
    nodes = ast.walk(ast.parse(TransformerManager().transform_cell(source)))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
