"""What each input and output of a graph's JSON is for: a weight, an argument, a result or a mutation."""

from typing import Any

from torch.export.graph_signature import (
    ArgumentSpec,
    ConstantArgument,
    CustomObjArgument,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
    TokenArgument,
)

from frostfold.files.layout import TooNew, checked, text
from frostfold.serialization.literals import literal, variant

# Each kind of spec for a tensor, and the key that holds its target.
_WEIGHTS = {
    "parameter": (InputKind.PARAMETER, "parameter_name"),
    "buffer": (InputKind.BUFFER, "buffer_name"),
    "tensor_constant": (InputKind.CONSTANT_TENSOR, "tensor_constant_name"),
}
_TARGETED_OUTPUTS = {
    "buffer_mutation": (OutputKind.BUFFER_MUTATION, "buffer_name"),
    "parameter_mutation": (OutputKind.PARAMETER_MUTATION, "parameter_name"),
    "user_input_mutation": (OutputKind.USER_INPUT_MUTATION, "user_input_name"),
    "gradient_to_parameter": (OutputKind.GRADIENT_TO_PARAMETER, "parameter_name"),
    "gradient_to_user_input": (OutputKind.GRADIENT_TO_USER_INPUT, "user_input_name"),
}
_SCALARS: dict[str, Any] = {
    "as_sym_int": SymIntArgument,
    "as_sym_float": SymFloatArgument,
    "as_sym_bool": SymBoolArgument,
}


def input_spec(stored: Any) -> InputSpec:
    kind, content = variant(stored)
    if kind in _WEIGHTS:
        weight_kind, target_key = _WEIGHTS[kind]
        persistent = checked(content["persistent"], bool) if kind == "buffer" else None
        return InputSpec(weight_kind, _tensor(content["arg"]), text(content[target_key]), persistent)
    if kind == "user_input":
        return InputSpec(InputKind.USER_INPUT, _argument(content["arg"]), None)
    if kind == "constant_input":
        return InputSpec(InputKind.USER_INPUT, ConstantArgument(text(content["name"]), literal(content["value"])), None)
    if kind == "custom_obj":
        return InputSpec(InputKind.CUSTOM_OBJ, custom_object(content["arg"]), text(content["custom_obj_name"]))
    if kind == "token":
        return InputSpec(InputKind.TOKEN, TokenArgument(text(content["arg"]["name"])), None)
    raise TooNew(f"has a kind of input ({kind[:40]!r})")


def output_spec(stored: Any) -> OutputSpec:
    kind, content = variant(stored)
    if kind in _TARGETED_OUTPUTS:
        output_kind, target_key = _TARGETED_OUTPUTS[kind]
        return OutputSpec(output_kind, _tensor(content["arg"]), text(content[target_key]))
    if kind == "user_output":
        return OutputSpec(OutputKind.USER_OUTPUT, _argument(content["arg"]), None)
    if kind == "loss_output":
        return OutputSpec(OutputKind.LOSS_OUTPUT, _tensor(content["arg"]), None)
    if kind == "token":
        return OutputSpec(OutputKind.TOKEN, TokenArgument(text(content["arg"]["name"])), None)
    raise TooNew(f"has a kind of output ({kind[:40]!r})")


def custom_object(stored: Any) -> CustomObjArgument:
    return CustomObjArgument(text(stored["name"]), text(stored["class_fqn"]))


def _tensor(stored: Any) -> TensorArgument:
    return TensorArgument(text(stored["name"]))


def _argument(stored: Any) -> ArgumentSpec:
    kind, content = variant(stored)
    if kind == "as_tensor":
        return _tensor(content)
    if kind == "as_custom_obj":
        return custom_object(content)
    if kind in _SCALARS:
        spec: ArgumentSpec = _SCALARS[kind](text(content["as_name"]))
        return spec
    return ConstantArgument("", literal(stored))
