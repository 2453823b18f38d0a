"""Refuse flags that do not go with each other, or with what the source has become."""

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.linear_shape import LinearShape
from surgery.modeling.window_shape import WindowShape
from surgery.settings.base import flag_name
from surgery.settings.convert import PLAN_KEYS, SUMMARISED_SINKS, WIDENING_KEYS, ConvertSettings

HEAD_KEYS = {"mixer", "query_heads", "key_heads", "key_dim", "value_dim", *WIDENING_KEYS}


def refuse_conflicts(model: Architecture, settings: ConvertSettings) -> None:
    if model.family.encoder_decoder and (settings.calibrates or settings.widens):
        raise SurgeryError(
            f"{model.name} is an encoder-decoder, and those can only be pooled. "
            "Use --groups with --method mean, first or random, and then `surgery uptrain`."
        )
    if settings.cache_dtype and not settings.calibrates:
        raise SurgeryError(
            "--cache-dtype tunes a model for a rounded cache. Give --max-cache or --method fit."
        )
    if settings.tensor_parallel and not settings.calibrates:
        raise SurgeryError("--tensor-parallel prices a budget's heads. Give --max-cache or --max-kl.")
    for check in (_plan, _latent, _linear, _windows):
        check(model, settings)


def _stray(settings: ConvertSettings, *allowed: str) -> str | None:
    """A flag that says what layers become, beside those."""
    given = (key for key, value in settings.shape_settings().items() if (key, value) != ("method", "fit"))
    return next((flag_name(key) for key in given if key not in (*allowed, "cache_dtype")), None)


def _plan(model: Architecture, settings: ConvertSettings) -> None:
    for own in (flag_name(key) for key in PLAN_KEYS if getattr(settings, key) is not None):
        if other := _stray(settings, *PLAN_KEYS):
            raise SurgeryError(f"{own} decides every layer's shape, so it does not go with {other}.")
        if model.bundled:
            raise SurgeryError(f"{model.name} is converted already. Give {own} its source.")


def _latent(model: Architecture, settings: ConvertSettings) -> None:
    if model.layers_of(LatentShape):
        raise SurgeryError(
            f"{model.name} already has latent attention. To change it, convert its source again."
        )
    beside = ("window_layers", "window", "sink", "groups", "keep") if settings.window_layers else ()
    if settings.latent_dim and (other := _stray(settings, "latent_dim", "rope_dim", "latent_norm", *beside)):
        raise SurgeryError(f"--latent-dim fits every layer anew, so it does not go with {other}.")
    if not settings.latent_dim and (settings.rope_dim is not None or settings.latent_norm):
        raise SurgeryError("--rope-dim and --latent-norm describe latent attention. Give --latent-dim too.")


def _linear(model: Architecture, settings: ConvertSettings) -> None:
    given = settings.shape_settings()
    if model.layers_of(LinearShape):
        if not (settings.widens and given.keys() <= set(WIDENING_KEYS)):
            raise SurgeryError(
                f"{model.name} already has linear layers, so it can only be widened, with --value-heads or "
                "--value-ratio alone. For any other change, convert its source again."
            )
    elif settings.linear_layers is None and (stray := [key for key in given if key in HEAD_KEYS]):
        raise SurgeryError(
            f"{flag_name(stray[0])} describes linear layers, and {model.name} has none. "
            "Say which layers to swap, as in --linear-layers 50%."
        )


def _windows(model: Architecture, settings: ConvertSettings) -> None:
    given = settings.shape_settings().keys() - {"method"}
    if own := model.layers_of(WindowShape):
        summarised = all(shape.summary and not shape.global_heads for shape in own.values())
        if given != {"sink"} or settings.sink in SUMMARISED_SINKS or not summarised:
            raise SurgeryError(
                f"{model.name} already has windowed layers. If all their heads have a summary, "
                "--sink logit or --sink none refits them. For any other change, convert its source again."
            )
    elif settings.window_layers is None and given & {"window", "sink"}:
        raise SurgeryError(
            "--window and --sink describe windowed layers. Say which, as in --window-layers 50%."
        )
