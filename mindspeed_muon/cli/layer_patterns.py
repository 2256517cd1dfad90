"""Megatron's list expressions, such as `--moe-layer-freq ([0]*3+[1]*58)`, read without `eval`."""

import ast
import operator
from typing import Any

_OPERATORS: dict[type, Any] = {ast.Add: operator.add, ast.Mult: operator.mul, ast.Pow: operator.pow}


class TooLong(Exception):
    pass


def evaluate(text: str, most: int) -> Any:
    """None if it is no such expression. It raises before it would repeat a list to more than `most` entries."""
    try:
        return _value(ast.parse(text.strip(), mode="eval").body, most)
    except (RecursionError, MemoryError):  # how Python's parser refuses thousands of terms
        raise TooLong from None
    except (SyntaxError, TypeError, ValueError, KeyError):
        return None


def _value(node: ast.expr, most: int) -> Any:
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node)
    left, right = _value(node.left, most), _value(node.right, most)
    if not isinstance(node.op, ast.Add) and _size(left) * _size(right) > most:
        raise TooLong
    return _OPERATORS[type(node.op)](left, right)


def _size(value: Any) -> int:
    return abs(value) if isinstance(value, int) else len(value)
