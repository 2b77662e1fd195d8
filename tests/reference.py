"""`python -m tests.reference` writes docs/reference.md from the code's signatures and summary lines."""

import importlib
import inspect
from pathlib import Path

MODULES = ["lookback", "lookback.errors"] + [
    f"lookback.interop.{name}" for name in ("torch", "sb3", "minari", "lerobot", "rllib", "omnisafe", "ray")
]
HEAD = """# Reference

You know the name, and want its arguments. These are all the public names; `help(name)` says more of each.
"""
ATTRIBUTES = "Attributes: {}.\n"


def summary(value):
    return " ".join(inspect.getdoc(value).split("\n\n")[0].split()).replace("|", r"\|")


def call(name, function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return name + text.replace("<class 'numpy.float32'>", "np.float32")


def members(cls):
    """Those that the package defines, by name."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lookback")]
    return sorted({name for base in ours for name in vars(base) if name[0] != "_"})


def class_lines(name, cls):
    is_error = issubclass(cls, Exception)
    lines = [f"### {name}\n", *([] if is_error else [f"`{call(name, cls.__init__)}`\n"]), f"{summary(cls)}\n"]
    rows, attributes = [], []
    for member in members(cls):
        value = inspect.getattr_static(cls, member)
        if isinstance(value, property):
            rows.append(f"| `{member}` | {summary(value)} |")
        elif callable(getattr(cls, member)):
            rows.append(f"| `{call(member, getattr(cls, member))}` | {summary(getattr(cls, member))} |")
        else:
            attributes.append(f"`{member}`")
    lines += [ATTRIBUTES.format(", ".join(attributes))] if attributes and name != "Hindsight" else []
    return lines + (["| member | |", "|---|---|", *rows, ""] if rows else [])


def page():
    lines = [HEAD]
    for module in map(importlib.import_module, MODULES):
        names = sorted({*module.__all__, *getattr(module, "_LATER", ())} - {"__version__"})
        values = {name: getattr(module, name) for name in names}
        functions = [f"| `{call(name, v)}` | {summary(v)} |" for name, v in values.items() if inspect.isfunction(v)]
        lines += [f"## {module.__name__}\n", *(["| function | |", "|---|---|", *functions, ""] if functions else [])]
        lines += [line for name, value in values.items() if inspect.isclass(value) for line in class_lines(name, value)]
    return "\n".join(lines).rstrip() + "\n"


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/reference.md").write_text(page())
