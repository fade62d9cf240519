"""`colmlm generate` as a script: python generation/generate.py --kb my-kb --decoding forced-lookup "A prompt"."""

import sys

from colmlm_hf.cli.main import main

if __name__ == "__main__":
    main(["generate", *sys.argv[1:]])
