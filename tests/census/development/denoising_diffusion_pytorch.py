import torch

from tests.census.development._support import images, without
from tests.census.specimen import Either, Torch, specimen

with without("pytorch_fid", "pytorch_fid.fid_score", "pytorch_fid.inception"):
    from denoising_diffusion_pytorch import KarrasUnet, Unet, Unet1D

TIMES = torch.tensor([10, 500])


@specimen(
    labels={
        "*.mem_kv": "adamw",
        "final_conv.*": "adamw",
        "init_conv.*": Either("muon"),
        "time_mlp.1.*": Either("muon"),
        "*": "muon",
    }
)
def unet():
    return Torch(Unet(dim=32, dim_mults=(1, 2, 4)), images(16), TIMES)


@specimen
def sequences():
    return Torch(Unet1D(dim=64, dim_mults=(1, 2), channels=32), torch.randn(2, 32, 16), TIMES)


@specimen(
    labels={
        "*.mem_kv": "adamw",
        "output_block.0.*": "adamw",
        "input_block.*": Either("muon"),
        "to_time_emb.*": Either("muon"),
        "to_class_emb.*": Either("muon"),
        "*": "muon",
    }
)
def karras():
    sizes = {"dim": 64, "dim_max": 128, "num_downsamples": 1, "num_blocks_per_stage": 1}
    model = KarrasUnet(image_size=16, num_classes=10, **sizes)
    return Torch(model, images(16, channels=4), TIMES.float(), class_labels=torch.tensor([1, 2]))
