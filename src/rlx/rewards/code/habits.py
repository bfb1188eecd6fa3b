"""What models take for granted: LeetCode's imports, and a closing run of their own unit tests."""

import ast
from types import CodeType

from rlx.rewards.code.extraction import compile_source, parse

# Among the built-ins, so that `pow` keeps its meaning and no test takes `gcd` for the program's own.
ASSUMED_IMPORTS = compile_source("""
def __assumed__():
    import builtins, sys
    names, starred = {}, ["typing", "collections", "itertools", "functools", "heapq", "bisect", "math"]
    for module in map(__import__, starred):
        public = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
        names |= {name: getattr(module, name) for name in public}
    modules = {name: __import__(name) for name in [*starred, "operator", "random", "re", "string", "sys"]}
    return names | modules | vars(builtins)
__builtins__ = __assumed__()
""")


def method_as_function(name: str) -> CodeType:
    """Tests given as calls name a function, which may be a method of `Solution`."""
    return compile_source(
        f"if {name!r} not in globals() and 'Solution' in globals():\n"
        f"    {name} = lambda *arguments: Solution().{name}(*arguments)"
    )


def without_own_tests(source: str) -> CodeType:
    """Compiled without `unittest.main()`, which would end the program whatever its tests find."""
    if "unittest" not in source:
        return compile_source(source)
    module, runners = ast.Module(parse(source), []), {"unittest.main"}
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            runners |= {f"{each.asname}.main" for each in node.names if each.name == "unittest"}
        elif isinstance(node, ast.ImportFrom) and node.module == "unittest":
            runners |= {each.asname or "main" for each in node.names if each.name == "main"}
    for statement in [node for node in ast.walk(module) if isinstance(node, ast.Expr)]:
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        if any(ast.unparse(call.func) in runners for call in calls):
            statement.value = ast.copy_location(ast.Constant(None), statement)
    return compile_source(module)
