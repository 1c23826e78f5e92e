"""The commands that train and evaluate. Each imports torch only once its files have been checked."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter

from conftuner_trl.bundled import bundled, find_bundled, purpose_of, run_script
from conftuner_trl.cli.keys import describe_keys
from conftuner_trl.cli.options import (
    add_saved_recipe,
)


def run_arguments(parser: ArgumentParser) -> None:
    parser.usage = "conftuner run (RECIPE | --config FILE) [--key value ...]"
    parser.epilog = f"RECIPE is a YAML file, or a bundled recipe's name.\n\n{describe_keys()}"
    parser.formatter_class, parser.allow_abbrev = RawDescriptionHelpFormatter, False
    parser.set_defaults(recipe_keys=[])


def run(args: Namespace) -> None:
    from conftuner_trl.run.recipe_file import check_files, read_command_line

    name, settings = read_command_line(args.recipe_keys)
    check_files(settings)

    from conftuner_trl.run.recipe import recipe_of

    run_script(recipe_of(settings, name))


def evaluate_arguments(parser: ArgumentParser) -> None:
    add_saved_recipe(parser)


def evaluate(args: Namespace) -> None:
    from conftuner_trl.run.saved_recipe import load_saved

    run_script(load_saved(args.model, args.recipe_keys, "evaluation"))


def recipes_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?")


def recipes(args: Namespace) -> None:
    _print_bundled("recipes", args.name)


def configs_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?")


def configs(args: Namespace) -> None:
    _print_bundled("accelerate_configs", args.name)


def _print_bundled(folder: str, name: str | None) -> None:
    listing = (f"{known:<22}{purpose_of(path)}".rstrip() for known, path in bundled(folder).items())
    print(find_bundled(folder, name).read_text(encoding="utf-8").rstrip() if name else "\n".join(listing))
