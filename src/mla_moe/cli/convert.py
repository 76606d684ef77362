"""`mla-moe convert`"""

from pathlib import Path

from mla_moe.hub_upload import convert_dense, model_folder


def run(source: str, output: Path, experts: int, top_k: int, overwrite: bool) -> None:
    if Path(source).resolve() == output.resolve():
        raise ValueError(f"{output} is the source. Choose another folder for the result.")
    with model_folder(output, overwrite) as staging:
        convert_dense(source, staging, experts, top_k)
    print(f"Wrote {output}.")
