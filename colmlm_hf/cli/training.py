"""`colmlm train`."""

import typer

from colmlm_hf.errors import CoLMLMError


def train(context: typer.Context) -> None:
    """Train from a recipe, by name or file, with flags over it: colmlm train tiny --max_steps 50."""
    try:
        from colmlm_hf.training.pretrain import main
    except ModuleNotFoundError as error:
        raise CoLMLMError(f'Training needs {error.name}. Run: pip install "colmlm-hf[train]"') from None
    main(context.args)
