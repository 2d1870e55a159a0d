"""Migration of a custom method's source from the names of release 0.1.0 to the current names.

A model file embeds its method's source, which its user cannot edit, so `read_model` migrates it. The migration is
static and executes none of the code. It does not follow names in strings, as in `getattr(self, "stream")`.
"""

import ast
from collections.abc import Iterable, Mapping

from trainables.code_analysis.name_analysis import get_alias_name, get_last_name, list_bound_names

# The new name of each moved submodule and renamed definition, by the name of its module in release 0.1.0.
RENAMED_GLOBALS = {
    "trainables": {"backbones": "models.backbones", "gan": "models.gan", "streams": "runtime.rng"},
    "trainables.feed": {"Generated": "GeneratedView"},
    "trainables.gan": {"GAN_BATCH": "GAN_BATCH_SIZE", "LATENT": "LATENT_SIZE"},
    "trainables.losses": {
        "contrastive": "compute_contrastive_loss",
        "entropy": "compute_entropy",
        "entropy_separation": "compute_entropy_separation_loss",
        "generator_agreement": "compute_generator_agreement_loss",
        "generator_entropy": "compute_generator_entropy_loss",
        "neighbourhood_clustering": "compute_neighborhood_clustering_loss",
        "one_vs_all": "compute_one_vs_all_loss",
        "open_set_entropy": "compute_open_set_entropy_loss",
        "rejection": "compute_rejection_loss",
        "training_entropy": "compute_training_entropy",
    },
    "trainables.methods.adversarial": {
        "BOTTLENECK": "BOTTLENECK_WIDTH",
        "domain_loss": "compute_domain_loss",
        "perceptron": "build_mlp",
    },
    "trainables.streams": {"stream": "create_rng", "torch_stream": "fork_torch_rng"},
}
# The renamed attributes of the built-in methods and of their `Settings`.
RENAMED_ATTRIBUTES = {
    "stream": "fork_rng",
    "all_logits": "compute_all_logits",
    "discriminate": "compute_domain_logits",
    "generator_terms": "compute_generator_terms",
    "narrowed": "compute_bottleneck_features",
    "verdicts": "compute_ova_probabilities",
    "_uncertainty": "_compute_uncertainty",
    "for_classes": "resolve_defaults",
    "fine_tunes": "is_fine_tuning",
    "starts_trained": "has_pretrained_weights",
    "unused": "get_unused_names",
}
# The renamed parameters of the functions and classes that a method imports from `trainables`.
RENAMED_PARAMETERS = {
    "among": "indices",
    "latent": "latent_size",
    "make": "generator",
    "outputs": "output_width",
    "verdicts": "probabilities",
}


def migrate_sources(sources: Mapping[str, str]) -> dict[str, str]:
    trees = {key: ast.parse(text) for key, text in sources.items()}
    # An attribute that the code assigns is the user's, and its name may be the key of a tensor or of a setting.
    assigned_names = _list_assigned_attributes(trees.values())
    attributes = {old: new for old, new in RENAMED_ATTRIBUTES.items() if old not in assigned_names}
    return {key: ast.unparse(_Migrator(tree, attributes).visit(tree)) for key, tree in trees.items()}


def _list_assigned_attributes(trees: Iterable[ast.Module]) -> set[str]:
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Store()):
                names.add(name)
            case ast.Call(func=ast.Attribute(attr=function_name), args=[ast.Constant(value=str(name)), *_]):
                if function_name.startswith("register_") or function_name == "add_module":
                    names.add(name)
            case ast.ClassDef(body=body):
                assignments = [statement for statement in body if isinstance(statement, ast.Assign | ast.AnnAssign)]
                names.update(*map(list_bound_names, assignments))
    return names


def _migrate_dotted_name(dotted_name: str) -> str:
    module, _, name = dotted_name.rpartition(".")
    if not module:
        return name
    return f"{_migrate_dotted_name(module)}.{RENAMED_GLOBALS.get(module, {}).get(name, name)}"


class _Migrator(ast.NodeTransformer):
    """Migrates one module. An import still binds its old name, so no variable has to be renamed."""

    def __init__(self, tree: ast.Module, attributes: Mapping[str, str]) -> None:
        self._attributes = attributes
        self._imports: dict[str, str] = {}  # the old dotted name of each imported variable
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._imports[get_alias_name(alias)] = alias.name if alias.asname else get_alias_name(alias)
            elif isinstance(node, ast.ImportFrom):
                module = "." * node.level + (node.module or "")
                self._imports |= {get_alias_name(alias): f"{module}.{alias.name}" for alias in node.names}

    def visit_Import(self, node: ast.Import) -> ast.Import:
        return ast.Import([ast.alias(_migrate_dotted_name(alias.name), alias.asname) for alias in node.names])

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.ImportFrom]:
        if node.level or not node.module or node.module.partition(".")[0] != "trainables":
            return [node]
        aliases = list(node.names)
        if aliases[0].name == "*":
            aliases += [ast.alias(name) for name in RENAMED_GLOBALS.get(node.module, {})]
        statements = []
        for alias in aliases:
            module, _, name = _migrate_dotted_name(f"{node.module}.{alias.name}").rpartition(".")
            bound_name = alias.asname or alias.name
            statements.append(ast.ImportFrom(module, [ast.alias(name, None if name == bound_name else bound_name)], 0))
        return statements

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        receiver = self._resolve_import(node.value)
        # An imported name in lower case is taken to be a module, as in `torch.cuda.stream`, and not a method's class.
        is_module = receiver is not None and get_last_name(node.value).islower()
        if receiver in RENAMED_GLOBALS:
            node.attr = RENAMED_GLOBALS[receiver].get(node.attr, node.attr)
        elif not is_module:
            node.attr = self._attributes.get(node.attr, node.attr)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (self._resolve_import(node.func) or "").startswith("trainables."):
            for keyword in node.keywords:
                keyword.arg = RENAMED_PARAMETERS.get(keyword.arg or "", keyword.arg)
        return self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef):
                statement.name = self._attributes.get(statement.name, statement.name)
        return self.generic_visit(node)

    def _resolve_import(self, node: ast.expr) -> str | None:
        """Return the old dotted name of an imported variable or of its attribute, and None for any other expression."""
        if isinstance(node, ast.Attribute):
            parent = self._resolve_import(node.value)
            return parent and f"{parent}.{node.attr}"
        return self._imports.get(node.id) if isinstance(node, ast.Name) else None
