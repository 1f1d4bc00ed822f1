"""Which settings a method uses, so that a benchmark does not train one model under two names."""

from ckb_lightning.losses import CKBTerm, LossTerm
from ckb_lightning.modules import MODULES, AdaptationModule
from ckb_lightning.runs import one_pass
from ckb_lightning.runs.setting_keys import setting_of

#: These settings only say how to adapt, and do nothing to a model of the source alone.
_ADAPTATION_SETTINGS = {
    "model.batch_norm",
    "model.feature_kernel",
    "model.label_kernel",
    "model.hard_labels",
    "model.warmup",
}


def has_effect(key: str, model: AdaptationModule) -> bool:
    """Return whether a setting may change how a model is fitted. In doubt, the answer is True.

    Args:
        key: The setting's dotted name, such as ``model.losses.ckb.init_args.weight``.
        model: A model with the method's other settings. It need not be built.
    """
    setting = setting_of(key)
    is_within_setting = key != setting
    if setting == "model.losses" and is_within_setting:
        term_name = key.split(".")[2]
        return term_name in model.loss_terms
    if setting == "model.self_training" and is_within_setting:
        return model.self_training is not None

    if type(model) not in MODULES.values():  # A subclass may read any setting.
        return True
    if one_pass.fits_in_one_pass(model):
        return setting not in one_pass.ineffective_settings(model)

    terms = model.loss_terms.values()
    if setting == "model.alignment_weight":
        return any(term.aligns for term in terms)
    if setting == "model.epsilon":
        # Self-training's ``penalties`` are terms too, which train the networks of its ensemble.
        has_penalties = model.self_training is not None and bool(model.self_training.penalties)
        return has_penalties or any(_may_use_epsilon(term) for term in terms)
    if setting in _ADAPTATION_SETTINGS:
        return bool(model.loss_terms) or model.self_training is not None
    return True


def _may_use_epsilon(term: LossTerm) -> bool:
    is_users_own = not type(term).__module__.startswith("ckb_lightning.")
    return is_users_own or isinstance(term, CKBTerm)
