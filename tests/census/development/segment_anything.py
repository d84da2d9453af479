import torch
from segment_anything import modeling

from tests.census.development._support import images
from tests.census.specimen import Torch, specimen


def masks(model, image, points, coarse):
    """Sam's own forward computes no gradients, so fine-tuning calls its parts."""
    sparse, dense = model.prompt_encoder(points, None, coarse)
    positions = model.prompt_encoder.get_dense_pe()
    return model.mask_decoder(model.image_encoder(image), positions, sparse, dense, True)


@specimen
def sam():
    encoder = modeling.ImageEncoderViT(
        128,
        embed_dim=192,
        depth=3,
        num_heads=3,
        use_rel_pos=True,
        window_size=4,
        global_attn_indexes=(2,),
    )
    prompts = modeling.PromptEncoder(256, (8, 8), (128, 128), mask_in_chans=16)
    transformer = modeling.TwoWayTransformer(2, 256, num_heads=8, mlp_dim=2048)
    decoder = modeling.MaskDecoder(transformer_dim=256, transformer=transformer)
    points = 128 * torch.rand(1, 2, 2), torch.tensor([[1, 0]])
    model = modeling.Sam(encoder, prompts, decoder)
    return Torch(model, images(128)[:1], points, images(32, 1)[:1], forward=masks)
