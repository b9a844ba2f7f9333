"""Make small mistakes in a function, one at a time: a forgotten step or rule, a comparison, an operator, a constant."""

import ast
import inspect
import textwrap
from types import CodeType

SWAPS = {ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.In: ast.NotIn, ast.NotIn: ast.In, ast.Is: ast.IsNot}
SWAPS |= {ast.IsNot: ast.Is, ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
SWAPS |= {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.And: ast.Or, ast.Or: ast.And, ast.USub: ast.UAdd}


def mistakes(function):
    """Yield the description of each mistake, while the function has it."""
    original = function.__code__
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    [definition] = tree.body
    definition.body = definition.body[bool(ast.get_docstring(definition)) :]
    definition.returns = None
    for argument in definition.args.args:
        argument.annotation = None
    for owner, field, position, node in list(places(definition)):
        for wrong in variants(node):
            put(owner, field, position, wrong)
            module = compile(ast.fix_missing_locations(tree), original.co_filename, "exec")
            function.__code__ = next(each for each in module.co_consts if isinstance(each, CodeType))
            before, after = (ast.unparse(each).splitlines()[0][:50] for each in (node, wrong))
            yield f"{function.__name__}: `{before}` as `{after}`"
        put(owner, field, position, node)
    function.__code__ = original


def places(definition):
    for owner in ast.walk(definition):
        for field, value in ast.iter_fields(owner):
            for position, node in enumerate(value) if isinstance(value, list) else [(None, value)]:
                if isinstance(node, ast.AST) and not isinstance(owner, ast.arguments):
                    yield owner, field, position, node


def put(owner, field, position, node):
    if position is None:
        setattr(owner, field, node)
    else:
        getattr(owner, field)[position] = node


def variants(node):
    match node:
        case ast.Expr() | ast.Assign(targets=[ast.Attribute() | ast.Subscript()]) | ast.Delete():
            yield ast.Pass()
        case ast.If(test, body, orelse):
            yield ast.If(ast.Constant(False), body, orelse)
            yield ast.If(ast.UnaryOp(ast.Not(), test), body, orelse)
        case ast.Compare(left, [op], right) if type(op) in SWAPS:
            yield ast.Compare(left, [SWAPS[type(op)]()], right)
        case ast.BinOp(left, op, right) if type(op) in SWAPS:
            yield ast.BinOp(left, SWAPS[type(op)](), right)
        case ast.BoolOp(op, values):
            yield ast.BoolOp(SWAPS[type(op)](), values)
        case ast.UnaryOp(op, operand) if type(op) in SWAPS:
            yield ast.UnaryOp(SWAPS[type(op)](), operand)
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield ast.Constant(value + 1)
        case ast.Constant(str(value)):
            yield ast.Constant(value + "s")
