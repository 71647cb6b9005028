"""`TUNEDB_PATCH_TRITON=1`. Unless that variable is off, `tunedb.pth` imports this as Python starts."""

import sys

from ..core import settings
from ..core.errors import UsageError
from .sitecustomize import patch_after_import

try:
    if settings.flag("TUNEDB_PATCH_TRITON"):
        patch_after_import(["triton"])
except UsageError as error:
    print(f"tunedb: {error}", file=sys.stderr)
