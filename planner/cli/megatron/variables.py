"""The variables of a script. One that is set under a condition is in doubt once that branch has ended."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import replace

from planner.cli.megatron.shell_tokens import Token, Value, joined, unresolved_in

_LARGEST = 1 << 63
_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    # The shell rounds towards 0.
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    ast.Pow: lambda a, b: int(a**b) if 0 <= b < 64 else _LARGEST,
    ast.LShift: lambda a, b: a << b if b < 64 else _LARGEST,
}


class Variables:
    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        # For each open branch, what the variables that it has set held before.
        self._branches: list[dict[str, Value]] = []

    def set(self, name: str, value: Value) -> None:
        if self._branches:
            self._branches[-1].setdefault(name, self.values.get(name, []))
        self.values[name] = value

    def open_branch(self) -> None:
        self._branches.append({})

    def close_branch(self) -> int:
        """What the branch kept of a value stays certain. It returns how many pieces it had to look at."""
        work = 0
        for name, before in (self._branches.pop() if self._branches else {}).items():
            after, unresolved = self.values[name], f"The script sets {name} under a condition or in a function"
            self.values[name], work = before, work + len(before) + len(after)
            if joined(before) != joined(after):
                old, new = set(before), set(after)
                lost = [
                    replace(piece, unresolved=piece.unresolved or unresolved) for piece in before if piece not in new
                ]
                now = [
                    piece if piece in old else replace(piece, unresolved=piece.unresolved or unresolved)
                    for piece in after
                ]
                self.set(name, [*lost, Token(" ", 0), *now] if lost else now)
        return work

    def calculate(self, expression: Value, line: int) -> Token:
        """The value of $((expression))."""
        text = joined(expression).strip()
        try:
            if unresolved := unresolved_in(expression):
                raise LookupError(unresolved)
            return Token(str(self._number(text, depth=0)), line)
        except LookupError as error:
            unresolved = str(error)
        except (SyntaxError, ValueError, ZeroDivisionError):
            unresolved = "Its arithmetic is more than whole numbers with + - * / % ** and <<"
        return Token("$((...))", line, unresolved)

    def _number(self, text: str, *, depth: int) -> int:
        if len(text) > 160 or depth > 1 or not all(c.isascii() and (c.isalnum() or c in "_+-*/%<() \t") for c in text):
            raise ValueError
        # Python would warn about a number that runs into a keyword, as in `1if`.
        if re.search(r"\b(?!0[xX][\da-fA-F]+\b)\d+[A-Za-z_]", text):
            raise ValueError
        return self._evaluate(ast.parse(text.strip(), mode="eval").body, depth)

    def _evaluate(self, node: ast.expr, depth: int) -> int:
        match node:
            case ast.Constant(value=int(result)):
                pass
            case ast.Name(id=name):
                if unresolved := unresolved_in(self.values[name]) if name in self.values else unset(name):
                    raise LookupError(unresolved)
                result = self._number(joined(self.values[name]), depth=depth + 1)
            case ast.UnaryOp(op=ast.USub()):
                result = -self._evaluate(node.operand, depth)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                result = _OPERATORS[type(node.op)](self._evaluate(node.left, depth), self._evaluate(node.right, depth))
            case _:
                raise ValueError
        if abs(result) >= _LARGEST:
            raise ValueError
        return result


def unset(name: str) -> str:
    return f"The script does not set ${name}"
