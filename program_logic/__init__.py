"""fedlight as a library. Names load on first use, so that decoding and serving do not import TFF."""

import importlib

_HOMES = {
    "decode_libsvm": "data.svmlight.reading",
    "read_svmlight": "data.svmlight.reading",
    "SvmlightDataSource": "data.source",
    "list_clients": "data.population.listing",
    "Features": "data.features.features",
    "load_feature_config": "data.features.features",
    "Model": "models.model",
    "ModelSpec": "models.model",
    "export_model": "models.serving",
    "read_model": "models.released.model_files",
    "ClientLoader": "computations.clients",
    "ClientSettings": "computations.client_update",
    "ServerSettings": "computations.server_update",
    "build_fed_avg": "computations.fed_avg",
    "stamp_attempt": "computations.fed_avg",
    "build_evaluation": "computations.evaluation",
    "Evaluator": "computations.evaluation",
    "collect_statistics": "computations.first_pass.statistics",
    "Declared": "computations.first_pass.summaries",
    "survey": "computations.first_pass.summaries",
    "Tuning": "defaults",
    "choose_recipe": "defaults",
    "initial_weights": "defaults",
    "train_model": "training",
    "UserError": "errors",
    "DataError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
