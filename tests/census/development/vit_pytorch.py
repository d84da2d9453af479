from vit_pytorch import ViT, cait, cct, levit, mae, max_vit

from tests.census.development._support import images
from tests.census.specimen import Either, Torch, specimen

SIZES = {"image_size": 64, "patch_size": 8, "dim": 192, "depth": 2, "heads": 3, "mlp_dim": 768}


@specimen(
    labels={
        "pos_embedding": "adamw",
        "mlp_head.*": "adamw",
        "to_patch_embedding.*": Either("muon"),
        "*": "muon",
    }
)
def vit():
    return Torch(ViT(num_classes=1000, **SIZES), images(64))


@specimen(
    labels={
        "pos_embedding": "adamw",
        "mlp_head.*": "adamw",
        "to_patch_embedding.*": Either("muon"),
        "*": "muon",
    }
)
def class_attention():
    return Torch(cait.CaiT(num_classes=100, cls_depth=2, **SIZES), images(64))


@specimen
def compact():
    return Torch(cct.cct_2(img_size=32, n_conv_layers=2, num_classes=10), images(32))


@specimen(
    labels={
        "*.pos_bias.*": "adamw",
        "*_head.*": "adamw",
        "conv_embedding.0.*": Either("muon"),
        "*": "muon",
    }
)
def distilled():
    sizes = {"dim": (128, 192, 256), "depth": 1, "heads": (4, 6, 8), "mlp_mult": 2}
    model = levit.LeViT(image_size=128, num_classes=1000, num_distill_classes=1000, **sizes)
    return Torch(model, images(128))


@specimen(
    labels={
        "*.mlp_head.*": "unused",
        "*pos_emb*": "adamw",
        "to_pixels.*": "adamw",
        "*.to_patch_embedding.*": Either("muon"),
        "*": "muon",
    }
)
def masked_autoencoder():
    return Torch(
        mae.MAE(encoder=ViT(num_classes=1000, pool="mean", **SIZES), decoder_dim=128), images(64)
    )


@specimen
def multi_axis():
    return Torch(max_vit.MaxViT(num_classes=1000, dim=64, depth=(1, 1), window_size=4), images(64))
