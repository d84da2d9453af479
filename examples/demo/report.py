"""Loss curves, and what they say."""

from matplotlib.figure import Figure

Curve = dict[int, float]
"""Held-out loss by step."""


def final(curve: Curve) -> float:
    """Returns the loss after the last step."""
    return curve[max(curve)]


def verdict(muon: Curve, adamw: Curve) -> str:
    """Says when Muon first got as low as AdamW's final loss."""
    steps, target = max(adamw), final(adamw)
    for step, loss in muon.items():
        if loss <= target:
            return (
                f"Muon reached AdamW's final loss of {target:.3f} at step {step} of {steps} "
                f"({step / steps:.0%} of the steps), and ended at {final(muon):.3f}."
            )
    return f"Muon ended at {final(muon):.3f} and did not reach AdamW's final loss of {target:.3f}."


def plot(muon: Curve, adamw: Curve) -> Figure:
    """Draws both curves, with a line at AdamW's final loss."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(muon), list(muon.values()), label="Muon", color="tab:orange", linewidth=2)
    axes.plot(list(adamw), list(adamw.values()), label="AdamW", color="tab:blue", linewidth=2)
    axes.axhline(final(adamw), label="AdamW's final loss", color="tab:blue", linestyle=":")
    axes.set(xlabel="step", ylabel="held-out loss (nats per byte)", xlim=(0, max(adamw)))
    axes.set_title("Same model, batches, schedule and learning rate")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
