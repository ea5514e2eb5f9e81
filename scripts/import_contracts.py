"""A kind of contract that import-linter lacks: a list of what may be imported, where its own list what may not."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class SelfContained(Contract):
    """`modules` import only each other, the standard library without `never`, and `also`."""

    modules = fields.SetField(subfield=fields.StringField())
    also = fields.SetField(subfield=fields.StringField(), default=set())
    never = fields.SetField(subfield=fields.StringField(), default=set())

    def check(self, graph, verbose):
        allowed = {*self.modules, *self.also, *sys.stdlib_module_names, "tomllib"} - self.never
        importers = {each for module in self.modules for each in _with_descendants(graph, module)}
        breaches = [
            f"{importer} -> {imported} (l.{detail['line_number']})"
            for importer in sorted(importers)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if not any(f"{imported}.".startswith(f"{name}.") for name in allowed)
            for detail in graph.get_import_details(importer=importer, imported=imported)
        ]
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach)


def _with_descendants(graph, module):
    if module not in graph.modules:
        raise ValueError(f"there is no module {module}")
    return {module, *graph.find_descendants(module)}
