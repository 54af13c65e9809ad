"""From stored parts to real values. The first layout whose names are present is taken."""

from inspector.quant.layouts import bitsandbytes, compressed, fp4, gptq, mlx, quanto, scaled, torchao

LAYOUTS = (
    compressed.PACKED,
    gptq.GPTQ_OR_AWQ,
    scaled.BESIDE_WEIGHT,
    bitsandbytes.FOUR_BIT,
    bitsandbytes.EIGHT_BIT,
    mlx.MLX,
    fp4.GPT_OSS,
    *torchao.FLATTENED,
    torchao.PICKLED,
    torchao.PICKLED_OLDER,
    quanto.QUANTO,
    scaled.PLAIN_SCALE,
    scaled.STACKED,
)
