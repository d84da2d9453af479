import equinox
import jax.numpy as jnp
from flowjax import bijections, distributions, flows

from tests.census.development._jax import KEY
from tests.census.specimen import Jax, specimen


def density(build, **options):
    flow = build(KEY, base_dist=distributions.StandardNormal((6,)), **options)
    params, rest = equinox.partition(flow, equinox.is_inexact_array)
    return Jax(
        lambda params, x: equinox.combine(params, rest).log_prob(x), params, jnp.zeros((2, 6))
    )


@specimen
def coupling():
    return density(flows.coupling_flow)


@specimen
def autoregressive_splines():
    spline = bijections.RationalQuadraticSpline(knots=8, interval=4)
    return density(flows.masked_autoregressive_flow, transformer=spline)
