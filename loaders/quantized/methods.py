"""Which method quantized a checkpoint. Only small files are read, so refusing costs little."""

from contextlib import suppress

from mlcspec.errors import MlcspecError
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.files.source import SUPPORTED_WEIGHTS, Source
from mlcspec.loaders.quantized.awq_gptq import Awq, Gptq
from mlcspec.loaders.quantized.compressed_tensors import CompressedTensors
from mlcspec.loaders.quantized.floats import Fp8, ModelOpt
from mlcspec.loaders.quantized.mxfp4 import Mxfp4
from mlcspec.loaders.quantized.scheme import Scheme

_SCHEMES: dict[str, type[Scheme]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
# Where some tools put their settings, in place of config.json.
_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_SECTIONS = ("quantization_config", "compression_config")
UNSTATED = Fp8(
    ConfigFields({}, "")
)  # FP8 shows in the tensors' types, and other floats pass through


def read_scheme(source: Source) -> Scheme:
    if source.gguf_parts or not (found := _settings(source)):
        return UNSTATED
    settings, usual = found
    is_bitsandbytes = any(map(settings.values.get, ("load_in_4bit", "load_in_8bit")))
    usual = (
        "bitsandbytes" if is_bitsandbytes else "modelopt" if settings.has("quant_algo") else usual
    )
    method = (settings.text("quant_method") or usual).lower()
    if method not in _SCHEMES:
        raise MlcspecError(
            f"{source.name} is quantized with {method}, which is not supported (only "
            f"{', '.join(_SCHEMES)}). {SUPPORTED_WEIGHTS}"
        )
    scheme = _SCHEMES[method](settings)
    try:
        settings.check()
    except MlcspecError as error:
        raise MlcspecError(f"{error} It is quantized with {method}. {SUPPORTED_WEIGHTS}") from None
    return scheme


def has_integer_codes(source: Source) -> bool:
    """False if its settings cannot be read: loading it will say why."""
    with suppress(MlcspecError):
        return read_scheme(source).has_integer_codes
    return False


def _settings(source: Source) -> tuple[ConfigFields, str] | None:
    """With the method that they are taken for if they name none."""
    values = source.json("config.json") or {}
    text = values.get("text_config")
    for within in (values, text if isinstance(text, dict) else {}):
        for key in filter(within.get, _SECTIONS):
            config = ConfigFields(within, f"{source.name}/config.json")
            settings = config.section(key)
            config.check()
            return settings, "another tool"
    for name, method in _FILES.items():
        if stated := source.json(name):
            settings = ConfigFields(stated, f"{source.name}/{name}")
            return settings.section("quantization") if method == "modelopt" else settings, method
    return None
