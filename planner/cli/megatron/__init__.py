"""From the flags of a MindSpeed or Megatron launch to a spec."""

from collections.abc import Sequence

import yaml

from planner.cli.megatron.flags import Flags
from planner.cli.megatron.shell import read_script
from planner.cli.megatron.shell_tokens import Token, split_words
from planner.cli.megatron.translate import translate
from planner.errors import SpecError, printable
from planner.spec.load import load


def import_spec(script: str | None, name: str, arguments: Sequence[str] = ()) -> tuple[str, list[str]]:
    """The spec as YAML, and a line for all that was not carried over. The arguments override the script's flags."""
    commands, loose = ([], []) if script is None else read_script(script, name)
    flags = Flags(name, commands, loose, split_words([Token(" ".join(arguments), 0)]))
    data, remarks = translate(flags)
    try:
        load(data)
    except SpecError as error:
        lines = (f"{printable(name)}: In the spec that these flags give, {line}" for line in str(error).splitlines())
        raise SpecError("\n".join(lines)) from None
    left = [printable(line) for line in flags.left_behind()]
    comments = [f"Imported from {printable(name)}.", *map(printable, remarks), *left]
    return "".join(f"# {line}\n" for line in comments) + "\n" + yaml.safe_dump(data, sort_keys=False), left
