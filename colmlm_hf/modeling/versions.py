"""The releases of transformers that this code runs on. As remote code it meets whichever one the user has."""

import re
import warnings

import transformers

from colmlm_hf.errors import CoLMLMError

OLDEST, NEXT_MAJOR = (5, 24), 6
SUPPORTED = f">={OLDEST[0]}.{OLDEST[1]},<{NEXT_MAJOR}"


def check_transformers() -> None:
    version = transformers.__version__
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    remedy = f'Run: pip install "transformers{SUPPORTED}"'
    if release < OLDEST:
        raise CoLMLMError(f"This model's code does not run on transformers {version}. {remedy}")
    if release[0] >= NEXT_MAJOR:
        warnings.warn(f"This model's code is untested on transformers {version}. If it fails: {remedy}", stacklevel=2)
