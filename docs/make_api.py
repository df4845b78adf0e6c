"""Write api.md from the package's source: `make docs`.

It parses the source and imports nothing, so the page depends on no version of Python, of JAX or of an extra.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = [
    "jaxunlearn",
    *(f"jaxunlearn.{name}" for name in ("linear", "pretrained", "deep", "sisa", "federated", "federated.flower")),
    *(f"jaxunlearn.{name}" for name in ("lm", "audit")),
    *(f"jaxunlearn.{name}" for name in ("store", "objectives", "curvature", "training", "nets", "datasets")),
]
# Fields that the package's own files share. What the manual shows is promised, so it leaves them out.
INTERNAL = {
    "Request": {"terms"},
    "Model": {"credit"},
    "Ensemble": {"lineage"},
    "FederatedModel": {"record", "unrounded"},
    "LanguageModel": {"documents", "generation"},
    "LinearModel": {"counts", "inverse", "issued", "labels", "origin"},
}
OPENING = """# API reference

<!-- Written by `make docs` from the docstrings. Edit those, not this page. -->

Every public name, with `import jaxunlearn as ju`; anything else may change. Flower's classes need
`from jaxunlearn.federated import flower`. Each unlearning method also has the three members of
[`ju.Method`](#jumethod)."""
PROTOCOL = ("needs", "check", "apply")
WIDTH = 110


class Definition(NamedTuple):
    module: str
    node: ast.FunctionDef | ast.ClassDef


@cache
def parsed(module: str) -> ast.Module:
    """A package whose names load on first use has them in a stub, which is read as if it were part of it."""
    path = ROOT.joinpath(*module.split("."))
    files = sorted(path.glob("__init__.py*")) if path.is_dir() else [path.with_suffix(".py")]
    return ast.parse("".join(file.read_text(encoding="utf-8") for file in files))


def find(module: str, name: str) -> Definition | None:
    """The function or class that `name` means in `module`, or None if it is not one of ours."""
    # The last definition, since overloads come before it.
    for node in reversed(parsed(module).body):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return Definition(module, node)
    for node in ast.walk(parsed(module)):
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            home = resolve_name("." * node.level + (node.module or ""), module)
            if home != module and home.startswith("jaxunlearn"):
                return find(home, name)
    return None


def public(package: str) -> dict[str, Definition]:
    """By the name that a user types. Subpackages are left out."""
    body = parsed(package).body
    names = sorted(alias.name for node in body if getattr(node, "level", 0) for alias in node.names)
    names = names or ast.literal_eval(next(node.value for node in body if ast.unparse(node).startswith("__all__ = ")))
    found = {f"{short(package)}.{name}": find(package, name) for name in names}
    return {name: definition for name, definition in found.items() if definition}


def short(package: str) -> str:
    return package.replace("jaxunlearn", "ju")


def bases(definition: Definition) -> list[Definition]:
    names = [ast.unparse(base).partition("[")[0] for base in getattr(definition.node, "bases", [])]
    return [found for name in names if (found := find(definition.module, name))]


def lineage(definition: Definition) -> list[Definition]:
    """A class after all its ancestors."""
    return [ancestor for base in bases(definition) for ancestor in lineage(base)] + [definition]


def returned(definition: Definition) -> Definition | None:
    """The class of ours that a function gives back."""
    annotation = getattr(definition.node, "returns", None)
    return annotation and find(definition.module, source(annotation, annotation=True))


def parameter(name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    text = name if annotation is None else f"{name}: {source(annotation, annotation=True)}"
    return text if default is None else f"{text} = {source(default)}"


def source(node: ast.expr, *, annotation: bool = False) -> str:
    quoted = annotation and isinstance(node, ast.Constant) and isinstance(node.value, str)
    return node.value if quoted else ast.unparse(node).replace("'", '"')


def parameters(function: ast.FunctionDef) -> list[str]:
    given = function.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    texts = [parameter(each.arg, each.annotation, value) for each, value in zip(positional, defaults, strict=True)]
    if given.vararg or given.kwonlyargs:
        texts.append(parameter(f"*{given.vararg.arg}", given.vararg.annotation, None) if given.vararg else "*")
    keywords = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    texts += [parameter(each.arg, each.annotation, value) for each, value in keywords]
    texts += [parameter(f"**{given.kwarg.arg}", given.kwarg.annotation, None)] if given.kwarg else []
    return [text for text in texts if text not in ("self", "cls")]


def constructor(definition: Definition) -> list[str]:
    """The parameters of `__init__`, or else the public fields in the order that a dataclass takes them."""
    classes = [each.node for each in lineage(definition)]
    written = [node for each in classes for node in each.body if getattr(node, "name", "") == "__init__"]
    if written:
        return parameters(written[-1])
    fields = {}
    for each in classes:
        keyword = any("kw_only=True" in ast.unparse(decorator) for decorator in each.decorator_list)
        for node in (node for node in each.body if isinstance(node, ast.AnnAssign)):
            name, annotation, default = ast.unparse(node.target), ast.unparse(node.annotation), node.value
            keyword |= annotation.endswith("KW_ONLY")
            if isinstance(default, ast.Call) and ast.unparse(default.func).endswith("field"):
                options = {option.arg: option.value for option in default.keywords}
                factory = options.get("default_factory")
                default = ast.Call(factory, [], []) if factory else options.get("default")
            hidden = name.startswith("_") or name in INTERNAL.get(each.name, ())
            if not hidden and not annotation.startswith("ClassVar"):
                fields[name] = keyword, parameter(name, node.annotation, default)
    keywords = [text for keyword, text in fields.values() if keyword]
    return [text for keyword, text in fields.values() if not keyword] + (["*", *keywords] if keywords else [])


def signature(name: str, arguments: list[str], returns: ast.expr | None = None) -> str:
    end = "" if returns is None else f" -> {source(returns, annotation=True)}"
    line = f"{name}({', '.join(arguments)}){end}"
    if len(line) > WIDTH:
        line = "\n".join([f"{name}(", *(f"    {argument}," for argument in arguments), f"){end}"])
    return f"```text\n{line}\n```"


def escaped(text: str) -> str:
    """Outside code spans, the signs of an equation are not Markdown."""
    return re.sub(r"(`[^`]*`)|([*<\[])", lambda found: found[1] or f"\\{found[2]}", text)


def prose(node: ast.Module | ast.FunctionDef | ast.ClassDef) -> Iterator[str]:
    """A docstring's paragraphs, with sections such as "Args:" as lists and other indented text as it is."""
    for paragraph in filter(None, (ast.get_docstring(node) or "").split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if re.fullmatch(r"(Args|Attributes|Returns|Raises):", title):
            items = [" ".join(item.split()) for item in re.split(r"\n(?=    \S)", body)]
            named = [re.sub(r"^(\*{0,2}\w+(?:, \w+)*): ", r"`\1`: ", item) for item in items]
            yield from (title, "\n".join(f"- {escaped(item)}" for item in named))
        elif paragraph.startswith(("    ", ">>>")) or body.startswith("    "):
            yield f"```text\n{paragraph}\n```"
        else:
            yield escaped(paragraph)


def members(owner: str, node: ast.ClassDef) -> Iterator[str]:
    """Properties, then methods. Those of the `Method` protocol appear only where a class documents them."""
    properties, methods = [], []
    for name, member in {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}.items():
        if name.startswith("_") or (name in PROTOCOL and not ast.get_docstring(member)):
            continue
        if any(ast.unparse(decorator).endswith("property") for decorator in member.decorator_list):
            summary = " ".join(" ".join(prose(member)).split())
            properties.append(f"- `{parameter(name, member.returns, None)}`. {summary}".removesuffix(". "))
        else:
            methods += [signature(f"{owner}.{name}", parameters(member), member.returns), *prose(member)]
    if properties:
        yield from ("Properties:", "\n".join(properties))
    yield from methods


def entry(name: str, definition: Definition, titles: dict[Definition, str]) -> Iterator[str]:
    node = definition.node
    yield f"### {name}"
    if isinstance(node, ast.FunctionDef):
        yield signature(node.name, parameters(node), node.returns)
    elif name.startswith("ju.") and (arguments := constructor(definition)):
        yield signature(node.name, arguments)
    yield from prose(node)
    yield from (f"Extends {link(titles[base])}." for base in bases(definition))
    if isinstance(node, ast.ClassDef):
        yield from members(node.name, node)


def link(title: str) -> str:
    anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
    return f"[`{title}`](#{anchor})"


def page() -> str:
    surface = {package: public(package) for package in PACKAGES}
    titles = {definition: name for names in surface.values() for name, definition in names.items()}
    parts = [OPENING, "\n".join(f"- {link(short(package))}" for package in PACKAGES)]
    for package, names in surface.items():
        # A private base class is shown too, since it documents the settings that its heirs share.
        ancestors = [each for definition in names.values() for each in lineage(definition) if each not in titles]
        shared = {f"{each.node.name} (a private base)": each for each in ancestors}
        # So is a result's class: its attributes are public, though its name is not.
        results = [each for each in map(returned, names.values()) if each and each not in titles]
        shared |= {f"{each.node.name} (a result)": each for each in results}
        titles |= {definition: name for name, definition in shared.items()}
        parts += [f"## {short(package)}", *prose(parsed(package)), ", ".join(map(link, names))]
        parts += [part for name, definition in (names | shared).items() for part in entry(name, definition, titles)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(page(), encoding="utf-8", newline="\n")
