"""`colmlm app`."""

import os
from typing import Annotated

import typer

from colmlm_hf.cli.options import (
    Device,
    DeviceOption,
    Dtype,
    DtypeOption,
    LayerOption,
    ModelOption,
    load,
    open_base,
    refuse,
)
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import is_hub_id
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.knowledge.reader import is_base


def app(
    kb: Annotated[
        str | None, typer.Option("--kb", help="A folder, made if it is new, or a Hub id. By default a temporary demo.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on. The page has no login.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default the first free one from 7860.")] = None,
    separate_visitors: Annotated[
        bool, typer.Option("--separate-visitors", help="Keep each one's changes to them, and the base as it is.")
    ] = False,
    layer: LayerOption = None,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
) -> None:
    """Open a page to add files, ask, see each fact's source, and correct or forget it."""
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    try:
        from colmlm_hf.app import launch
    except ModuleNotFoundError as error:
        raise CoLMLMError(f'The page needs {error.name}. Run: pip install "colmlm-hf[app]"') from None
    base = open_base(kb, layer) if kb and (is_hub_id(kb) or is_base(kb)) else None
    if base is None:
        refuse("without an existing base", layer=layer)
    colmlm, tokenizer = load(model, device, dtype, base)
    if kb and base is None:
        base = KnowledgeBase.create(kb, colmlm, tokenizer)
    launch(base, model=colmlm, host=host, port=port, separate_visitors=separate_visitors)
