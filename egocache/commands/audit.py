"""The `audit` command."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

import egocache
from egocache.commands.options import (
    FEATURES,
    MADE_BY,
    Adapter,
    Dataset,
    Device,
    Json,
    Location,
    Manifest,
    Root,
    Weights,
    option,
)
from egocache.errors import EgocacheError
from egocache.settings import Execution
from egocache.terminal.command_line import show


def audit(
    cache: Location,
    dataset: Dataset = None,
    root: Root = None,
    manifest: Manifest = None,
    weights: Weights = None,
    adapter: Adapter = None,
    audio_encoder: Annotated[str | None, option(FEATURES, MADE_BY.format("audio"))] = None,
    visual_encoder: Annotated[str | None, option(FEATURES, MADE_BY.format("visual or people"))] = None,
    samples: Annotated[int, Option(help="The number of cutoffs to compute again.")] = 6,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Check a cache against stock transformers and against a changed future. Give what it was made from."""
    if manifest is None and dataset is None:
        dataset = egocache.open_cache(cache).dataset
        if "manifest" in dataset:
            raise EgocacheError(f"{cache}: was made from a manifest, so give --manifest")
    checks = egocache.audit(
        cache,
        egocache.Inputs(dataset=dataset, root=root, manifest=manifest),
        weights=weights,
        adapter=adapter,
        audio_encoder=audio_encoder,
        visual_encoder=visual_encoder,
        samples=samples,
        execution=Execution(devices=[device] if device else []),
    )
    failed = sum(not check.passed for check in checks)
    listed = [asdict(check) | {"passed": check.passed} for check in checks]
    verdict = [] if failed else [f"{cache}: passed all {len(checks)} checks"]
    show(as_json, {"cache": cache, "passed": not failed, "checks": listed}, *checks, *verdict)
    if failed:
        raise EgocacheError(f"{cache}: failed {failed} of {len(checks)} checks")
