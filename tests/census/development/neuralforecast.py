import torch

from tests.census.development._support import without
from tests.census.specimen import Torch, specimen

ABSENT = (
    "pandas",
    "utilsforecast",
    "utilsforecast.compat",
    "utilsforecast.processing",
    "neuralforecast.utils",
    "neuralforecast.tsdataset",
)
with without(*ABSENT, init_of="neuralforecast"), without(init_of="neuralforecast.models"):
    from neuralforecast.models import (
        deepar,
        itransformer,
        nbeats,
        nhits,
        patchtst,
        tft,
        tide,
        timesnet,
        tsmixer,
    )

HORIZON, PAST = 24, 96


def forecaster(kind, **options):
    series = options.get("n_series", 1)
    windows = dict.fromkeys(["futr_exog", "hist_exog", "stat_exog"]) | {
        "insample_y": torch.randn(2, PAST, series),
        "insample_mask": torch.ones(2, PAST, series),
    }
    return Torch(kind(HORIZON, PAST, **options), windows)


@specimen
def n_beats():
    return forecaster(nbeats.NBEATS)


@specimen
def n_hits():
    return forecaster(nhits.NHITS)


@specimen
def patch_tst():
    return forecaster(patchtst.PatchTST)


@specimen
def temporal_fusion():
    return forecaster(tft.TFT)


@specimen
def dense_encoder():
    return forecaster(tide.TiDE)


@specimen
def times_net():
    return forecaster(timesnet.TimesNet)


@specimen
def deep_ar():
    return forecaster(deepar.DeepAR)


@specimen
def ts_mixer():
    return forecaster(tsmixer.TSMixer, n_series=7)


@specimen
def inverted_transformer():
    return forecaster(itransformer.iTransformer, n_series=7, hidden_size=128, d_ff=512)
