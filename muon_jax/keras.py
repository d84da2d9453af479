"""Muon as a Keras 3 optimizer, on Keras's JAX backend. See docs/trainers.md."""

import dataclasses
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import optax

from muon_core.errors import unknown_option
from muon_core.matrix import Matrix
from muon_core.migrations import has_plain_rules
from muon_core.routing import Router, globs
from muon_core.variants import NEURON_SLOTS
from muon_jax import state
from muon_jax.api import explain, muon

__all__ = ["Muon"]

# The keywords of every Keras optimizer, but for `weight_decay`, which is ours.
_KERAS_KEYWORDS = (
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "loss_scale_factor",
    "gradient_accumulation_steps",
    "name",
)

# An optimizer that has not been built has only its counter and its rate.
_UNBUILT_VARIABLES = 2
_VERSION = {"format_version": 3}


@keras.saving.register_keras_serializable(package="muon_twins")
class Muon(keras.optimizers.Optimizer):
    """`muon_jax.muon` for `keras.Model.compile`. Globs match the variables' paths.

    Args:
        learning_rate: A number or a Keras schedule. Callbacks can change a number.
        **options: The keywords of `muon_jax.muon` except `qk_clip`, `offload_state` and
            `diagnostics`, and those of every Keras optimizer, such as `global_clipnorm` and
            `gradient_accumulation_steps`. `weight_decay` is for the matrices only.
    """

    def __init__(self, learning_rate: Any = 1e-3, **options: Any) -> None:
        if (backend := keras.backend.backend()) != "jax":
            raise ValueError(
                f"Keras runs on {backend!r}, and this optimizer needs JAX. Set KERAS_BACKEND=jax "
                "before Keras is imported."
            )
        known = [*inspect.signature(muon).parameters, *_KERAS_KEYWORDS]
        for name in options.keys() - {*known}:
            raise TypeError(unknown_option(name, options[name], known))
        if options.get("qk_clip") is not None:
            raise ValueError(
                "qk_clip needs max_logits in each step, which Keras cannot pass. Use muon_jax.muon "
                "in a loop of your own."
            )
        for name in filter(options.get, ("offload_state", "diagnostics")):
            raise ValueError(
                f"{name} needs the state to be Optax's, and Keras keeps it in variables of its "
                "own. Use muon_jax.muon in a loop of your own."
            )
        theirs = {name: options.pop(name) for name in _KERAS_KEYWORDS if name in options}
        super().__init__(learning_rate, **theirs)
        # Keras would put containers of its own in place of any attribute's dicts and lists.
        self._muon = types.SimpleNamespace(
            options=options, tx=muon(self._rate, **options), was_whole=False
        )

    def build(self, variables: Sequence[Any]) -> None:
        """Routes the variables, and makes their state."""
        if self.built:
            return
        super().build(variables)
        trained = self._in_order(variables, variables)
        if self._muon.was_whole:
            self._keep_whole(trained)
        blank = self._muon.blank = jax.eval_shape(lambda: self._muon.tx.init(trained))
        self._count = self.add_variable((), dtype="int32", name="count")
        self._skipped = self.add_variable((), dtype="int32", name="skipped")
        slots = state.by_name(blank)  # The names of a list's arrays are their positions.
        self._muon.slots = {
            name: {slot: self._add_slot(trained[int(name)], slot, x) for slot, x in like.items()}
            for name, like in sorted(slots.items(), key=lambda item: int(item[0]))
        }

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Raises, since `no_decay` does this job."""
        raise ValueError(
            "Muon takes its exemptions from weight decay as globs over the variables' paths. Pass "
            "no_decay=[...] in place of calling exclude_from_weight_decay."
        )

    def get_config(self) -> dict[str, Any]:
        """Returns the keywords, for a saved model."""
        options = {name: _plain(name, value) for name, value in self._muon.options.items()}
        config = super().get_config()
        del config["weight_decay"]
        return config | keras.saving.serialize_keras_object(options) | _VERSION

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> "Muon":
        """Undoes `get_config`."""
        options = keras.saving.deserialize_keras_object(dict(config), custom_objects)
        if options.get("momentum_dtype") == "float16":  # Its values load into float32 exactly.
            del options["momentum_dtype"]
        is_older = not options.pop("format_version", None)
        made = cls(**options)
        made._muon.was_whole = is_older and has_plain_rules(Router.of(options.get("rules")))
        return made

    def load_own_variables(self, store: Any) -> None:
        """Raises for a saved state that does not fit, where Keras would warn and drop it."""
        stored, own = len(store.keys()), len(self.variables)
        if self.built and stored > _UNBUILT_VARIABLES and stored != own:
            raise ValueError(
                f"The saved optimizer has {stored} variables and this one has {own}, so it had "
                "other rules or options. To resume it, load the model with compile=False, compile "
                "it with a Muon that has those, and call optimizer.build and then load_weights. "
                "For the weights alone, load them before you compile."
            )
        super().load_own_variables(store)

    def _backend_update_step(self, grads: Sequence[Any], variables: Sequence[Any], _: Any) -> None:
        """Updates all variables at once, so that their matrices share one exchange."""
        held = self._muon.slots
        slots = {name: {slot: v.value for slot, v in held[name].items()} for name in held}
        old = state.replace(self._muon.blank, slots, self._count.value, self._skipped.value)
        everything = self._trainable_variables
        params = self._in_order(everything, [variable.value for variable in everything])
        grads = self._in_order(variables, [*map(keras.ops.convert_to_tensor, grads)])
        updates, new = self._muon.tx.update(grads, old, params)

        for variable, param, update in zip(everything, params, updates, strict=True):
            if update is not None:
                variable.assign(optax.apply_updates(param, update))
        for name, arrays in state.by_name(new).items():
            for slot, array in arrays.items():
                held[name][slot].assign(array)
        self._count.assign(new.count)
        self._skipped.assign(new.skipped)

    def _keep_whole(self, trained: list[Any]) -> None:
        """Adds a rule for each kernel that the saved run left whole, and the defaults split."""
        options = self._muon.options
        router, whole = Router.of(options["rules"], strict=options.get("strict_rules", True)), {}
        for path, row in explain(
            trained, options["rules"], strict_rules=router.strict
        ).routes.items():
            given = next((rule for glob, rule in router.rules if globs.matches(glob, [path])), None)
            is_split = len(row.shape) == 2 and sum(count for count, *_ in row.matrices) > 1
            if is_split and not isinstance(given, Matrix):
                whole[globs.escape(path)] = Matrix()
        options["rules"] = whole | options["rules"] | whole
        self._muon.tx = muon(self._rate, **options)

    def _rate(self, _: jax.Array) -> jax.Array:
        return keras.ops.convert_to_tensor(self.learning_rate)

    def _in_order(self, variables: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """Puts each value in its variable's place, and None where we have nothing to train."""
        placed: list[Any] = [None] * len(self._trainable_variables)
        for variable, value in zip(variables, values, strict=True):
            if not variable.overwrite_with_gradient:  # Keras sets float8's scales by itself.
                placed[self._get_variable_index(variable)] = value
        return placed

    def _add_slot(self, variable: Any, slot: str, like: Any) -> Any:
        """Adds an array of a variable's state, sharded as the variable is."""
        layout = variable.value.sharding
        if not isinstance(layout, jax.NamedSharding):
            layout = None
        elif slot in NEURON_SLOTS:
            layout = layout.update(spec=jax.P())
        name = f"{variable.path.replace('/', '_')}_{slot}"
        added = self.add_variable(like.shape, dtype=like.dtype.name, layout=layout, name=name)
        if slot == "master":
            added.assign(variable.value.astype(like.dtype))
        return added


def _plain(name: str, value: Any) -> Any:
    """Spells an option so that a Keras file can hold it."""
    if name.endswith("_dtype") and value is not None:
        return jnp.dtype(value).name
    if name == "rules" and isinstance(value, Mapping):
        return {k: dataclasses.asdict(x) if isinstance(x, Matrix) else x for k, x in value.items()}
    if name == "param_shardings":
        return None  # The devices are no part of a saved model.
    return value
