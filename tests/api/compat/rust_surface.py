# SPDX-License-Identifier: GPL-2.0
"""The public items in rustdoc's JSON, each as a pin of rust/pins.rs.

An item of a kind that has no pin yet is an error.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from rust_types import Json, Scope, listed, tagged

# No code in the kernel can depend on these.
UNPROMISED = {"Drop", "Freeze", "RefUnwindSafe", "StructuralPartialEq", "UnwindSafe"}
# Supertraits that only keep other crates from implementing a trait.
SEALS = {"Parts", "RecvParts", "Sealed", "SealedView", "Steps"}


def pin(macro: str, scope: Scope, text: str, linked: bool = False) -> str:
    lists = [listed(scope.declarations(), "[]"), listed(scope.examples() * linked, "[]")]
    generics = " as ".join(filter(None, lists))
    return f"{macro}! {{ {f'for {generics} ' if generics else ''}{text} }}"


def function_pins(scope: Scope, path: str, function: Json) -> Iterator[str]:
    scope.add(function["generics"])
    header, signature = function["header"], function["sig"]
    inputs = [scope.type(type_) for _, type_ in signature["inputs"]]
    returns = scope.returns(signature["output"])
    opaque = "impl " in returns
    if opaque or header["is_const"]:
        names = [re.sub("^self$", "this", name) for name, _ in signature["inputs"]]
        arguments = ", ".join(f"{name}: {type_}" for name, type_ in zip(names, inputs))
        call = f"({arguments}){returns} = {path}({', '.join(names)})"
        yield pin("const_call" if header["is_const"] else "call", scope, call, linked=True)
    if opaque:
        return
    binder, elided = "", r"&(?!')|'_"
    # Only a method may leave out that its result borrows from the first of several arguments.
    if re.search(elided, returns) and len(re.findall(elided, " ".join(inputs))) > 1:
        binder, inputs[0] = "for<'s> ", inputs[0].replace("&", "&'s ", 1)
        returns = re.sub(r"&(?!')", "&'s ", returns).replace("'_", "'s")
    type_ = f"{binder}{'unsafe ' * header['is_unsafe']}fn({', '.join(inputs)}){returns}"
    yield pin("function", scope, f"{path} => {type_}", linked=True)


def path_to(own: str, name: str) -> str:
    return f"{own.replace('<', '::<', 1)}::{name}"


class Crate:
    def __init__(self, rustdoc: Path) -> None:
        crate = json.loads(rustdoc.read_text())
        self.index: Json = crate["index"]
        self.items = sorted(self.exported(self.item(crate["root"])), key=lambda item: item["name"])
        self.names = {item["name"] for item in self.items}

    def item(self, number: int) -> Json:
        return self.index[str(number)]

    def exported(self, module: Json) -> Iterator[Json]:
        for item in map(self.item, module["inner"]["module"]["items"]):
            use = item["inner"].get("use")
            if "module" in item["inner"]:
                yield from self.exported(item)
            elif not use:
                yield item
            elif use["is_glob"]:
                yield from self.exported(self.item(use["id"]))
            else:
                yield {**self.item(use["id"]), "name": use["name"]}

    def pins(self) -> Iterator[tuple[str, str]]:
        """Each with the file that has its type or trait."""
        for item in self.items:
            tag, inner = tagged(item["inner"])
            find = {"struct": self.type_pins, "enum": self.type_pins, "trait": self.trait_pins,
                    "function": self.free_function_pins}[tag]
            source = "rust/" + item["span"]["filename"].rpartition("/rust/")[2]
            yield from ((source, text) for text in find(item, inner))

    @staticmethod
    def free_function_pins(item: Json, inner: Json) -> Iterator[str]:
        return function_pins(Scope(), item["name"], inner)

    def type_pins(self, item: Json, inner: Json) -> Iterator[str]:
        scope = Scope(inner["generics"])
        own = item["name"] + listed(scope.lifetimes + list(scope.parameters), "<>")
        yield pin("implements", scope, f"{own} => Sized")
        if "variants" in inner:
            patterns = [f"{item['name']}::{self.item(variant)['name']} {{ .. }}"
                        for variant in inner["variants"]]
            yield from (self.variant_pin(scope, own, variant) for variant in inner["variants"])
        else:
            fields, whole = self.fields(inner["kind"])
            yield from (pin("field", scope, f"{own} => {name}: {scope.type(type_)}")
                        for name, type_ in fields)
            names = ", ".join(f"{name}: _" for name, _ in fields)
            patterns = [f"{item['name']} {{ {names} }}"] * whole
        if patterns and "#[non_exhaustive]" not in item["attrs"]:
            yield pin("exhaustive", scope, f"{own} => {' | '.join(patterns)}")
        yield from self.impl_pins(inner["impls"])

    def fields(self, kind: Json) -> tuple[list[tuple[str, Json]], bool]:
        """The public ones, and whether there are no others."""
        tag, inner = tagged(kind)
        numbers = inner
        if tag != "tuple":
            numbers = inner["fields"] + [None] * inner["has_stripped_fields"]
        public = [self.item(number) for number in numbers if number is not None]
        fields = [(field["name"], field["inner"]["struct_field"]) for field in public]
        return fields, None not in numbers

    def variant_pin(self, scope: Scope, own: str, number: int) -> str:
        variant = self.item(number)
        path, kind = path_to(own, variant["name"]), variant["inner"]["variant"]["kind"]
        if kind == "plain":
            return pin("constant", scope, f"{path} => {own}")
        types = ", ".join(scope.type(self.item(field)["inner"]["struct_field"])
                          for field in kind["tuple"])
        return pin("function", scope, f"{path} => fn({types}) -> {own}", linked=True)

    def member_pins(self, scope: Scope, path: str, member: Json) -> Iterator[str]:
        tag, inner = tagged(member["inner"])
        if tag == "assoc_const":
            yield pin("constant", scope, f"{path} => {scope.type(inner['type'])}")
        else:
            yield from function_pins(scope, path, member["inner"]["function"])

    def impl_pins(self, numbers: list[int]) -> Iterator[str]:
        for impl in (self.item(number)["inner"]["impl"] for number in numbers):
            if impl["blanket_impl"] or impl["is_negative"]:
                continue
            members = [self.item(number) for number in impl["items"]]
            if impl["trait"]:
                yield from self.trait_impl_pins(impl, members)
                continue
            for member in members:
                scope = Scope(impl["generics"])
                scope.set_own(scope.type(impl["for"]))
                yield from self.member_pins(scope, path_to(scope.own, member["name"]), member)

    def trait_impl_pins(self, impl: Json, members: list[Json]) -> Iterator[str]:
        if impl["trait"]["name"] in UNPROMISED | SEALS:
            return
        scope = Scope(impl["generics"])
        scope.own = scope.type(impl["for"])
        if impl["is_synthetic"]:
            # rustdoc leaves the type's own bounds out of an auto trait's.
            declared = self.item(impl["for"]["resolved_path"]["id"])["inner"]
            for name, bounds in Scope(tagged(declared)[1]["generics"]).parameters.items():
                scope.parameters[name] = list(dict.fromkeys(bounds + scope.parameters[name]))
        ties = tuple(f"{member['name']} = {scope.type(member['inner']['assoc_type']['type'])}"
                     for member in members if "assoc_type" in member["inner"])
        bound = scope.path(impl["trait"], ties)
        if re.search(r"&(?!')", bound):
            bound = "for<'r> " + re.sub(r"&(?!')", "&'r ", bound)
            yield pin("implements", scope, f"{scope.own} => {bound}")
        elif scope.by_example(bound) != bound:
            # A bound in a pin cannot name the pin's parameters.
            yield pin("implements", Scope(), scope.by_example(f"{scope.own} => {bound}"))
        else:
            yield pin("implements", scope, f"{scope.own} => {bound}")

    def trait_pins(self, item: Json, inner: Json) -> Iterator[str]:
        def implementor() -> Scope:
            scope = Scope(inner["generics"])
            scope.own, scope.parameters["T"] = "T", [item["name"]]
            return scope

        above = [bound.partition("<")[0] for bound in implementor().bounds(inner["bounds"])]
        for bound in ["Sized"] + [bound for bound in above if bound not in SEALS]:
            yield pin("implements", implementor(), f"T => {bound}")
        # An associated type is pinned with each implementation.
        members = [member for member in map(self.item, inner["items"])
                   if "assoc_type" not in member["inner"]]
        for member in members:
            path = f"<T as {item['name']}>::{member['name']}"
            yield from self.member_pins(implementor(), path, member)
        # All of the crate's other supertraits are sealed.
        if not (self.names | SEALS) & set(above):
            needed = "".join(self.header(member) for member in members
                             if not member["inner"]["function"]["has_body"])
            safety = "unsafe " * inner["is_unsafe"]
            yield f"implementable! {{ [{safety}impl] {item['name']} =>{needed} }}"
        yield from self.impl_pins([number for number in inner["implementations"]
                                   if not self.is_ours(self.item(number)["inner"]["impl"]["for"])])

    def is_ours(self, type_: Json) -> bool:
        return Scope().type(type_).partition("<")[0] in self.names

    @staticmethod
    def header(method: Json) -> str:
        scope, signature = Scope(), method["inner"]["function"]["sig"]
        inputs = ", ".join(f"{name}: {scope.type(type_)}" for name, type_ in signature["inputs"])
        inputs = re.sub(r"self: (&?(?:mut )?)Self", r"\1self", inputs)
        return f" fn {method['name']}({inputs}){scope.returns(signature['output'])};"
