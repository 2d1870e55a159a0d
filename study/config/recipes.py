"""Lists and reads the recipes, which are the built-in study files in `builtin/`."""

from pathlib import Path

from trainables.errors import InputError, format_suggestion


def list_recipe_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent / "builtin").glob("*.yaml"))}


def list_published_paths() -> dict[str, Path]:
    """Return the CSV files of the papers' published scores, by the name of the recipe that reproduces each table."""
    return {path.stem: path for path in (Path(__file__).parent / "builtin").glob("*.csv")}


def read_recipe(name: str) -> str:
    paths = list_recipe_paths()
    if name not in paths:
        raise InputError(f"there is no recipe {name}{format_suggestion(name, paths)}")
    return paths[name].read_text("utf-8")


def read_recipe_descriptions() -> dict[str, str]:
    """Return each recipe's description, which is the comment on its first line."""
    return {name: read_recipe(name).splitlines()[0].removeprefix("# ") for name in list_recipe_paths()}
