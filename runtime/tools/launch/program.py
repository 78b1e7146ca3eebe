"""Read the command line of `runtime run`, and run its program as Python would."""

import os
import runpy
import sys
from dataclasses import dataclass
from importlib.util import find_spec

from planner import Plan
from planner.backend import Compiled, load, printable
from runtime.tools.launch.frameworks import patch_frameworks
from runtime.tools.launch.trainers import Launcher

_USAGE = "Write: runtime run SPEC SCRIPT ARGUMENT..., with -m MODULE in place of SCRIPT, or --cp N in place of SPEC."


@dataclass(frozen=True)
class Program:
    plan: Plan
    name: str
    is_module: bool
    arguments: list[str]

    @classmethod
    def read(cls, words: list[str]) -> "Program":
        """All that follows the script or the module is the program's own."""
        words = list(words)
        overrides: list[str] = []
        named: list[str] = []
        has_cp = is_module = False
        while words and not is_module and not _is_complete(named, has_cp=has_cp):
            option, equals, value = words[0].partition("=")
            word = words.pop(0)
            if not word.startswith("-"):
                named.append(word)
                continue
            if option not in ("--set", "--cp", "-m"):
                raise ValueError(
                    printable(f"{option} is no option of runtime run, and no program precedes it. {_USAGE}")
                )
            if not (equals or words):
                raise ValueError(f"{option} needs a value. {_USAGE}")
            value = value if equals else words.pop(0)
            if option == "-m":
                named.append(value)
            else:
                overrides.append(value if option == "--set" else f"topology.cp={value}")
            has_cp, is_module = has_cp or option == "--cp", option == "-m"
        if len(named) < (1 if has_cp else 2):
            raise ValueError(f"A spec or a program is missing. {_USAGE}")
        *spec, name = named
        if not (find_spec(name.partition(".")[0]) if is_module and name[:1].isidentifier() else os.path.exists(name)):
            raise ValueError(printable(f"There is no {'module' if is_module else 'script'} {name}. {_USAGE}"))
        return cls(Plan(Compiled.of(*load(spec[0] if spec else {}, overrides))), name, is_module, words)

    def run(self) -> None:
        launcher = Launcher(self.plan)
        launcher.install()
        sys.argv = [self.name, *patch_frameworks(launcher, self.name, self.arguments)]
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(self.name))
            runpy.run_path(self.name, run_name="__main__")
        if not launcher.has_wrapped():
            print(printable(f"seqplan: {self.name} used no trainer, so the plan had no effect."), file=sys.stderr)


def _is_complete(named: list[str], *, has_cp: bool) -> bool:
    """With --cp, a spec may be left out, and is told from a script by its ending."""
    return len(named) == 2 or (has_cp and len(named) == 1 and not named[0].lower().endswith((".yaml", ".yml", ".json")))
