"""A round in the two forms that production TFF platforms take, as serialised protos."""

import inspect
from typing import Any

import tensorflow_federated as tff

_mapreduce = tff.backends.mapreduce


def serialise_plan(process: tff.learning.templates.LearningProcess, state: Any) -> dict[str, bytes]:
    """The files of a plan by relative path: `state`, and each part of each form of `process.next`.

    A part's file is named after its argument in the form's constructor. `process` must be built without XLA.
    """
    state_proto, _ = tff.framework.serialize_value(state, process.state_type.member)
    protos = {
        "initial_state.pb": state_proto,
        "type_signature.pb": tff.types.serialize_type(process.next.type_signature),
    }
    forms = {
        "distribute_aggregate_form": _mapreduce.get_distribute_aggregate_form_for_computation(process.next),
        "map_reduce_form": _mapreduce.get_map_reduce_form_for_computation(process.next),
    }
    for folder, form in forms.items():
        for part in inspect.signature(type(form)).parameters.keys() - {"type_signature"}:
            protos[f"{folder}/{part}.pb"] = tff.framework.serialize_computation(getattr(form, part))
    return {path: proto.SerializeToString(deterministic=True) for path, proto in protos.items()}
