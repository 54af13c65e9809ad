import io
from contextlib import suppress

import inspector
from inspector.render import reports


def exercise(data):
    """Do everything with a file. Any error but an InspectorError is a bug."""
    with suppress(inspector.InspectorError):
        model = inspector.open(io.BytesIO(data))
        for name in list(model)[:8]:
            with suppress(inspector.InspectorError):
                tensor = model[name]
                tensor.stats() if tensor.count < 100_000 else tensor.last()
        if sum(info.numel for info in model.listing().tensors) < 1_000_000:
            inspector.scan(model), inspector.diff(model, model)
        report = reports.of_overview(inspector.info(model), None, None, 0)
        report.content(".json"), report.content(".txt")
        return len(model)
    return None
