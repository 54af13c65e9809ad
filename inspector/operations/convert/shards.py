"""A plan as the files of a folder that transformers loads."""

from inspector.operations.convert.draft import Compared, Draft, OutputFile
from inspector.operations.convert.options import Options
from inspector.operations.convert.plan import Plan


def draft(plan: Plan, options: Options) -> Draft:
    import io
    from dataclasses import replace

    from inspector.operations.export.writers import _write_safetensors

    tensors = [replace(each.tensor, info=each.tensor.info._replace(name=name)) for name, each in plan.tensors.items()]
    _write_safetensors(content := io.BytesIO(), tensors, True)
    contents = {"model.safetensors": content.getvalue(), **plan.files}

    def compare(folder, notes):  # type: ignore[no-untyped-def]
        spoilt = tuple(name for name, data in contents.items() if (folder / name).read_bytes() != data)
        return Compared("Differs from what was meant." if spoilt else "Identical to what was meant.", spoilt)

    return Draft(tuple(OutputFile.of(*each) for each in contents.items()), plan.changes, compare)
