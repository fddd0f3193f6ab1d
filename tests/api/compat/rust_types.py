# SPDX-License-Identifier: GPL-2.0
"""Turns the types of rustdoc's JSON back into Rust. What it does not know is an error."""

import re
from typing import Any

Json = Any

# What stands in for a type parameter with that bound, so that generic code is linked too.
EXAMPLES = {"Object": "Queue", "Destroy": "Queue", "Registered": "Region", "ClientOps": "()",
            "Request": "SendWr<Buffer>"}


def tagged(value: Json) -> tuple[str, Json]:
    (tag, inner), = value.items()
    return tag, inner


def listed(parts: list[str], brackets: str) -> str:
    return brackets[0] + ", ".join(parts) + brackets[1] if parts else ""


def example_for(bounds: list[str]) -> str:
    first = bounds[0] if bounds else ""
    for pattern, example in (r"Fn\w*(\(.*)", r"fn\1"), (r"Into<(.*)>", r"\1"), (
            r"IntoIterator<Item = (.*)>", r"[\1; 1]"):
        if found := re.fullmatch(pattern, first):
            return found.expand(example)
    return EXAMPLES.get(first, "Buffer")


class Scope:
    """The generic parameters around an item. Each `impl Trait` argument becomes one more."""

    def __init__(self, *all_generics: Json) -> None:
        self.own = "Self"
        self.in_result = False
        self.lifetimes: list[str] = []
        self.parameters: dict[str, list[str]] = {}
        for generics in all_generics:
            self.add(generics)

    def add(self, generics: Json) -> None:
        for parameter in generics["params"]:
            tag, inner = tagged(parameter["kind"])
            if tag == "lifetime":
                self.lifetimes.append(parameter["name"])
            elif not inner["is_synthetic"]:
                self.parameters[parameter["name"]] = self.bounds(inner["bounds"])
        for clause in generics["where_predicates"]:
            bound = clause["bound_predicate"]
            self.parameters[bound["type"]["generic"]] += self.bounds(bound["bounds"])

    def set_own(self, own: str) -> None:
        if "'_" in own:
            self.lifetimes.insert(0, "'a")
        self.own = own.replace("'_", "'a")

    def declarations(self) -> list[str]:
        return self.lifetimes + [f"{name}: {' + '.join(bounds)}" if bounds else name
                                 for name, bounds in self.parameters.items()]

    def examples(self) -> list[str]:
        return [self.by_example(name) for name in self.parameters]

    def by_example(self, text: str) -> str:
        # An example may name the parameters before its own.
        for name, bounds in reversed(self.parameters.items()):
            text = re.sub(rf"\b{name}\b", example_for(bounds), text)
        return re.sub(r"'\w+", "'static", text)

    def bounds(self, bounds: Json) -> list[str]:
        return [bound.get("outlives") or self.path(bound["trait_bound"]["trait"])
                for bound in bounds]

    def path(self, path: Json, more: tuple[str, ...] = ()) -> str:
        name: str = path["name"].rpartition("::")[2]
        if not path["args"]:
            return name + listed(list(more), "<>")
        tag, args = tagged(path["args"])
        if tag == "parenthesized":
            inputs = ", ".join(map(self.type, args["inputs"]))
            return f"{name}({inputs}){self.returns(args['output'])}"
        parts = [arg.get("lifetime") or self.type(arg["type"]) for arg in args["args"]]
        parts += [f"{tie['name']} = {self.type(tie['binding']['equality']['type'])}"
                  for tie in args["constraints"]]
        return name + listed(parts + list(more), "<>")

    def returns(self, output: Json) -> str:
        outer, self.in_result = self.in_result, True
        text = f" -> {self.type(output)}" if output else ""
        self.in_result = outer
        return text

    def type(self, value: Json) -> str:
        match tagged(value):
            case "generic", "Self":
                return self.own
            case "generic" | "primitive", name:
                return str(name)
            case "resolved_path", path:
                return self.path(path)
            case "qualified_path", path:
                # rustdoc names no trait for the short form, T::Name.
                own, trait = self.type(path["self_type"]), self.path(path["trait"])
                return f"<{own} as {trait or self.parameters[own][0]}>::{path['name']}"
            case "borrowed_ref", to:
                lifetime = f"{to['lifetime']} " if to["lifetime"] else ""
                return f"&{lifetime}{'mut ' * to['is_mutable']}{self.type(to['type'])}"
            case "raw_pointer", to:
                return f"*{'mut' if to['is_mutable'] else 'const'} {self.type(to['type'])}"
            case "tuple", parts:
                return f"({', '.join(map(self.type, parts))}{',' * (len(parts) == 1)})"
            case "slice", element:
                return f"[{self.type(element)}]"
            case "array", array:
                return f"[{self.type(array['type'])}; {array['len']}]"
            case "impl_trait", bounds if self.in_result:
                return "impl " + " + ".join(self.bounds(bounds))
            case "impl_trait", bounds:
                unused = next(letter for letter in "ABCEFG" if letter not in self.parameters)
                self.parameters[unused] = self.bounds(bounds)
                return unused
        raise ValueError(f"cannot write {value}")
