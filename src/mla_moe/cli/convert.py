"""`mla-moe convert`"""

from collections.abc import Iterable
from pathlib import Path

from mla_moe.configuration.gguf_header import is_gguf_path
from mla_moe.configuration.quantization import settings_of
from mla_moe.configuration.record import write_record
from mla_moe.hub_upload import convert_dense, model_folder, protect_input
from mla_moe.hub_upload.convert.gguf_writer import TYPES, write_gguf
from mla_moe.hub_upload.convert.source import Source
from mla_moe.hub_upload.folders import model_file
from mla_moe.hub_upload.formats import convert_format
from mla_moe.modeling.quantization.fp8 import Fp8
from mla_moe.modeling.quantization.int4 import Int4


def _refuse_flags(names: Iterable[str], reason: str) -> None:
    if name := min(names, default=None):
        raise ValueError(f"--{name.replace('_', '-')} {reason}.")


def _check_fit(model: Source, mtp: bool, has_format: bool, settings: dict[str, int]) -> None:
    if has_format:
        raise ValueError("A fit writes a folder of unquantised weights. Convert that folder to another format next.")
    if model.is_family and not mtp:
        raise ValueError(f"{model.name} has latent attention already. --data is for another architecture, or --mtp.")
    if mtp and not model.is_family:
        raise ValueError(f"--mtp takes a model of the DeepSeek-V3 family. Convert {model.name} first.")
    if mtp:
        _refuse_flags(settings.keys() - {"own_texts", "steps"}, "does not apply to --mtp")


def run(
    source: str,
    output: Path,
    overwrite: bool,
    to: str | None,
    power_of_two_scales: bool,
    data: str | None,
    mtp: bool,
    **numbers: int | None,
) -> None:
    settings = {name: value for name, value in numbers.items() if value is not None}
    protect_input(output, source, "the source")
    model, is_gguf = Source(source), output.suffix.lower() == ".gguf"
    if mtp or data:
        _check_fit(model, mtp, is_gguf or bool(to) or power_of_two_scales, settings)
        from mla_moe.cli import fitting  # which reads data and trains, as no other conversion does

        if mtp:
            fitting.fit_mtp(source, output, data, overwrite, **settings)
        elif data:
            fitting.fit_attention(source, output, data, overwrite, **settings)
        return
    _refuse_flags(settings.keys() - {"experts", "top_k"}, "applies only to a fit, with --data")
    if model.is_family:
        is_plain = not (model.is_adapter or is_gguf_path(source) or settings_of(model.config))
        to = to or ("fp8" if is_plain and not is_gguf else "bf16")
    elif to or is_gguf or model.is_adapter:
        what = "--to" if to else "GGUF output" if is_gguf else "Merging"
        raise ValueError(
            f"{what} takes a model of the DeepSeek-V3 family, and {model.base} is a {model.config.model_type}."
        )
    if power_of_two_scales and to != "fp8":
        raise ValueError("--power-of-two-scales applies only to a conversion to FP8.")
    if is_gguf:
        if to not in TYPES:
            raise ValueError(f"A .gguf file takes --to {', '.join(TYPES)}, not {to}.")
        with model_file(output, overwrite) as partial:
            write_gguf(source, partial, to)
    elif to in TYPES and to != "bf16":
        raise ValueError(f"--to {to} writes a GGUF file, so the output's name must end in .gguf.")
    else:
        with model_folder(output, overwrite) as staging:
            if to:
                formats = {"fp8": Fp8(power_of_two_scales), "int4": Int4(scale_dtype=model.config.dtype)}
                convert_format(source, staging, formats.get(to))
            else:
                convert_dense(source, staging, **settings)
            write_record(staging, source)
    print(f"Wrote {output}, with {to} projections." if to else f"Wrote {output}.")
