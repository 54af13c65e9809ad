import numpy as np
import pytest
from safetensors.numpy import save

import inspector
from inspector.checkpoint import kept
from inspector.errors import QuotaError
from inspector.web import closer
from inspector.web.browse import NameIndex
from inspector.web.settings import Limits, Settings
from inspector.web.visitor import Opened, Visitors


def test_a_public_server_limits_the_copy_and_keeps_none(publish, monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    monkeypatch.setattr(kept, "_MOST_IN_MEMORY", 0)
    model = inspector.open(publish({"model.safetensors": save({"w": np.ones((100, 100), np.float32)})}))
    visitor = Visitors(Settings("127.0.0.1", True, False, False, Limits(export_bytes=10_000))).get("key")
    visitor.opened = Opened(model.source, model, NameIndex(model.names))
    with pytest.raises(QuotaError, match="copy of 40 KB"):
        closer._copied(visitor, model["w"])
    kept.fill(closer._copied(visitor, model["w"][:10]))
    assert closer._cost(visitor.opened, model["w"][:10]) == 4000
