"""Chemprop: message passing on molecules."""

from chemprop import data, models, nn

from tests.census.held_out._labels import INPUT
from tests.census.specimen import Torch, specimen


@specimen(labels={"message_passing.W_i.*": INPUT, "predictor.ffn.1.*": "adamw", "*": "muon"})
def dmpnn():
    predictor = nn.BinaryClassificationFFN(n_tasks=12)  # As for Tox21.
    model = models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), predictor, batch_norm=True)
    molecules = [data.MoleculeDatapoint.from_smi(smiles) for smiles in ("CCO", "c1ccccc1O")]
    graphs = data.BatchMolGraph([datum.mg for datum in data.MoleculeDataset(molecules)])
    return Torch(model, graphs)
