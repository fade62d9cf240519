"""`python -m colmlm_hf.cli` is `colmlm`."""

from colmlm_hf.cli.main import main

main()
