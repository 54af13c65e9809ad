"""Writes tests/data/rslora: a tiny model, an rsLoRA adapter for it, and PEFT's own merge of the two.

Run it in a separate environment with peft.
"""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

FOLDER = Path(__file__).parent.parent / "data/rslora"

if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(24, 20, bias=False) for name in ("q_proj", "v_proj", "o_proj")})
    save_file(model.state_dict(), FOLDER / "base.safetensors")
    config = LoraConfig(
        r=4,
        lora_alpha=6,
        use_rslora=True,
        target_modules=["q_proj", "v_proj"],
        rank_pattern={"v_proj": 9},
        alpha_pattern={"v_proj": 15},
        init_lora_weights=False,
    )
    adapted = get_peft_model(model, config)
    adapted.save_pretrained(FOLDER / "adapter")
    (FOLDER / "adapter/README.md").unlink()
    save_file(adapted.merge_and_unload().state_dict(), FOLDER / "merged.safetensors")
